"""Mistakes in setting up or calling an outbox, an inbox or a relay are named at once."""

import subprocess
import sys
from datetime import timedelta

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from amends import Saga, SetupError
from amends.events import Inbox, Message, Outbox, Relay, add_tables
from amends.events._event import Event, Malformed
from amends.events._ids import new_id
from amends.events.nats import Nats
from tests.events.helpers import new_outbox, notes, noting_inbox, publish, rows_in
from tests.support.waiting import free_port

PLAN = Saga("s").step("a.b")


@pytest.fixture
def nowhere():
    return Nats(f"nats://127.0.0.1:{free_port()}")


def test_tables_from_your_own_migrations_equal_the_ones_that_are_created(engine):
    new_outbox("shop", engine).create_tables()
    metadata = MetaData()
    notes.to_metadata(metadata)
    add_tables(metadata)
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_tables_from_your_own_migrations_are_enough(sqlite, nowhere):
    metadata = MetaData()
    add_tables(metadata)
    metadata.create_all(sqlite)
    outbox = Outbox("shop").bind(sqlite)
    with Relay(outbox, broker=nowhere):
        publish(sqlite, outbox, "said", saga="s")
    assert outbox.backlog().waiting == 1


def test_a_relay_does_not_start_without_its_tables(sqlite, nowhere):
    missing = pytest.raises(SetupError, match=r"amends_inbox is missing.*create_tables")
    with missing, Relay(Outbox("shop", sqlite), broker=nowhere):
        pass


def test_an_autocommit_session_is_turned_down(engine):
    outbox = new_outbox("shop", engine)
    autocommit = Session(engine.execution_options(isolation_level="AUTOCOMMIT"))
    with autocommit, pytest.raises(SetupError, match="autocommit"):
        outbox.start(PLAN, id="a", session=autocommit)
    assert rows_in(engine, "amends_outbox") == 0


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda box, s: box.start(PLAN, id=17, session=s), TypeError, "id= takes a string"),
        (lambda box, s: box.start(PLAN, id="", session=s), ValueError, "1 to 255 characters"),
        (lambda box, s: box.start(PLAN, id="a\n", session=s), ValueError, "no control character"),
        (lambda box, s: box.start("plan", id="a", session=s), TypeError, "A plan is a Saga"),
        (lambda box, s: box.start(PLAN, id="a", session=s.bind), TypeError, "not Engine"),
        (
            lambda box, s: box.start(Saga("s").step("a.b", bytes(17 << 20)), id="a", session=s),
            ValueError,
            "larger than 16 MiB",
        ),
        (lambda box, s: box.publish("a.>", session=s), ValueError, "cannot be an event's type"),
        (lambda box, s: box.publish("a..b", session=s), ValueError, "cannot be an event's type"),
        (lambda box, s: box.publish("a" * 129, session=s), ValueError, "at most 128"),
        (lambda box, s: box.publish("a", saga="x" * 256, session=s), ValueError, "saga= takes"),
        (lambda box, s: box.publish("a", object(), session=s), ValueError, "cannot be sent"),
        (lambda box, s: box.publish("a", bytes(10**6), session=s), ValueError, "the limit is"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(sqlite, call, error, words):
    outbox = new_outbox("shop", sqlite)
    with Session(sqlite) as session, session.begin(), pytest.raises(error, match=words):
        call(outbox, session)
    assert rows_in(sqlite, "amends_outbox") == 0


def test_a_saga_with_too_many_kinds_of_event_is_refused(sqlite):
    outbox = new_outbox("shop", sqlite)
    with Session(sqlite) as session, pytest.raises(ValueError, match="Keep ids out of event types"):
        for number in range(300):
            outbox.publish(f"{number:0128}", session=session, saga="s")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Outbox("my shop"), "cannot name a service"),
        (lambda: Outbox("shop", retention=timedelta(0)), "retention= must be"),
        (lambda: Outbox("shop").create_tables(), "has no database"),
        (lambda: Inbox(Outbox("shop"), max_attempts=0), "at least 1"),
        (lambda: Inbox(Outbox("shop")).on("a")(lambda ctx: None), "must take two arguments"),
        (lambda: noting_inbox(Outbox("shop"), "a").on("a")(lambda c, p: None), "already"),
        (lambda: Relay(Outbox("shop")), "nowhere to connect"),
        (lambda: Relay(Inbox(Outbox("shop")), coordinator="localhost:1"), "need a broker"),
        (lambda: Relay(Outbox("shop"), broker="nats://localhost"), "such as Nats"),
        (lambda: Relay(Outbox("shop"), coordinator="localhost"), "host:port"),
        (lambda: Relay(Outbox("shop"), coordinator="localhost:1", lease=5), "takes a timedelta"),
        (lambda: Nats("nats://localhost", prefix="a.b"), "cannot name a stream"),
    ],
)
def test_bad_settings_are_named(make, words):
    with pytest.raises((SetupError, TypeError, ValueError), match=words):
        make()


def test_handlers_and_engines_must_suit_each_other(sqlite, nowhere):
    inbox = Inbox(new_outbox("shop", sqlite))
    with pytest.raises(SetupError, match="no handler"):
        Relay(inbox, broker=nowhere).__enter__()

    @inbox.on("said")
    async def hear(ctx, payload): ...

    with pytest.raises(SetupError, match="is async, and the outbox's engine is not"):
        Relay(inbox, broker=nowhere).__enter__()
    inbox.outbox.bind(create_async_engine(sqlite.url.set(drivername="sqlite+aiosqlite")))
    with pytest.raises(SetupError, match="async with"):
        Relay(inbox, broker=nowhere).__enter__()


def test_a_running_relay_is_not_changed_under_it(sqlite, nowhere):
    inbox = noting_inbox(new_outbox("shop", sqlite), "said")
    with Relay(inbox, broker=nowhere) as relay:
        with pytest.raises(SetupError, match="Add every handler before"):
            inbox.on("late")(lambda ctx, payload: None)
        with pytest.raises(SetupError, match="Stop it first"):
            inbox.outbox.bind(sqlite)
        with pytest.raises(SetupError, match="running already"):
            relay.__enter__()


@pytest.mark.parametrize(
    ("headers", "body", "words"),
    [
        ({"Amends-Id": "17"}, b"", "Amends-Id"),
        ({"Amends-Id": "f" * 32}, b"", "a day ahead"),
        ({"Amends-Source": "a/b"}, b"", "Amends-Source"),
        ({"Amends-Saga": "%00"}, b"", "Amends-Saga"),
        ({"Amends-After": "a/b"}, b"", "source/type=id"),
        ({"Amends-After": "a/b=" + "f" * 32}, b"", "not earlier"),
        ({}, b"no form", "Content-Type"),
        ({"Content-Type": "application/json"}, b"\xff", "not valid"),
        ({"Content-Type": "application/protobuf"}, b"\xff", "not valid"),
    ],
)
def test_what_is_wrong_with_a_message_is_named(headers, body, words):
    message = Message("said", {"Amends-Id": new_id(), "Amends-Source": "shop", **headers}, body)
    with pytest.raises(Malformed, match=words):
        Event.from_message(message)


def test_the_outbox_needs_no_broker_library():
    code = "import sys; sys.modules['nats'] = None; import amends.events; import amends.events.nats"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'amends[nats]'" in ended.stderr.splitlines()[-1]
    assert "events/nats.py" in ended.stderr and "events/__init__.py" not in ended.stderr
