"""Events outlive the death of their service at any point, and of the broker."""

import pytest
from sqlalchemy import column, text

from amends.events import Outbox, Relay
from amends.events.nats import Nats
from tests.events import dying_service
from tests.events.helpers import (
    new_outbox,
    noted,
    noting_inbox,
    publish,
    rows_in,
    run_module,
    url_of,
    wait_for_notes,
    wait_until_empty,
)
from tests.support.nats import NatsServer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.nats


@pytest.mark.parametrize(
    "database_kind",
    ["sqlite", pytest.param("postgres", marks=[pytest.mark.postgres, pytest.mark.slow])],
)
def test_a_service_killed_at_any_point_applies_each_committed_event_once(
    engine, broker, nats_server
):
    new_outbox("any", engine)
    printed = run_module(dying_service.__name__, url_of(engine), nats_server.url, broker.prefix)
    runs = [f"run{number}" for number in range(int(printed))]
    committed = [run for run in runs if f"{run} written" in noted(engine)]
    unapplied = [run for run in committed if f"{run} applied" not in noted(engine)]
    assert len(runs) > len(committed) > len(unapplied) > 10

    for run in runs:
        outbox = Outbox(run, engine)
        with Relay(dying_service.inbox_of(outbox), broker=broker):
            wait_until_empty(outbox)
            if run in committed:
                wait_until(lambda run=run: f"{run} applied" in noted(engine), run)
    expected = [f"{run} {what}" for run in committed for what in ("written", "applied")]
    assert sorted(noted(engine)) == sorted(expected)
    assert rows_in(engine, "amends_inbox", column("lane") != "applied") == 0


def test_the_relay_waits_for_a_broker_that_is_down_and_remakes_lost_streams(sqlite, caplog):
    outbox = new_outbox("shop", sqlite)
    with NatsServer() as server:
        server.kill()
        with Relay(noting_inbox(outbox, "said"), broker=Nats(server.url)):
            publish(sqlite, outbox, "said", "while it was down")
            wait_until(lambda: "shop cannot publish events" in caplog.text)
            server.start()
            wait_for_notes(sqlite, 1)

            server.kill()
            server.lose_data()
            server.start()
            publish(sqlite, outbox, "said", "after it lost its disk")
            assert wait_for_notes(sqlite, 2) == ["while it was down", "after it lost its disk"]


def test_an_event_that_the_broker_turns_down_blocks_no_other(sqlite, tmp_path, caplog):
    (tmp_path / "nats.conf").write_text("max_payload: 10000")
    outbox = new_outbox("shop", sqlite)
    publish(sqlite, outbox, "said", "x" * 9950)
    publish(sqlite, outbox, "said", "small")
    with NatsServer("-c", tmp_path / "nats.conf") as server:
        with Relay(noting_inbox(outbox, "said"), broker=Nats(server.url)):
            assert wait_for_notes(sqlite, 1) == ["small"]
            wait_until(lambda: "Raise its max_payload" in caplog.text)
        assert outbox.backlog().waiting == 1


def test_a_wrong_token_is_reported_and_not_quoted(sqlite, caplog):
    outbox = new_outbox("shop", sqlite)
    inbox = noting_inbox(outbox, "said")
    publish(sqlite, outbox, "said", "hello")
    with NatsServer("--auth", "right-token") as server:
        with Relay(outbox, broker=Nats(server.url, token="wrong-token")):
            wait_until(lambda: "Authorization Violation" in caplog.text)
        with Relay(inbox, broker=Nats(server.url, token="right-token")):
            assert wait_for_notes(sqlite, 1) == ["hello"]
    assert "-token" not in caplog.text


@pytest.mark.postgres
@pytest.mark.parametrize("database_kind", ["postgres"])
def test_a_connection_that_is_cut_in_a_handler_costs_no_attempt(engine, broker):
    outbox = new_outbox("shop", engine)
    inbox, calls = noting_inbox(outbox, "said", max_attempts=1), []

    @inbox.on("asked")
    def answer(ctx, payload):
        calls.append(ctx.attempt)
        ctx.publish("said", f"answer {len(calls)}")
        if len(calls) == 1:
            ctx.session.execute(text("SELECT pg_terminate_backend(pg_backend_pid())"))

    with Relay(inbox, broker=broker):
        publish(engine, outbox, "asked", saga="s")
        assert wait_for_notes(engine, 1) == ["answer 2"]
    assert calls == [1, 1]
