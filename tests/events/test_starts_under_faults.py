"""Answers that a real coordinator gives only by bad luck, from one that is scripted."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import grpc
import pytest
from sqlalchemy import event
from sqlalchemy.orm import Session

from amends import Saga
from amends.events import Relay
from amends.v1 import coordinator_pb2 as rpc
from amends.v1 import coordinator_pb2_grpc, transaction_pb2
from tests.events.helpers import let_time_pass, new_outbox, rows_in, wait_until_empty
from tests.support.waiting import free_port, wait_until


class Scripted(coordinator_pb2_grpc.CoordinatorServiceServicer):
    def __init__(self):
        self.batches = []
        self.accepted = []
        # Called for each start. It may end the call, or return an error for that start.
        self.script = lambda start, context: None

    def StartBatch(self, request, context):
        self.batches.append([start.id for start in request.starts])
        for index, start in enumerate(request.starts):
            result = rpc.StartResult(index=index, error=self.script(start, context))
            if not result.HasField("error"):
                self.accepted.append(start.id)
                result.transaction.CopyFrom(transaction_pb2.Transaction(id=start.id))
            yield rpc.StartBatchResponse(results=[result])


@pytest.fixture
def scripted():
    servicer = Scripted()
    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(threads)
        coordinator_pb2_grpc.add_CoordinatorServiceServicer_to_server(servicer, server)
        servicer.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        yield servicer
        server.stop(None).wait()


def outbox_with(engine, ids, payload=None):
    outbox = new_outbox("shop", engine)
    with Session(engine) as session, session.begin():
        for id in ids:
            outbox.start(Saga("s").step("a.b", payload), id=id, session=session)
    return outbox


def test_a_backlog_travels_in_full_batches_and_relays_share_it(engine, scripted):
    ids = [f"t{number}" for number in range(600)]
    outbox = outbox_with(engine, ids)
    options = {"coordinator": scripted.address, "lease": timedelta(minutes=5)}
    with Relay(outbox, **options), Relay(outbox, **options):
        wait_until_empty(outbox)
    assert sorted(scripted.accepted) == sorted(ids)
    assert max(map(len, scripted.batches)) <= 256
    assert len(scripted.batches) < 20
    assert rows_in(engine, "amends_outbox") == 0


def test_large_starts_travel_in_small_batches(sqlite, scripted):
    outbox = outbox_with(sqlite, "abcdefgh", payload=b"x" * 700_000)
    with Relay(outbox, coordinator=scripted.address):
        wait_until_empty(outbox)
    assert sorted(scripted.batches) == [[id] for id in "abcdefgh"]


def test_a_call_that_is_cut_short_repeats_only_what_was_not_answered(sqlite, scripted):
    def cut_after_two(start, context):
        if len(scripted.batches) == 1 and len(scripted.accepted) == 2:
            context.abort(grpc.StatusCode.UNAVAILABLE, "Gone")

    scripted.script = cut_after_two
    outbox = outbox_with(sqlite, "abcde")
    with Relay(outbox, coordinator=scripted.address):
        wait_until_empty(outbox)
    assert sorted(scripted.accepted) == list("abcde")


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (grpc.StatusCode.RESOURCE_EXHAUSTED, "OVERLOADED"),
        (grpc.StatusCode.UNAVAILABLE, "LOG_UNAVAILABLE"),
        (grpc.StatusCode.UNAUTHENTICATED, "UNAUTHENTICATED"),
        (grpc.StatusCode.INVALID_ARGUMENT, "UNKNOWN_PARTICIPANT"),
        (grpc.StatusCode.INTERNAL, ""),
    ],
)
def test_a_fault_that_may_pass_is_retried_and_logged(sqlite, scripted, caplog, code, reason):
    error = rpc.StartError(code=code.value[0], reason=reason, message="Not today")
    scripted.script = lambda start, context: error if len(scripted.batches) < 3 else None
    outbox = outbox_with(sqlite, "a")
    with Relay(outbox, coordinator=scripted.address):
        wait_until_empty(outbox)
    assert scripted.accepted == ["a"]
    assert "Not today" in caplog.text


def test_the_relay_moves_on_from_a_node_that_is_down(sqlite, scripted):
    outbox = outbox_with(sqlite, "a")
    with Relay(outbox, coordinator=[f"127.0.0.1:{free_port()}", scripted.address]):
        wait_until_empty(outbox)
    assert scripted.accepted == ["a"]


def test_a_start_that_the_coordinator_may_have_forgotten_is_parked(engine, scripted, monkeypatch):
    outbox = outbox_with(engine, "ab")
    let_time_pass(monkeypatch, timedelta(days=7))
    assert outbox.backlog().oldest >= timedelta(days=7)
    with Relay(outbox, coordinator=scripted.address):
        wait_until(lambda: outbox.backlog().parked == 2)
        assert scripted.accepted == []
        assert "older than start_within" in outbox.parked()[0].error

        outbox.retry("a")
        outbox.discard("b")
        wait_until_empty(outbox)
    assert scripted.accepted == ["a"]
    assert rows_in(engine, "amends_outbox") == 0
    with pytest.raises(LookupError, match="No start with the id 'a' is parked"):
        outbox.retry("a")


def test_a_relay_in_the_writers_process_does_not_wait_for_its_next_poll(sqlite, scripted):
    outbox = new_outbox("shop", sqlite)
    polled = threading.Event()
    event.listen(sqlite, "after_cursor_execute", lambda *call: "size" in call[2] and polled.set())
    with Relay(outbox, coordinator=scripted.address, poll_interval=timedelta(hours=1)):
        polled.wait(60)
        with Session(sqlite) as session, session.begin():
            outbox.start(Saga("s").step("a.b"), id="b", session=session)
        wait_until_empty(outbox)
    assert scripted.accepted == ["b"]


@pytest.mark.parametrize(
    "database_kind",
    [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("postgres", "mariadb")],
)
def test_a_row_that_commits_late_is_neither_skipped_nor_waited_for(engine, scripted):
    outbox = new_outbox("shop", engine)
    plan = Saga("s").step("a.b")
    with Relay(outbox, coordinator=scripted.address), Session(engine) as slow:
        outbox.start(plan, id="written first", session=slow)
        outbox_with(engine, ["written second", "written third"])
        wait_until_empty(outbox)
        assert sorted(scripted.accepted) == ["written second", "written third"]
        slow.commit()
        wait_until_empty(outbox)
    assert scripted.accepted[2:] == ["written first"]
