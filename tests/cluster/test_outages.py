"""The log's server, or a participant, is away. Here the length of the wait is the fault."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import grpc
import pytest
import sqlalchemy as sa
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from amends import Retry, Saga, Tcc
from amends_coordinator.settings import Settings
from tests.cluster.nodes import PATIENCE, Nodes, plan_of
from tests.support.freezing import frozen
from tests.support.ledger import Ledger
from tests.support.ports import held_port
from tests.support.postgres import Postgres
from tests.support.waiting import wait_until

pytestmark = pytest.mark.postgres

DATABASE_OUTAGE_SECONDS = 5
PARTICIPANT_OUTAGE_SECONDS = 60


@pytest.fixture(scope="module")
def server():
    with held_port() as port:
        server = Postgres(fsync="off")
        server.port = port
        with server:
            yield server


@pytest.fixture
def nodes(server, ledger, tmp_path):
    with Nodes(tmp_path, server.create_database(), ledger) as nodes:
        yield nodes


def test_the_log_stops_during_a_confirm(server, nodes, connect, ledger, id):
    client = connect(nodes.start(), nodes.start())
    replied = ledger.hold_reply(id, "confirm", "a")
    with ThreadPoolExecutor() as threads:
        running = threads.submit(client.run, plan_of("a", kind=Tcc), id=id, timeout=PATIENCE)
        ledger.wait_for_effect(id, "confirm a")
        server.stop()
        try:
            replied.set()
            late = threads.submit(client.run, plan_of("a"), id=f"{id}-late", timeout=PATIENCE)
            time.sleep(DATABASE_OUTAGE_SECONDS)
            # Nothing can be saved, so nothing may be told or begun (C1).
            assert not (running.done() or late.done() or ledger.received(f"{id}-late"))
        finally:
            server.start()
        assert running.result().committed
        assert late.result().committed
    assert ledger.effects(id) == ["do a", "confirm a"]
    assert ledger.effects(f"{id}-late") == ["do a"]


def test_the_log_stops_during_a_takeover(server, nodes, connect, ledger, id):
    first = nodes.start()
    replied = ledger.hold_reply(id, "execute", "a")
    connect(first).start(plan_of("a", "b"), id=id)
    ledger.wait_for_effect(id, "do a")
    first.kill()
    replied.set()
    with nodes.engine.connect() as blocker:
        # This lock catches the takeover's save in the middle.
        blocker.execute(sa.text("SELECT id FROM amends_transactions FOR UPDATE"))
        second = nodes.start()
        wait_until(lambda: nodes.query("SELECT pid FROM pg_locks WHERE NOT granted"), "the save")
        server.stop()
        blocker.invalidate()
    time.sleep(DATABASE_OUTAGE_SECONDS)
    received = ledger.received(id)
    server.start()
    assert received == ["execute a"]
    assert connect(second).wait(id, timeout=PATIENCE).committed
    assert ledger.effects(id) == ["do a", "do b"]


def test_a_node_whose_log_hangs_says_that_it_is_not_serving(server, nodes, connect):
    node = nodes.start()
    with grpc.insecure_channel(node.address) as channel:

        def is_serving():
            status = HealthStub(channel).Check(HealthCheckRequest()).status
            return status == HealthCheckResponse.SERVING

        wait_until(is_serving)
        with frozen(server.process):
            wait_until(lambda: not is_serving())
        wait_until(is_serving)
    assert connect(node).run(plan_of("a")).committed


@pytest.mark.slow
def test_work_resumes_when_a_participant_is_back_after_a_minute(server, connect, tmp_path):
    ledger = Ledger(tmp_path)
    with held_port() as port:
        ledger.address = f"127.0.0.1:{port}"
        with ledger, Nodes(tmp_path, server.create_database(), ledger) as nodes:
            here, there = connect(nodes.start()), connect(nodes.start())
            # One is confirming when the outage begins, one is in a long backoff, and one is new.
            replied = ledger.hold_reply("confirming", "confirm", "a")
            here.start(plan_of("a", kind=Tcc), id="confirming")
            ledger.wait_for_effect("confirming", "confirm a")
            mended = ledger.fail("resting", "execute", "a")
            rest = Retry(initial_backoff=timedelta(minutes=30))
            here.start(Saga("plan").step("ledger.work", name="a", retry=rest), id="resting")
            nodes.wait_until_parked("resting")
            ledger.stop()
            replied.set()
            mended.set()
            there.start(plan_of("a", "b"), id="new")
            time.sleep(PARTICIPANT_OUTAGE_SECONDS)
            waiting = here.get("new")
            ledger.start()
            back = time.time()

            assert "unreachable" in waiting.last_error
            cap = Settings.model_fields["retry_max_backoff"].default.total_seconds()
            for id in ("confirming", "new"):
                result = here.wait(id, timeout=PATIENCE)
                assert result.committed
                assert result.finish_time.timestamp() - back < cap
            assert ledger.effects("resting") == []
            there.retry("resting")
            assert here.wait("resting", timeout=PATIENCE).committed
            assert ledger.effects("confirming") == ["do a", "confirm a"]
            assert ledger.effects("new") == ["do a", "do b"]
