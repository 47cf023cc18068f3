import asyncio
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from sqlalchemy import event
from sqlalchemy.exc import IntegrityError

from amends import Refuse, SetupError
from amends._shared.limits import MAX_PAYLOAD_BYTES
from amends.participant import dispatcher, handling, runner, service
from amends.v1 import participant_pb2 as pb
from tests.participant.rig import (
    LONG,
    PIVOT,
    Account,
    Gate,
    batch,
    compensate,
    confirm,
    execute,
    in_order,
    only,
    outcome,
    replies,
    write,
)
from tests.participant.servers import SHELLS, own_server
from tests.support.waiting import is_listening, wait_until


@pytest.mark.parametrize("shell", SHELLS)
def test_every_call_works_on_every_kind_of_server(any_rig, shell):
    any_rig.add_pay()
    stub = any_rig.stub(own_server(any_rig, shell))
    assert outcome(stub.Execute(execute("a.0"))) == "done"
    assert outcome(stub.Confirm(confirm("a.0"))) == "confirmed"
    assert outcome(stub.Compensate(compensate("b.0"))) == "nothing_to_undo"
    mixed = batch(execute("c.0"), execute("d.0", payload="no"), confirm("b.0"), compensate("a.0"))
    assert list(map(outcome, in_order(stub.Batch(mixed)))) == [
        "done",
        "refused",
        "conflict",
        "conflict",
    ]
    assert in_order(stub.Batch(batch())) == []
    stub.Forget(pb.ForgetRequest(participant="bank", keys=["a.0", "b.0", "none.0", "\0"]))
    assert (any_rig.states(), any_rig.effects()) == (["done", "refused"], ["pay a.0", "pay c.0"])


@only("sqlite")
@pytest.mark.parametrize("rig_name", ["rig", "async_rig"])
def test_async_handlers_run_on_the_loop_of_the_application_s_server(storage, request, rig_name):
    rig, loops = request.getfixturevalue(rig_name), []

    @rig.bank.external("pay", read_only=True)
    async def pay(ctx):
        loops.append(threading.current_thread().name)

    rig.stub(own_server(rig, "aio")).Execute(execute())
    assert loops == ["application"]


@pytest.mark.parametrize("shell", ["start", "aio"])
def test_slow_external_commands_hold_back_no_other_reply(any_rig, shell):
    gate = Gate()
    any_rig.add_pay()
    any_rig.bank.external("slow", read_only=True)(lambda ctx: gate.pass_through())
    slow = [execute(f"s.{n}", "slow") for n in range(20)]
    stream = replies(any_rig.stub(own_server(any_rig, shell)).Batch(batch(*slow, execute())))
    first, _ = next(stream)
    gate.open()
    assert first == 20
    assert sorted(index for index, _ in stream) == list(range(20))


@only("postgres", "mariadb")
def test_a_slow_transactional_command_holds_back_no_other_reply(any_rig):
    gate = Gate()
    any_rig.add_pay()

    async def wait(ctx):
        await asyncio.to_thread(gate.pass_through)

    is_async = any_rig.bank.engine.dialect.is_async
    slow = wait if is_async else lambda ctx: gate.pass_through()
    any_rig.bank.transactional("slow", read_only=True)(slow)
    stream = replies(
        any_rig.serve().Batch(batch(execute("s.0", "slow"), execute(), execute("b.0")))
    )
    firsts = {next(stream)[0], next(stream)[0]}
    gate.open()
    assert (firsts, next(stream)[0]) == ({1, 2}, 0)


@only("sqlite")
@pytest.mark.parametrize("shell", ["start", "aio"])
def test_replies_wait_for_their_batch_only_under_load(rig, shell, monkeypatch):
    monkeypatch.setattr(service, "MAX_GATHER_SECONDS", 10 * LONG)
    monkeypatch.setattr(service, "_GATHER_SECONDS_EACH", LONG)
    load, last = Gate(), Gate()
    rig.add_pay()
    rig.bank.external("load", read_only=True)(lambda ctx: load.pass_through())
    rig.bank.external("last", read_only=True)(lambda ctx: last.pass_through())
    stub = rig.stub(own_server(rig, shell))
    idle = stub.Batch(batch(execute("a.0"), execute("a.1", "last")), timeout=LONG)
    assert len(next(idle).replies) == 1

    loading = stub.Batch(batch(*(execute(f"b.{n}", "load") for n in range(8))))
    wait_until(lambda: rig.states().count("attempting") == 9, "the load")
    busy = stub.Batch(batch(execute("c.0"), execute("c.1", "last")), timeout=LONG)
    wait_until(lambda: len(rig.effects()) == 2, "the quick step")
    last.open()
    sizes = [len(message.replies) for message in busy]
    load.open()
    assert sizes == [2]
    assert (len(in_order(idle)), len(in_order(loading))) == (1, 8)


@only("sqlite")
def test_a_failure_outside_any_handler_stops_no_worker(rig):
    rig.add_pay()
    rig.bank.transactional("fail", read_only=True)(lambda ctx: 1 / 0)
    with rig.bank.copy(on_error=lambda error: 1 / 0).start("127.0.0.1:0") as server:
        stream = rig.stub(server.address).Batch(batch(execute("a.0", "fail"), execute("b.0")))
        assert next(replies(stream))[0] == 1
        stream.cancel()


@pytest.fixture
def all_quick(monkeypatch):
    for module in (handling, runner):
        monkeypatch.setattr(module, "QUICK_SECONDS", LONG)


@only("sqlite")
def test_on_sqlite_a_batch_shares_a_commit_and_each_command_keeps_its_own_fate(any_rig, all_quick):
    @any_rig.bank.transactional("pay")
    def pay(ctx, how):
        write(ctx.session, ctx.key)
        if how:
            raise Refuse if how == "refuse" else ValueError

    pay.compensate(lambda ctx: None)
    stub = any_rig.serve()
    stub.Execute(execute("first.0"))
    commits = []
    event.listen(any_rig.running._bound().sync_engine, "commit", commits.append)
    hows = [None, "refuse", "fail", None]
    requests = [execute(f"a.{n}", payload=how) for n, how in enumerate(hows)]
    answers = in_order(stub.Batch(batch(*requests, requests[0], requests[1])))
    assert list(map(outcome, answers)) == ["done", "refused", "error", "done", "done", "refused"]
    assert any_rig.effects() == ["first.0", "a.0", "a.3"]
    assert len(commits) == 1


@only("sqlite")
@pytest.mark.parametrize("how", ["rollback", "flush", "or rollback"])
def test_on_sqlite_a_command_that_ends_the_shared_transaction_costs_the_others_nothing(
    any_rig, all_quick, how
):
    @any_rig.bank.transactional("pay")
    def pay(ctx, spoil):
        write(ctx.session, ctx.key)
        if spoil and how == "rollback":
            ctx.session.rollback()
        elif spoil and how == "flush":
            ctx.session.add_all([Account(name="a"), Account(name="a")])
        elif spoil:
            with suppress(IntegrityError):
                insert = "INSERT OR ROLLBACK INTO effects (what) VALUES (NULL)"
                ctx.session.connection().exec_driver_sql(insert)
            write(ctx.session, "after")

    stub = any_rig.serve()
    stub.Execute(execute("first.0", kind=PIVOT))
    requests = [execute(f"a.{n}", payload=n == 2, kind=PIVOT) for n in range(5)]
    answers = list(map(outcome, in_order(stub.Batch(batch(*requests)))))
    assert answers == ["done", "done", "error", "done", "done"]
    assert any_rig.effects() == ["first.0", "a.0", "a.1", "a.3", "a.4"]


@only("sqlite")
def test_on_sqlite_a_handler_not_known_to_be_quick_delays_no_earlier_reply(rig, all_quick):
    gate = Gate()
    rig.add_pay()
    rig.bank.transactional("slow", read_only=True)(lambda ctx: gate.pass_through())
    stub = rig.serve()
    stub.Execute(execute("first.0"))
    stream = replies(stub.Batch(batch(execute("a.0"), execute("a.1"), execute("a.2", "slow"))))
    firsts = [next(stream)[0], next(stream)[0]]
    gate.open()
    assert (firsts, next(stream)[0]) == ([0, 1], 2)


@only("sqlite")
def test_outputs_that_pass_the_message_limit_together_all_arrive(rig, all_quick):
    rig.bank.transactional("pay", read_only=True)(lambda ctx: b"x" * MAX_PAYLOAD_BYTES)
    answers = in_order(rig.serve().Batch(batch(*(execute(f"a.{n}") for n in range(8)))))
    assert [len(answer.done.output.raw) for answer in answers] == [MAX_PAYLOAD_BYTES] * 8


@only("sqlite")
def test_commands_past_the_queue_s_limit_are_told_to_retry(rig, monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_QUEUED", 3)
    rig.add_pay()
    answers = in_order(rig.serve().Batch(batch(*(execute(f"a.{n}") for n in range(5)))))
    assert list(map(outcome, answers)) == ["done"] * 3 + ["retry_later"] * 2


@only("sqlite")
@pytest.mark.parametrize("shell", ["start", "aio"])
def test_calls_past_their_limits_or_for_another_participant_are_turned_down(rig, shell):
    rig.add_pay()
    stub = rig.stub(own_server(rig, shell))
    assert "not 'shop'" in stub.Execute(execute(participant="shop")).error.message
    for call, words in [
        (lambda: list(stub.Batch(batch(*[execute()] * 257))), "at most 256"),
        (lambda: stub.Forget(pb.ForgetRequest(participant="bank", keys=["a"] * 1001)), "1000"),
        (lambda: stub.Forget(pb.ForgetRequest(participant="shop", keys=["a"])), "not 'shop'"),
    ]:
        with pytest.raises(grpc.RpcError) as caught:
            call()
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert words in caught.value.details()
    assert rig.states() == []


TEXTS = ["", " ", "\0", "a\nb", "'; --", "\\", "%s", "é🔒", "x" * 65, "x" * 70_000]
NUMBERS = [0, -1, 99, 2**31 - 1]


def spoiled(chance, request):
    command = request.command
    for _ in range(chance.randint(1, 3)):
        field = chance.choice(command.DESCRIPTOR.fields)
        if field.type == field.TYPE_STRING:
            setattr(command, field.name, chance.choice(TEXTS))
        elif field.type == field.TYPE_ENUM:
            setattr(command, field.name, chance.choice(NUMBERS))
        elif field.type == field.TYPE_BOOL:
            setattr(command, field.name, True)
        elif chance.random() < 0.3:
            command.ClearField(field.name)
        elif field.name != "payload":
            getattr(command, field.name).seconds = chance.choice([-(2**63), -1, 2**63 - 1])
            getattr(command, field.name).nanos = chance.choice(NUMBERS)
        elif chance.random() < 0.5:
            command.payload.json = chance.choice([*TEXTS, "[" * 50_000, "1e999", "NaN"])
        else:
            command.payload.proto.type_url = chance.choice([*TEXTS, "x/amends.v1.Command"])
            command.payload.proto.value = chance.randbytes(9)
    return request


def test_generated_bad_messages_get_answers_and_break_nothing(rig):
    def pay(ctx, payload):
        ctx.lock(f"lock {len(ctx.key) % 3}")
        write(ctx.session, ctx.key)

    rig.bank.transactional("pay")(pay).compensate(lambda ctx: None)
    rig.bank.external("mail")(lambda ctx, payload: payload).compensate(lambda ctx: None)
    chance = random.Random(4)
    server = rig.enter_context(rig.running.start("127.0.0.1:0"))
    stub = rig.stub(server.address)

    def generated():
        make = chance.choice([execute, execute, confirm, compensate])
        key = f"t{chance.randrange(30)}.{chance.randrange(12)}"
        return spoiled(chance, make(key, chance.choice(["pay", "mail"])))

    for _ in range(15):
        request = batch(*(generated() for _ in range(20)))
        request.commands.add()
        answers = dict(replies(stub.Batch(request, timeout=LONG)))
        assert sorted(answers) == list(range(21))
        assert all(outcome(answer) for answer in answers.values())
    channel = rig.enter_context(grpc.insecure_channel(server.address))
    send_bytes = channel.unary_unary("/amends.v1.ParticipantService/Execute")
    for _ in range(100):
        message = bytearray(execute("m.0", payload={"a": 1}).SerializeToString())
        message[chance.randrange(len(message))] = chance.randrange(256)
        try:
            send_bytes(bytes(message), timeout=LONG)
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.INTERNAL

    assert {type(error).__name__ for error in rig.errors} == {"CommandError", "PayloadError"}
    assert len(rig.effects()) == len(set(rig.effects()))
    assert outcome(stub.Execute(execute("good.0", "mail"))) == "done"


@only("sqlite")
def test_the_server_has_health_and_reflection(rig):
    server = rig.enter_context(rig.running.start("127.0.0.1:0"))
    with grpc.insecure_channel(server.address) as channel:
        for name in ("", "amends.v1.ParticipantService"):
            request = health_pb2.HealthCheckRequest(service=name)
            status = health_pb2_grpc.HealthStub(channel).Check(request).status
            assert status == health_pb2.HealthCheckResponse.SERVING
        reflected = ProtoReflectionDescriptorDatabase(channel)
        assert "amends.v1.ParticipantService" in reflected.get_services()
        assert reflected.FindFileContainingSymbol("amends.v1.Command").package == "amends.v1"


@only("sqlite")
def test_a_port_is_shared_only_on_request(rig):
    server = rig.enter_context(rig.running.start("127.0.0.1:0"))
    with pytest.raises(SetupError, match="another process has the port"):
        rig.replica().start(server.address)


@only("sqlite")
def test_stopping_gives_up_on_a_handler_that_outlasts_the_grace(rig):
    gate = Gate()
    rig.bank.external("pay", read_only=True)(lambda ctx: gate.pass_through())
    server = rig.running.start("127.0.0.1:0")
    call = rig.stub(server.address).Execute.future(execute())
    gate.wait_until_reached()
    server.stop(timedelta(0))
    assert call.exception() is not None
    gate.open()
    wait_until(lambda: rig.states() == ["done"], "the record")


SERVING = """
import sys
from amends import Participant
bank = Participant("bank", sys.argv[1])

@bank.external("pay", read_only=True)
async def pay(ctx):
    print("running", flush=True)
    return input()

bank.serve("127.0.0.1:0")
print("returned")
"""


@only("sqlite")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_running_commands_finish_and_then_serve_returns(rig, number):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-W", "error", "-c", SERVING, rig.storage.url]
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            announced = next(line for line in process.stderr if line.startswith("Listening on"))
            address = announced.split()[2].rstrip(".")
            call = rig.stub(address).Execute.future(execute())
            assert process.stdout.readline() == "running\n"
            process.send_signal(number)
            wait_until(lambda: not is_listening(int(address.partition(":")[2])), "the port")
            output, errors = process.communicate("finished\n", timeout=LONG)
        finally:
            process.kill()
    assert call.result().done.output.json == '"finished"'
    assert (process.returncode, output) == (0, "returned\n")
    assert "Traceback" not in errors


@only("sqlite")
def test_serve_and_a_forked_participant_say_what_to_do_instead(rig, monkeypatch):
    with ThreadPoolExecutor(1) as thread, pytest.raises(SetupError, match=r"Use start\(\)"):
        thread.submit(rig.running.serve, "127.0.0.1:0").result()
    rig.send(compensate())
    with monkeypatch.context() as patch, pytest.raises(SetupError, match="after the fork"):
        patch.setattr(os, "getpid", lambda: -1)
        rig.send(compensate())
