"""Starting, settings that change, overload, a full disk, clean-up, restores and bad messages."""

import asyncio
import random
import resource
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import grpc
import pytest
import sqlalchemy as sa
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from grpc_status import rpc_status

from amends import AsyncClient, Client, InvalidPlan, NotFound, Saga, Tcc, WrongState
from amends.v1 import coordinator_pb2 as api
from amends.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from tests.coordinator.messages import random_message
from tests.support.coordinator import Coordinator
from tests.support.ledger import Ledger
from tests.support.waiting import wait_until

PLAN = Saga("plan").step("ledger.work", name="a").step("ledger.work", name="b")


def amends(folder, *arguments):
    command = [sys.executable, "-m", "amends_coordinator", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def is_gone(client, id):
    try:
        client.get(id)
    except NotFound:
        return True
    return False


def test_a_second_coordinator_on_the_same_file_or_port_says_so(tmp_path):
    with Coordinator(tmp_path) as first:
        same_file = amends(tmp_path, "serve", "--listen", "127.0.0.1:0")
        same_port = amends(
            tmp_path, "serve", "--listen", first.address, "--database", "sqlite:///b"
        )
    assert (same_file.returncode, same_port.returncode) == (1, 1)
    assert "Another coordinator is using" in same_file.stderr
    assert "the port is in use" in same_port.stderr
    assert "Traceback" not in same_file.stderr + same_port.stderr


def test_it_offers_health_and_reflection(coordinator):
    with grpc.insecure_channel(coordinator.address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        asked = reflection_pb2.ServerReflectionRequest(list_services="")
        [answer] = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            iter([asked])
        )
    assert health.status == health.SERVING
    assert "amends.v1.CoordinatorService" in [s.name for s in answer.list_services_response.service]


def test_errors_carry_their_reason(stub):
    with pytest.raises(grpc.RpcError) as raised:
        stub.Get(api.GetRequest(id="😀" * 255))
    info = error_details_pb2.ErrorInfo()
    rpc_status.from_call(raised.value).details[0].Unpack(info)
    assert raised.value.code() == grpc.StatusCode.NOT_FOUND
    assert (info.domain, info.reason) == ("amends", "TRANSACTION_NOT_FOUND")


def test_generated_bad_messages_get_named_errors_and_harm_nothing(coordinator, client):
    chance, seen = random.Random(1), set()
    service = api.DESCRIPTOR.services_by_name["CoordinatorService"]
    methods = [method for method in service.methods if method.name not in ("Pause", "Watch")]
    with grpc.insecure_channel(coordinator.address) as channel:
        for _ in range(1500):
            method = chance.choice(methods)
            data = random_message(getattr(api, method.input_type.name), chance).SerializeToString()
            if chance.random() < 0.1:
                data = data[: len(data) // 2] + chance.randbytes(3)
            try:
                list(channel.unary_stream(f"/{service.full_name}/{method.name}")(data, timeout=60))
                seen.add("OK")
            except grpc.RpcError as error:
                assert rpc_status.from_call(error), (method.name, data, error)
                seen.add(error.code().name)
    assert {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION"} <= seen
    assert client.run(PLAN).committed


def test_a_participant_is_added_without_a_restart_and_a_bad_edit_changes_nothing(tmp_path, ledger):
    file = tmp_path / "amends.toml"
    file.write_text("[participants]\n")
    with Coordinator(tmp_path) as coordinator, Client(coordinator.address) as client:
        with pytest.raises(InvalidPlan, match="no participant 'ledger'"):
            client.run(PLAN)
        file.write_text(f'[participants]\nledger = "{ledger.address}"\n')
        wait_until(client.participants)
        file.write_text("[participants\n")
        wait_until(lambda: "the old ones stay" in coordinator.log)
        assert client.run(PLAN).committed


def test_past_its_limit_it_refuses_starts_and_waiting_ones_do_not_count(tmp_path, ledger, id):
    with (
        Coordinator(tmp_path, {"ledger": ledger.address}, max_active=2) as coordinator,
        Client(coordinator.address) as client,
        grpc.insecure_channel(coordinator.address) as channel,
    ):
        for _ in range(5):
            client.start(Saga("plan").step("ledger.work", {"pending": True}))
        replies = [ledger.hold_reply(f"{id}{n}", "execute", "a") for n in range(2)]
        for n in range(2):
            client.start(PLAN, id=f"{id}{n}")
        with pytest.raises(grpc.RpcError) as raised:
            CoordinatorServiceStub(channel).Start(api.StartRequest(id=id, plan=PLAN.to_proto()))
        assert raised.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert is_gone(client, id)
        for reply in replies:
            reply.set()
        assert client.run(PLAN, id=id).committed


def test_more_commands_than_a_participant_may_queue_wait_their_turn(tmp_path):
    plan = Tcc("wide")
    for n in range(1500):
        plan.step("ledger.hold", name=str(n))

    async def run_four(address):
        async with AsyncClient(address) as client:
            return await asyncio.gather(*(client.run(plan, timeout=None) for _ in range(4)))

    with (
        Ledger(tmp_path) as ledger,
        ledger.participant.start("127.0.0.1:0") as server,
        Coordinator(tmp_path, {"ledger": server.address}) as coordinator,
    ):
        results = asyncio.run(run_four(coordinator.address))
        assert [len(ledger.effects(result.id)) for result in results] == [3000] * 4


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_gives_an_error_and_loses_nothing_acknowledged(tmp_path, ledger, id):
    plan = Saga("plan").step("ledger.work", {"pad": "x" * 50_000}).to_proto()
    with (
        Coordinator(tmp_path, {"ledger": ledger.address}) as coordinator,
        grpc.insecure_channel(coordinator.address) as channel,
    ):
        # No file of the process can grow past this, as on a disk with no more room.
        limit = (2_000_000, resource.RLIM_INFINITY)
        resource.prlimit(coordinator.process.pid, resource.RLIMIT_FSIZE, limit)
        acknowledged = []
        with pytest.raises(grpc.RpcError, match="cannot use its database") as raised:
            for n in range(1000):
                CoordinatorServiceStub(channel).Start(api.StartRequest(id=f"{id}{n}", plan=plan))
                acknowledged.append(f"{id}{n}")
        assert raised.value.code() == grpc.StatusCode.UNAVAILABLE
        assert acknowledged
        coordinator.kill()
        coordinator.start()
        with Client(coordinator.address) as client:
            assert all(client.wait(each).committed for each in acknowledged)


def test_clean_up_follows_completion_and_never_age(new_database, tmp_path):
    brief = {"retention": "1ms", "clock_skew": "1ms", "step_timeout": "2s"}
    with (
        Ledger(tmp_path) as ledger,
        ledger.participant.start("127.0.0.1:0") as server,
        Coordinator(tmp_path, {"ledger": server.address}, new_database(), **brief) as coordinator,
        Client(coordinator.address) as client,
    ):
        waiting = Saga("plan").step("ledger.work", name="a").step("ledger.work", {"pending": True})
        old = client.start(waiting, id="old")
        finished = client.run(Saga("plan").step("ledger.work", {"refuse": True}), id="finished")
        wait_until(lambda: is_gone(client, "finished"))
        assert datetime.now(UTC) - finished.start_time > timedelta(seconds=2)
        assert ledger.participant.record(f"{finished.uid}.0") is None
        assert ledger.participant.record(f"{old.uid}.0") is not None
        client.abort("old")
        ledger.wait_for_effect("old", "undo a")
        wait_until(lambda: is_gone(client, "old"))
        with ledger.participant.engine.connect() as connection:
            assert connection.scalar(sa.text("SELECT count(*) FROM amends_steps")) == 0


def test_a_restored_log_drives_forward_what_had_committed_and_holds_open_ones(tmp_path):
    deadline = timedelta(seconds=12)
    saga = (
        Saga("plan", deadline=deadline).step("ledger.work", name="a").step("ledger.work", name="b")
    )
    opened = Tcc("plan", deadline=deadline).step("ledger.hold", name="a").to_proto()
    opened.open = True
    (live := tmp_path / "live").mkdir()
    with (
        Ledger(tmp_path) as ledger,
        Coordinator(live, {"ledger": ledger.address}) as coordinator,
        Client(coordinator.address) as client,
    ):
        replies = [ledger.hold_reply(id, "execute", "b") for id in ("committed", "aborted")]
        for id, plan in (("committed", saga), ("aborted", saga), ("open", opened)):
            passes = client.start(plan, id=id).deadline_time
            ledger.wait_for_effect(id, "do a" if id == "open" else "do b")
        with (source := sa.create_engine(coordinator.database)).connect() as connection:
            connection.exec_driver_sql(f"VACUUM INTO '{tmp_path}/backup.db'")
        source.dispose()
        replies[0].set()
        assert client.wait("committed").committed
        assert client.commit("open", wait=timedelta(minutes=1)).committed
        assert client.abort("aborted", wait=timedelta(minutes=1)).aborted
        replies[1].set()
        assert "Another coordinator" in amends(live, "restore").stderr

        coordinator.kill()
        for file in live.glob("amends.db*"):
            file.unlink()
        shutil.copy(tmp_path / "backup.db", live / "amends.db")
        assert "Marked 3" in amends(live, "restore").stdout
        wait_until(lambda: datetime.now(UTC) > passes)
        coordinator.start()
        assert client.wait("committed").committed
        assert client.wait("aborted").aborted
        wait_until(lambda: [row.id for row in client.list(error_contains="restored")] == ["open"])
        with pytest.raises(WrongState, match="restored"):
            client.abort("open")
        client.commit("open", override_restored=True)
        assert client.wait("open").committed
        assert ledger.effects("committed") == ["do a", "do b"]
        assert ledger.effects("aborted") == ["do a", "do b", "undo b", "undo a"]
        assert ledger.effects("open") == ["do a", "confirm a"]


@pytest.mark.parametrize("steps", [1, 2])
def test_an_answer_that_is_not_protobuf_is_an_error_of_that_step(tmp_path, steps):
    handlers = {
        "Execute": grpc.unary_unary_rpc_method_handler(lambda *_: b"\xff"),
        "Batch": grpc.unary_stream_rpc_method_handler(lambda *_: iter([b"\xff"])),
    }
    service = grpc.method_handlers_generic_handler("amends.v1.ParticipantService", handlers)
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads, [service])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        with Coordinator(tmp_path, {"p": address}) as node, Client(node.address) as client:
            plan = Tcc("plan")
            for n in range(steps):
                plan.step("p.act", name=str(n))
            client.start(plan, id="id")
            wait_until(lambda: "_answer: " in client.get("id").last_error)
        server.stop(None).wait()


def test_a_damaged_record_is_named_and_stops_nothing_else(tmp_path, ledger):
    with (
        Coordinator(tmp_path, {"ledger": ledger.address}) as coordinator,
        Client(coordinator.address) as client,
        grpc.insecure_channel(coordinator.address) as channel,
    ):
        client.run(PLAN, id="damaged")

        def change(assignment):
            with closing(sqlite3.connect(tmp_path / "amends.db")) as database, database:
                database.execute(f"UPDATE amends_transactions SET {assignment}")

        change("tail = x'ff'")
        with pytest.raises(grpc.RpcError, match="is damaged"):
            CoordinatorServiceStub(channel).Get(api.GetRequest(id="damaged"))
        change("retained_ms = 1")
        wait_until(lambda: not list(client.list()))
        assert client.run(PLAN).committed
