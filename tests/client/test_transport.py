"""What travels on the wire, and what the client does when a call fails."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import grpc
import pytest
from grpc import StatusCode
from opentelemetry.sdk.trace import TracerProvider

from amends import (
    AsyncClient,
    CallError,
    Client,
    IdReused,
    InvalidPlan,
    InvalidRequest,
    NotAllowed,
    NotFound,
    Overloaded,
    Saga,
    Unavailable,
    WrongState,
)
from amends.v1 import transaction_pb2 as pb
from tests.client.scripted import Failing, Scripted, committed
from tests.support.certificates import Authority

PLAN = Saga("order").step("bank.debit", {"amount": 1})
BRIEFLY = timedelta(milliseconds=300)


def failing(code, reason="", *, times=10**9, message="It failed."):
    attempts = iter(range(times))

    def answer(request):
        if next(attempts, None) is None:
            return committed(request)
        raise Failing(code, reason, message)

    return answer


def run_together(address, ids, plan=PLAN, **options):
    async def run():
        async with AsyncClient(address, **options) as client:
            runs = (client.run(plan, id=id) for id in ids)
            return await asyncio.gather(*runs, return_exceptions=True)

    return asyncio.run(run())


def test_a_lone_start_is_unary():
    with Scripted() as server:
        [result] = run_together(server.address, ["a"])
    assert result.committed
    assert [method for method, _ in server.calls] == ["Start"]


def test_starts_made_together_share_calls_and_get_their_own_answers():
    ids = [str(number) for number in range(300)]
    with Scripted() as server:
        results = run_together(server.address, ids)
    assert [result.id for result in results] == ids
    sizes = sorted((method, len(starts)) for method, starts in server.calls)
    assert sizes == [("StartBatch", 44), ("StartBatch", 256)]


def test_large_starts_are_split_over_calls():
    with Scripted() as server:
        results = run_together(server.address, "abcdefgh", Saga("x").step("a.b", bytes(900_000)))
    assert all(result.committed for result in results)
    assert len(server.calls) == 8


def test_in_a_batch_each_start_fails_or_is_repeated_alone():
    full_twice = failing(StatusCode.RESOURCE_EXHAUSTED, "OVERLOADED", times=2)
    answers = {"a": committed, "b": failing(StatusCode.ALREADY_EXISTS, "ID_REUSED")}
    with Scripted(lambda start: answers.get(start.id, full_twice)(start)) as server:
        a, b, c = run_together(server.address, "abc")
    assert a.committed and isinstance(b, IdReused) and c.committed
    assert [start.id for start in server.requests] == ["a", "b", "c", "c", "c"]


def test_a_slow_or_cancelled_start_holds_up_no_other_in_its_batch():
    release = threading.Event()

    def answer(start):
        assert start.id != "slow" or release.wait(60)
        return committed(start)

    async def scenario(address):
        async with AsyncClient(address) as client:
            # The server answers the last one first.
            last, slow, quick = (
                asyncio.create_task(client.run(PLAN, id=id)) for id in ("last", "slow", "quick")
            )
            assert (await quick).committed
            slow.cancel()
            release.set()
            assert (await last).committed
            assert slow.cancelled()

    with Scripted(answer) as server:
        asyncio.run(scenario(server.address))
    assert [method for method, _ in server.calls] == ["StartBatch"]


def test_each_start_carries_its_own_callers_trace():
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("test")

    async def traced(client, id):
        with tracer.start_as_current_span(id) as span:
            await client.run(PLAN, id=id)
        context = span.get_span_context()
        return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"

    async def scenario(address):
        async with AsyncClient(address) as client:
            return await asyncio.gather(traced(client, "a"), traced(client, "b"), client.run(PLAN))

    with Scripted() as server:
        a, b, _ = asyncio.run(scenario(server.address))
    [(_, starts)] = server.calls
    assert [start.traceparent for start in starts] == [a, b, ""]


@pytest.mark.parametrize(
    ("code", "reason", "kind"),
    [
        (StatusCode.INVALID_ARGUMENT, "INVALID_REQUEST", InvalidRequest),
        (StatusCode.INVALID_ARGUMENT, "INVALID_PLAN", InvalidPlan),
        (StatusCode.ALREADY_EXISTS, "ID_REUSED", IdReused),
        (StatusCode.NOT_FOUND, "TRANSACTION_NOT_FOUND", NotFound),
        (StatusCode.FAILED_PRECONDITION, "NOT_OPEN", WrongState),
        (StatusCode.UNAUTHENTICATED, "UNAUTHENTICATED", NotAllowed),
        (StatusCode.PERMISSION_DENIED, "OPERATORS_ONLY", NotAllowed),
        (StatusCode.INTERNAL, "", CallError),
    ],
)
def test_an_error_that_a_repeat_cannot_mend_is_typed_and_not_repeated(code, reason, kind):
    with Scripted(failing(code, reason)) as server:
        with Client(server.address) as client, pytest.raises(CallError) as caught:
            client.run(PLAN)
        errors = [caught.value, *run_together(server.address, "a")]
        errors += run_together(server.address, "bc")
    assert [(type(error), error.reason) for error in errors] == [(kind, reason)] * 4
    assert len(server.requests) == 4


def test_a_full_coordinator_is_asked_again_with_growing_pauses(monkeypatch):
    pauses = []
    monkeypatch.setattr("amends.client._transports.time.sleep", pauses.append)
    full = failing(StatusCode.RESOURCE_EXHAUSTED, "OVERLOADED", times=9)
    with Scripted(full) as server, Client(server.address) as client:
        assert client.run(PLAN, timeout=timedelta(minutes=2)).committed
    assert len({start.id for start in server.requests}) == 1
    assert len(pauses) == 9
    assert 0 < pauses[0] < pauses[2] < pauses[4] and max(pauses) <= 1


def test_a_coordinator_that_stays_full_started_nothing():
    full = failing(StatusCode.RESOURCE_EXHAUSTED, "OVERLOADED")
    with Scripted(full) as server, Client(server.address) as client, pytest.raises(Overloaded):
        client.run(PLAN, timeout=BRIEFLY)


def test_after_an_unknown_outcome_overload_does_not_claim_that_nothing_started():
    full = failing(StatusCode.RESOURCE_EXHAUSTED, "OVERLOADED")
    answers = iter([failing(StatusCode.UNAVAILABLE, "LOG_UNAVAILABLE")])
    with (
        Scripted(lambda start: next(answers, full)(start)) as server,
        Client(server.address) as client,
        pytest.raises(Unavailable, match=r"may have taken effect.*'order-17'"),
    ):
        client.run(PLAN, id="order-17", timeout=BRIEFLY)


def test_a_call_moves_past_failed_nodes_with_one_id_and_stays(dead_address):
    with (
        Scripted(failing(StatusCode.UNAVAILABLE, "STOPPING")) as stopping,
        Scripted() as healthy,
        Client([dead_address, stopping.address, healthy.address]) as client,
    ):
        first, second = client.run(PLAN), client.run(PLAN)
    assert [start.id for start in stopping.requests] == [first.id]
    assert [start.id for start in healthy.requests] == [first.id, second.id]


def test_bulk_retry_goes_past_a_vanished_transaction_but_stops_when_not_allowed():
    gone = failing(StatusCode.NOT_FOUND, "TRANSACTION_NOT_FOUND")

    async def retry_all(address):
        async with AsyncClient(address) as client:
            return await client.retry_stuck(rate=10_000)

    with Scripted(lambda request: (gone if request.id == "7" else committed)(request)) as server:
        server.listed = [str(number) for number in range(100)]
        report = asyncio.run(retry_all(server.address))
        assert (report.retried, list(report.failed)) == (99, ["7"])
        assert sorted(request.id for request in server.requests) == sorted(server.listed)

        server.calls.clear()
        server.answer = failing(StatusCode.PERMISSION_DENIED, "OPERATORS_ONLY")
        with Client(server.address) as client, pytest.raises(NotAllowed):
            client.retry_stuck(rate=50)
        assert len(server.requests) == 5


def test_with_no_coordinator_the_error_says_how_to_start_one(dead_address):
    with Client(dead_address) as client, pytest.raises(Unavailable) as caught:
        client.run(PLAN, timeout=None)
    for error in (caught.value, *run_together(dead_address, "ab")):
        assert f"answers at {dead_address}. Start one with `amends serve`" in str(error)


def test_another_kind_of_server_is_named_as_such():
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        with Client(address) as client, pytest.raises(CallError, match="not an Amends coordinator"):
            client.run(PLAN)
        server.stop(None).wait()


@pytest.mark.parametrize("form", ["http://{}", "me:hunter2@{}", "{}/", ""])
def test_a_bad_address_is_turned_down_without_its_password(form, dead_address):
    with pytest.raises(ValueError, match=r"such as") as caught:
        Client(form.format(dead_address))
    assert "hunter2" not in str(caught.value)


def test_wrong_arguments_are_named_before_any_call(dead_address):
    with Client(dead_address) as client:
        with pytest.raises(TypeError, match="id is a string"):
            client.run(PLAN, id=17)
        with pytest.raises(TypeError, match="timeout= takes a timedelta"):
            client.run(PLAN, timeout=30)
        with pytest.raises(TypeError, match="A plan is a Saga"):
            client.run({"steps": []})
        with pytest.raises(TypeError, match="Did you mean 'state'"):
            list(client.list(states=["running"]))
    with pytest.raises(CallError, match="closed"):
        client.run(PLAN)


def test_a_token_travels_under_tls_in_unary_and_batched_calls(tmp_path):
    authority = Authority(tmp_path)
    trusting = authority.channel_credentials()
    with Scripted(credentials=authority.server_tls().credentials()) as server:
        with Client(server.address, token="one", credentials=trusting) as client:
            client.run(PLAN)
        assert server.metadata["authorization"] == "Bearer one"
        run_together(server.address, "ab", token="two", credentials=trusting)
        assert server.metadata["authorization"] == "Bearer two"


def test_a_token_needs_tls_or_consent_unless_the_address_is_plainly_loopback():
    with Scripted() as server:
        resolved = f"dns:///{server.address}"
        with pytest.raises(ValueError, match="clear text"):
            Client(resolved, token="secret")
        with Client(resolved, token="secret", insecure=True) as client:
            assert client.run(PLAN).committed


def test_a_token_that_a_proxy_quotes_stays_out_of_the_error():
    quoting = failing(StatusCode.UNAUTHENTICATED, message="bad header: Bearer hunter2")
    with (
        Scripted(quoting) as server,
        Client(server.address, token="hunter2") as client,
        pytest.raises(NotAllowed, match="Bearer <token>"),
    ):
        client.run(PLAN)


def test_an_async_client_belongs_to_one_loop():
    with Scripted() as server, asyncio.Runner() as first:
        client = AsyncClient(server.address)
        first.run(client.run(PLAN))
        with ThreadPoolExecutor(1) as other, pytest.raises(CallError, match="another event loop"):
            other.submit(asyncio.run, client.run(PLAN)).result()
        first.run(client.close())


FORKING = """
import os, sys
from amends import CallError, Client, Saga

def run_in_child():
    if pid := os.fork():
        os.waitpid(pid, 0)
        return
    try:
        print(client.run(Saga("x")).state, flush=True)
    except CallError as error:
        print(error, flush=True)
    os._exit(0)

client = Client(sys.argv[1])
run_in_child()
client.run(Saga("x"))
run_in_child()
"""


def test_a_client_may_be_made_before_a_fork_but_not_used():
    with Scripted() as server:
        command = [sys.executable, "-c", FORKING, server.address]
        unused, used = subprocess.check_output(command, text=True, timeout=120).splitlines()
    assert unused == "committed"
    assert "used before the process forked" in used


@pytest.mark.parametrize(
    ("first", "then", "words"),
    [
        (
            lambda start: pb.Transaction(id=start.id, state=pb.STATE_RUNNING),
            failing(StatusCode.RESOURCE_EXHAUSTED, "OVERLOADED"),
            "'order-17' is saved and goes on",
        ),
        (
            failing(StatusCode.UNAVAILABLE, "STOPPING"),
            failing(StatusCode.INVALID_ARGUMENT, "UNKNOWN_PARTICIPANT"),
            r"may have taken effect.*'order-17'",
        ),
    ],
)
def test_a_start_that_may_be_saved_is_never_reported_as_turned_down(first, then, words):
    answers = iter([first])
    with (
        Scripted(lambda request: next(answers, then)(request)) as server,
        Client(server.address) as client,
        pytest.raises(Unavailable, match=words),
    ):
        client.run(PLAN, id="order-17", timeout=timedelta(seconds=2))
