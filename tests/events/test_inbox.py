"""Events through a real NATS server, on each kind of database."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import pytest
from google.protobuf.duration_pb2 import Duration
from sqlalchemy import column, text
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import Session

from amends.events import Inbox, Relay
from amends.events._applying import Applier, read_event
from amends.events._broker import Message
from tests.events.helpers import (
    async_twin,
    dead_letters,
    let_time_pass,
    new_outbox,
    note,
    noted,
    noting_inbox,
    publish,
    rows_in,
    wait_for_notes,
    wait_until_empty,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.nats


@dataclass
class Parcel:
    grams: int


def repeat_all(server, broker):
    """Publish everything again, as a relay would that died before it could delete its rows."""
    for message in server.messages(f"{broker.prefix}_events"):
        headers = {k: v for k, v in message.headers.items() if k != "Nats-Msg-Id"}
        server.publish(message.subject, message.data or b"", headers)


def test_only_committed_events_are_published(engine, broker):
    outbox = new_outbox("shop", engine)
    with Session(engine) as session:
        outbox.publish("said", "rolled back", session=session, saga="s")
        session.rollback()
        outbox.publish("said", "first", session=session, saga="s")
        with session.begin_nested() as savepoint:
            outbox.publish("said", "rolled back to a savepoint", session=session, saga="s")
            savepoint.rollback()
        outbox.publish("said", "second", session=session, saga="s")
        session.commit()
    with engine.begin() as connection:
        outbox.publish("said", "third", session=connection, saga="s")

    with Relay(noting_inbox(outbox, "said"), broker=broker):
        assert wait_for_notes(engine, 3) == ["first", "second", "third"]
    assert rows_in(engine, "amends_outbox") == 0


def test_an_event_that_arrives_again_is_not_applied_again(engine, broker, nats_server):
    outbox = new_outbox("shop", engine)
    with Relay(noting_inbox(outbox, "said"), broker=broker):
        publish(engine, outbox, "said", "alone")
        publish(engine, outbox, "said", "in a saga", saga="s")
        wait_for_notes(engine, 2)
    repeat_all(nats_server, broker)
    with Relay(noting_inbox(outbox, "said"), broker=broker):
        publish(engine, outbox, "said", "last")
        wait_until(lambda: "last" in noted(engine))
    assert len(nats_server.messages(f"{broker.prefix}_events")) == 5
    assert sorted(noted(engine)) == ["alone", "in a saga", "last"]
    assert rows_in(engine, "amends_inbox", column("lane") != "applied") == 0


@pytest.mark.parametrize(
    ("database_kind", "isolation"),
    [
        ("sqlite", "SERIALIZABLE"),
        *(
            pytest.param(kind, level, marks=getattr(pytest.mark, kind))
            for kind in ("postgres", "mariadb")
            for level in ("READ COMMITTED", "REPEATABLE READ")
        ),
    ],
)
def test_racing_replicas_apply_each_event_once_and_each_saga_in_order(engine, broker, isolation):
    engine = engine.execution_options(isolation_level=isolation)
    sender, receiver = new_outbox("shop", engine), new_outbox("mail", engine)
    types = ("a", "b", "c")
    with Session(engine) as session, session.begin():
        for number in range(60):
            saga = f"s{number % 5}"
            sender.publish(types[number % 3], f"{saga} {number:02}", session=session, saga=saga)

    # Leases that lapse at once make every relay take every row.
    options = {"broker": broker, "lease": timedelta(milliseconds=1)}
    inbox = noting_inbox(receiver, *types)
    with (
        Relay(sender, **options),
        Relay(sender, **options),
        Relay(inbox, **options),
        Relay(inbox, **options),
    ):
        wait_for_notes(engine, 60)
    found = noted(engine)
    by_saga = sorted(found, key=lambda line: line.split()[0])
    assert by_saga == sorted(f"s{number % 5} {number:02}" for number in range(60))


def test_events_that_threads_publish_to_one_saga_are_applied_in_the_order_of_their_commits(
    engine, broker
):
    outbox = new_outbox("shop", engine)
    inbox, applied = Inbox(outbox), []
    inbox.on("said")(lambda ctx, words: applied.append(words))

    def say(words):
        with Session(engine) as session, session.begin():
            outbox.publish("said", words, session=session, saga="s")
            note(session, words)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(say, map(str, range(20))))
    with Relay(inbox, broker=broker):
        wait_until(lambda: len(applied) == 20)
    assert applied == noted(engine)


@pytest.mark.parametrize("misstep", ["raise", "commit", "rollback", "cancel", "bad statement"])
def test_a_failed_attempt_leaves_no_write_and_no_event(engine, broker, misstep):
    outbox = new_outbox("shop", engine)
    inbox = noting_inbox(outbox, "answered")

    @inbox.on("asked")
    def answer(ctx, payload):
        note(ctx.session, f"attempt {ctx.attempt}")
        ctx.publish("answered", f"answer {ctx.attempt}")
        if ctx.attempt > 1:
            return
        if misstep == "rollback":
            ctx.session.rollback()
            return
        if misstep == "commit":
            ctx.session.commit()
        if misstep == "bad statement":
            ctx.session.execute(text("SELECT * FROM nowhere"))
        raise asyncio.CancelledError() if misstep == "cancel" else KeyError()

    with Relay(inbox, broker=broker):
        publish(engine, outbox, "asked", saga="s")
        assert wait_for_notes(engine, 2) == ["attempt 2", "answer 2"]


def test_a_poison_event_becomes_a_dead_letter_and_can_be_replayed(
    engine, broker, nats_server, caplog
):
    outbox = new_outbox("shop", engine)
    inbox = Inbox(outbox, max_attempts=3)
    attempts, mended = [], threading.Event()

    @inbox.on("said")
    def hear(ctx, words: str):
        if "secret" in words and not mended.is_set():
            attempts.append(ctx.attempt)
            raise ValueError(f"Cannot bear {words}")
        note(ctx.session, words)

    with Relay(inbox, broker=broker):
        id = publish(engine, outbox, "said", "a secret", saga="poisoned")
        publish(engine, outbox, "said", "its sequel", saga="poisoned")
        publish(engine, outbox, "said", "unrelated", saga="healthy")

        [letter] = dead_letters(nats_server, broker, 1)
        assert wait_for_notes(engine, 1) == ["unrelated"]
        assert attempts == [1, 2, 3]
        assert letter.subject == f"{broker.prefix}.dead.shop.said"
        assert (letter.headers["Amends-Id"], letter.data) == (id, b'"a secret"')
        assert letter.headers["Amends-Error"].startswith("ValueError")
        assert "a secret" not in caplog.text + letter.headers["Amends-Error"]

        mended.set()
        assert asyncio.run(broker.replay_dead_letters("another")) == 0
        assert asyncio.run(broker.replay_dead_letters("shop")) == 1
        assert wait_for_notes(engine, 3) == ["unrelated", "a secret", "its sequel"]
    assert nats_server.messages(f"{broker.prefix}_dead") == []


def test_a_payload_that_does_not_fit_is_named_in_its_dead_letter(sqlite, broker, nats_server):
    outbox = new_outbox("shop", sqlite)
    inbox = Inbox(outbox, max_attempts=1)

    @inbox.on("packed")
    def weigh(ctx, parcel: Parcel):
        note(ctx.session, str(parcel))

    with Relay(inbox, broker=broker):
        publish(sqlite, outbox, "packed", {"grams": "heavy"})
        publish(sqlite, outbox, "packed", Parcel(5))
        [letter] = dead_letters(nats_server, broker, 1)
        assert wait_for_notes(sqlite, 1) == ["Parcel(grams=5)"]
    assert "does not fit Parcel (grams:" in letter.headers["Amends-Error"]


def test_messages_that_are_no_events_become_dead_letters(engine, broker, nats_server):
    outbox = new_outbox("shop", engine)
    with Relay(noting_inbox(outbox, "said"), broker=broker):
        publish(engine, outbox, "said", "before")
        wait_for_notes(engine, 1)
        subject = f"{broker.prefix}.events.said"
        nats_server.publish(subject, b"no headers")
        good = {"Amends-Id": "1" * 32, "Amends-Source": "shop"}
        nats_server.publish(subject, b"odd saga", {**good, "Amends-Saga": "é%ff" * 3000})
        publish(engine, outbox, "said", "after")
        letters = dead_letters(nats_server, broker, 2)
        assert wait_for_notes(engine, 2) == ["before", "after"]
    reasons = {letter.data: letter.headers["Amends-Error"] for letter in letters}
    assert "Amends-Id is missing" in reasons[b"no headers"]
    assert "Amends-Saga is not" in reasons[b"odd saga"]


def test_every_form_of_payload_and_saga_id_arrives_as_sent(engine, broker):
    outbox = new_outbox("shop", engine)
    inbox, arrived = Inbox(outbox), []
    inbox.on("sent")(lambda ctx, payload: arrived.append((ctx.saga, ctx.source, payload)))
    saga = " Zoë: 100%, a=b 🙂 "
    payloads = [None, b"", b"\x00\xff" * 400_000, {"é": ["🙂\r\n"]}, Duration(seconds=3)]
    with Relay(inbox, broker=broker):
        for payload in payloads:
            publish(engine, outbox, "sent", payload, saga=saga)
        wait_until(lambda: len(arrived) == len(payloads))
    assert arrived == [(saga, "shop", payload) for payload in payloads]


def test_each_service_gets_its_own_copy_of_an_event(sqlite, broker):
    shop, mail = new_outbox("shop", sqlite), new_outbox("mail", sqlite)
    publish(sqlite, shop, "said", "hello")
    with (
        Relay(noting_inbox(shop, "said"), broker=broker),
        Relay(noting_inbox(mail, "said"), broker=broker),
    ):
        assert wait_for_notes(sqlite, 2) == ["hello", "hello"]


@pytest.mark.parametrize(
    "database_kind",
    [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("postgres", "mariadb")],
)
def test_a_slow_handler_holds_up_only_its_own_saga(engine, broker):
    outbox = new_outbox("shop", engine)
    inbox, began, go_on = Inbox(outbox), threading.Event(), threading.Event()

    @inbox.on("said")
    def hear(ctx, words):
        if words == "slow":
            began.set()
            go_on.wait(60)
        note(ctx.session, words)

    for words in ("slow", "behind", "behind", "behind"):
        publish(engine, outbox, "said", words, saga="one")
    with Relay(inbox, broker=broker, workers=2):
        began.wait(60)
        publish(engine, outbox, "said", "other", saga="two")
        assert wait_for_notes(engine, 1) == ["other"]
        go_on.set()
        assert wait_for_notes(engine, 5) == ["other", "slow", "behind", "behind", "behind"]


def test_old_records_are_deleted_and_a_late_repeat_is_still_not_applied(
    engine, broker, nats_server, monkeypatch
):
    outbox = new_outbox("shop", engine, retention=timedelta(days=1))
    quick = {"broker": broker, "poll_interval": timedelta(milliseconds=2)}
    with Relay(noting_inbox(outbox, "said"), **quick):
        publish(engine, outbox, "said", "once", saga="s")
        wait_for_notes(engine, 1)
        wait_until_empty(outbox)
    tables = ("amends_inbox", "amends_version_files")
    assert [rows_in(engine, table) for table in tables] == [1, 1]

    let_time_pass(monkeypatch, timedelta(days=2))
    with Relay(noting_inbox(outbox, "said"), **quick):
        wait_until(lambda: not any(rows_in(engine, table) for table in tables), "the clean-up")
        repeat_all(nats_server, broker)
        [letter] = dead_letters(nats_server, broker, 1)
        publish(engine, outbox, "said", "the saga goes on", saga="s")
        assert wait_for_notes(engine, 2) == ["once", "the saga goes on"]
    assert "older than the retention" in letter.headers["Amends-Error"]


@pytest.mark.postgres
@pytest.mark.parametrize("database_kind", ["postgres"])
def test_a_backlog_waits_at_the_broker_while_the_handlers_are_behind(engine, broker):
    outbox = new_outbox("shop", engine)
    inbox, most_waiting = Inbox(outbox), []

    @inbox.on("said")
    def hear(ctx, payload):
        most_waiting.append(rows_in(engine, "amends_inbox", column("lane") == "waiting"))

    with Session(engine) as session, session.begin():
        for _ in range(300):
            outbox.publish("said", session=session)
    with Relay(outbox, broker=broker):
        wait_until_empty(outbox)
    with Relay(inbox, broker=broker, workers=1):
        wait_until(lambda: len(most_waiting) == 300)
    assert max(most_waiting) < 200


def test_async_sessions_and_handlers(engine, broker):
    async def scenario():
        async_engine = async_twin(engine)
        sessions = async_sessionmaker(async_engine)
        outbox = new_outbox("shop", sessions)
        inbox = noting_inbox(outbox, "answered")

        @inbox.on("asked")
        async def answer(ctx, question: str):
            await note(ctx.session, f"{question} {ctx.attempt}")
            await ctx.publish_async("answered", f"answer {ctx.attempt}")
            if ctx.attempt == 1:
                raise KeyError()

        async with Relay(inbox, broker=broker):
            async with sessions() as session:
                with pytest.raises(TypeError, match="await publish_async"):
                    outbox.publish("asked", "not awaited", session=session)
                await outbox.publish_async("asked", "rolled back", session=session, saga="s")
            async with async_engine.begin() as connection:
                await outbox.publish_async("asked", "question", session=connection, saga="s")
            await asyncio.to_thread(wait_for_notes, engine, 2)
        assert outbox.backlog().waiting == 0
        await async_engine.dispose()

    asyncio.run(scenario())
    assert noted(engine) == ["question 2", "answer 2"]


def test_a_replica_with_no_handler_leaves_an_event_to_a_newer_one(engine, broker, nats_server):
    outbox = new_outbox("shop", engine)
    with Relay(outbox, broker=broker):
        publish(engine, outbox, "added", "new")
        wait_until_empty(outbox)
    [sent] = nats_server.messages(f"{broker.prefix}_events")
    newer = Applier(noting_inbox(outbox, "added", max_attempts=1))
    older = Applier(noting_inbox(outbox, "said", max_attempts=1))
    newer.store([Message("added", sent.headers, sent.data)])
    [row] = older.queue.claim(1, 60_000, set())
    older.apply(read_event(row))
    newer.apply(read_event(row))
    assert noted(engine) == ["new"]
