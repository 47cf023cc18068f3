"""Many batches in one call, and the order in which queued commands run."""

from queue import SimpleQueue

import grpc
import pytest

from amends._shared.batching import Line
from amends._shared.security import bearer
from amends.v1 import participant_pb2 as pb
from tests.participant.rig import LONG, Gate, batch, compensate, execute, in_order, only, outcome
from tests.participant.servers import own_server
from tests.support.waiting import wait_until


def request(*commands):
    return pb.StreamRequest(commands=batch(*commands).commands)


def status_of(stub, *requests, **options):
    call = stub.Stream(iter(requests), timeout=LONG, **options)
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_a_stream_answers_one_batch_after_another_and_counts_on(any_rig):
    any_rig.add_pay()
    outbox = SimpleQueue()
    call = any_rig.serve().Stream(iter(outbox.get, None), timeout=LONG)

    def exchange(*commands):
        outbox.put(request(*commands))
        replies = list(next(call).replies)
        while len(replies) < len(commands):
            replies += next(call).replies
        return {r.index: outcome(getattr(r, r.WhichOneof("response"))) for r in replies}

    assert exchange() == {}
    assert exchange(execute("a.0")) == {0: "done"}
    assert exchange(execute("b.0", payload="no"), compensate("a.0")) == {1: "refused", 2: "undone"}
    outbox.put(None)
    assert (list(call), call.code().name) == ([], "OK")
    assert any_rig.effects() == ["pay a.0", "refund a.0"]


@only("sqlite")
def test_a_stream_needs_the_token_and_keeps_the_limit(rig):
    rig.add_pay()
    stub, token = rig.serve(token="s3cret"), bearer("s3cret")
    assert status_of(stub, request(execute())) == status_of(stub) == "UNAUTHENTICATED"
    too_many = request(*[execute()] * 257)
    assert status_of(stub, request(), too_many, metadata=token) == "INVALID_ARGUMENT"
    assert rig.states() == []
    assert status_of(stub, request(execute()), metadata=token) == "OK"


@only("sqlite")
@pytest.mark.parametrize("shell", ["sync", "aio"])
def test_a_service_s_own_server_offers_no_stream(rig, shell):
    rig.add_pay()
    assert status_of(rig.stub(own_server(rig, shell)), request(execute())) == "UNIMPLEMENTED"
    assert rig.states() == []


@only("sqlite")
def test_commands_that_continue_a_transaction_pass_the_queue(rig):
    gate = Gate()
    rig.add_pay()
    rig.bank.transactional("slow", read_only=True)(lambda ctx: gate.pass_through())
    stub = rig.serve()
    slow = stub.Execute.future(execute("s.0", "slow"))
    gate.wait_until_reached()
    queued = stub.Batch(batch(execute("a.0"), execute("b.0"), execute("c.1", continues=True)))
    wait_until(lambda: rig.running._dispatcher().load() == 4, "the batch to queue")
    gate.open()
    assert [outcome(each) for each in (slow.result(), *in_order(queued))] == ["done"] * 4
    assert rig.effects() == ["pay c.1", "pay a.0", "pay b.0"]


def test_new_work_keeps_its_order_and_a_share_of_the_turns():
    line, served = Line(), []
    for number in range(10):
        line.join(number, False)
    for number in range(100, 200):
        line.join(number, True)
        served.append(line.popleft())
    served += line

    assert [number for number in served if number < 100] == list(range(10))
    assert [number for number in served if number >= 100] == list(range(100, 200))
    assert [served.index(number) for number in range(3)] == [8, 17, 26]
