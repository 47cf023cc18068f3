"""A busy AsyncClient sends its calls on a stream, and callers see no difference."""

import asyncio
import signal
from contextlib import asynccontextmanager

import grpc
import pytest

from amends import Aborted, AsyncClient, CallError, IdReused, InvalidPlan, NotAllowed, Saga
from amends._shared import streams
from amends.client import _call_queue
from amends.client._transports import AsyncioTransport
from amends.v1 import coordinator_pb2 as rpc
from amends.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from tests.client.bank import Hold, Money
from tests.client.scripted import Scripted
from tests.support.coordinator import Coordinator
from tests.support.waiting import wait_until

PLAN = Saga("x").step("bank.debit", Money(1))
LONG = 600


@pytest.fixture
def methods(monkeypatch):
    """The method of each gRPC call, of a client that takes every call for a quick one."""
    for name in ("BRISK_SECONDS", "LIFE_SECONDS", "_PROBE_SECONDS"):
        monkeypatch.setattr(streams, name, LONG)
    called, invoke = [], AsyncioTransport.invoke

    def noting(transport, address, method, *rest):
        called.append(method)
        return invoke(transport, address, method, *rest)

    monkeypatch.setattr(AsyncioTransport, "invoke", noting)
    return called


@asynccontextmanager
async def streaming(address, **options):
    async with asyncio.timeout(60), AsyncClient(address, **options) as client:
        queue = client._cluster.transport._queues[client.addresses[0]]
        while not queue._streams._idle:
            await client.run(PLAN)
        yield client
    assert not queue._tasks


async def transfer(client, id, amount):
    async with client.open(Saga("open"), id=id) as tx:
        hold = await tx.step("bank.debit", Money(amount), returns=Hold)
        await tx.step("bank.credit", Money(hold.net))
        await tx.commit()
    return hold.net


def test_calls_of_every_kind_share_a_stream_and_get_their_own_answers(
    coordinator, bank, id, methods
):
    async def scenario():
        async with streaming(coordinator.address) as client:
            await client.run(PLAN, id=id)
            methods.clear()
            for number in range(3):
                assert (await client.run(PLAN, id=f"{id}-{number}")).id == f"{id}-{number}"
            assert methods == []
            return await asyncio.gather(
                *(transfer(client, f"{id}+{amount}", amount) for amount in (5, 6, 7, 101)),
                client.run(Saga("other").step("bank.debit"), id=id),
                client.run(Saga("x").step("nobody.debit")),
                return_exceptions=True,
            )

    *nets, refused, reused, unknown = asyncio.run(scenario())
    assert nets == [4, 5, 6]
    assert [type(each) for each in (refused, reused, unknown)] == [Aborted, IdReused, InvalidPlan]
    assert bank.counts(f"{id}+") == {"debit": 3, "credit": 3}
    assert not {"Start", "StartBatch", "Extend", "Commit"} & set(methods)


def test_a_call_that_waits_holds_up_no_later_one(coordinator, bank, id, methods):
    async def scenario():
        async with streaming(coordinator.address) as client:
            slow = asyncio.create_task(client.run(Saga("x").step("bank.slow"), id=id))
            await asyncio.to_thread(bank.gate(id).wait_until_reached)
            assert (await client.start(PLAN, id=f"{id}-2")).id == f"{id}-2"
            bank.gate(id).opened.set()
            assert (await slow).committed

    asyncio.run(scenario())


@pytest.mark.parametrize("turns", range(6))
def test_closing_fails_a_call_on_a_new_stream_at_once_and_sends_no_later_one(
    coordinator, bank, id, methods, turns
):
    async def scenario():
        async with streaming(coordinator.address) as client:
            slow = Saga("x").step("bank.slow")
            first = asyncio.create_task(client.run(slow, id=id))
            await asyncio.to_thread(bank.gate(id).wait_until_reached)
            second = asyncio.create_task(client.run(slow, id=id))
            for _ in range(turns):
                await asyncio.sleep(0)
            await client.close()
            for call in (first, second, client.start(PLAN)):
                with pytest.raises(CallError, match="closed"):
                    await call

    asyncio.run(scenario())
    bank.gate(id).opened.set()


@pytest.mark.postgres
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGTERM], ids=lambda s: s.name)
@pytest.mark.parametrize("is_waiting", [False, True])
def test_calls_move_on_when_the_stream_s_node_ends(
    postgres, tmp_path, bank, id, methods, fault, is_waiting
):
    async def scenario():
        async with streaming([a.address, b.address]) as client:
            running = client.run(Saga("x").step("bank.slow"), id=id, timeout=None)
            if is_waiting:
                running = asyncio.create_task(running)
                await asyncio.to_thread(bank.gate(id).wait_until_reached)
            a.process.send_signal(fault)
            a.process.wait()
            bank.gate(id).opened.set()
            assert (await running).committed

    options = {"participants": {"bank": bank.address}, "database": postgres.create_database()}
    with Coordinator(tmp_path, **options) as a, Coordinator(tmp_path, **options) as b:
        asyncio.run(scenario())
    assert bank.journal(id) == ["slow"]


def test_a_token_that_is_withdrawn_stops_working_on_an_open_stream(tmp_path, bank, methods):
    tokens = tmp_path / "callers"
    tokens.write_text("old\n")

    async def scenario():
        async with streaming(node.address, token="old") as client:
            tokens.write_text("new\n")
            with pytest.raises(NotAllowed):
                while True:
                    await client.run(PLAN)

    with Coordinator(tmp_path, {"bank": bank.address}, caller_token_file=tokens) as node:
        asyncio.run(scenario())


def test_indexes_go_on_through_a_call_and_a_batch_has_a_limit(coordinator, id):
    start = rpc.StartRequest(id=id, plan=PLAN.to_proto())
    batches = [
        rpc.ExchangeRequest(starts=[start]),
        rpc.ExchangeRequest(),
        rpc.ExchangeRequest(commits=[{"id": "unknown"}], extends=[{"id": ""}]),
        rpc.ExchangeRequest(starts=[start] * 200, commits=[{"id": id}] * 57),
    ]
    answers = []
    with grpc.insecure_channel(coordinator.address) as channel:
        responses = CoordinatorServiceStub(channel).Exchange(iter(batches), timeout=60)
        with pytest.raises(grpc.RpcError, match="at most 256"):
            for response in responses:
                answers += [(r.index, r.error.reason) for r in response.replies] or ["empty"]
    assert answers == [(0, ""), "empty", (1, "INVALID_REQUEST"), (2, "TRANSACTION_NOT_FOUND")]


class Committing(Scripted):
    def Commit(self, request, context):
        return rpc.CommitResponse(transaction=self._unary("Commit", request, context))


def test_a_commit_whose_caller_is_cancelled_still_goes():
    async def scenario():
        async with AsyncClient(server.address) as client:
            committing = asyncio.create_task(client.commit("a"))
            await asyncio.sleep(0)
            committing.cancel()
            await asyncio.to_thread(wait_until, lambda: server.calls, "the commit")

    with Committing() as server:
        asyncio.run(scenario())
    assert [method for method, _ in server.calls] == ["Commit"]


def test_a_node_without_streams_gets_each_commit_in_a_call_of_its_own(methods):
    async def scenario():
        async with AsyncClient(server.address) as client:
            for _ in range(3):
                calls = client.commit("a"), client.run(PLAN, id="b"), client.commit("c")
                assert [result.id for result in await asyncio.gather(*calls)] == ["a", "b", "c"]

    with Committing() as server:
        asyncio.run(scenario())
    assert sorted(methods) == ["Commit"] * 6 + ["Exchange"] + ["Start"] * 3


@pytest.mark.parametrize("ending", ["a start that does not wait", "close"])
def test_calls_are_spaced_out_while_results_are_slow(monkeypatch, ending):
    monkeypatch.setattr(_call_queue, "_SPACING_SHARE", 1e9)
    monkeypatch.setattr(_call_queue, "_MOST_SPACING_SECONDS", LONG)
    monkeypatch.setattr(_call_queue, "_RECENT_BATCHES", 1)

    async def scenario():
        async with asyncio.timeout(60), AsyncClient(server.address) as client:
            await client.run(PLAN, id="first")
            held = asyncio.create_task(client.run(PLAN, id="held"))
            await client.get("first")
            if ending == "close":
                await client.close()
                with pytest.raises(CallError, match="closed"):
                    await held
            else:
                await asyncio.gather(client.start(PLAN, id="quick"), held)

    with Scripted() as server:
        asyncio.run(scenario())
    sent = [[request.id for request in requests] for _, requests in server.calls]
    assert sent[2:] == ([] if ending == "close" else [["held", "quick"]])
