import asyncio
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sqlalchemy import text

from amends import AsyncClient, Participant, Saga, State, Tcc
from amends_coordinator.testing import EmbeddedCoordinator
from tests.kit.bank import OPENING, Debit, purchase


@pytest.fixture
def coordinator(bank, embedded_coordinator):
    return embedded_coordinator([bank.participant])


def awaiting_approval():
    plan = Saga("approval", deadline=timedelta(days=3))
    return plan.step("bank.debit", Debit(10)).step("bank.approval")


def test_the_ordinary_clients_work(bank, coordinator):
    async def run():
        async with AsyncClient(coordinator.address) as client:
            return await client.run(purchase())

    assert coordinator.client.run(purchase()).committed
    assert asyncio.run(run()).committed
    with coordinator.client.open(Tcc("open")) as tx:
        tx.step("bank.hold", 8)
        tx.commit()
    coordinator.settle()
    assert (bank.account, bank.cards.taken) == ((70, 0), 10)


def test_a_deadline_of_three_days_passes_when_time_is_skipped(bank, coordinator):
    coordinator.client.start(awaiting_approval(), id="a")
    coordinator.skip(timedelta(days=2, hours=23))
    assert coordinator.client.get("a").progress("bank.approval") == "waiting"
    assert bank.account == (89, 0)
    coordinator.skip(timedelta(hours=1))
    result = coordinator.client.get("a")
    assert (result.state, result.failure.kind) == (State.ABORTED, "deadline")
    assert bank.account == (OPENING, 0)


def test_a_parked_step_is_asked_again_only_when_its_time_has_come(bank, coordinator):
    coordinator.client.start(awaiting_approval(), id="a")
    coordinator.settle()
    bank.is_approved = True
    coordinator.skip(timedelta(minutes=5))
    assert coordinator.client.get("a").state is State.RUNNING
    coordinator.skip(timedelta(minutes=5))
    assert coordinator.client.get("a").state is State.COMMITTED
    coordinator.skip(timedelta(days=400))
    assert coordinator.client.run(purchase()).committed


def test_a_failing_undo_becomes_stuck_and_its_exception_is_kept(bank, embedded_coordinator):
    coordinator = embedded_coordinator(bank.participant, stuck_after="1h")
    bank.mistake = "needs effect"
    plan = Saga("s", deadline=timedelta(hours=1)).step("bank.card", 5).step("bank.approval")
    coordinator.client.start(plan, id="s")
    coordinator.settle()
    bank.cards.charges.clear()
    coordinator.skip(timedelta(hours=1))
    assert not coordinator.client.get("s").stuck
    coordinator.skip(timedelta(hours=1))
    assert coordinator.client.get("s").stuck
    assert isinstance(coordinator.errors[0], KeyError)
    bank.mistake = None
    coordinator.client.retry("s")
    assert coordinator.client.wait("s").aborted


def test_a_step_refuses_only_inside_the_block(bank, coordinator):
    with coordinator.refusing("bank.look", code="closed"):
        failure = coordinator.client.run(purchase()).failure
    assert (failure.step, failure.code) == ("bank.look", "closed")
    assert (bank.account, bank.cards.taken) == ((OPENING, 0), 0)
    assert coordinator.client.run(purchase()).committed


def test_a_waiting_transaction_survives_a_crash(bank, embedded_coordinator, new_database):
    coordinator = embedded_coordinator([bank.participant], database=new_database())
    coordinator.crash_after("bank.debit")
    coordinator.client.start(awaiting_approval(), id="a")
    coordinator.settle()
    assert coordinator.client.get("a").progress("bank.approval") == "waiting"
    coordinator.crash()
    bank.is_approved = True
    coordinator.client.wake("a")
    assert coordinator.client.wait("a").committed
    assert (coordinator.crashes, bank.account) == (2, (89, 0))


def test_async_handlers_run(tmp_path, embedded_coordinator):
    sums = Participant("sums", f"sqlite+aiosqlite:///{tmp_path}/sums.db")

    @sums.transactional("add")
    async def add(ctx):
        return await ctx.session.scalar(text("SELECT 1 + 2"))

    coordinator = embedded_coordinator([sums])
    coordinator.crash_after("sums.add")
    assert coordinator.client.run(Saga("s").pivot("sums.add")).output("sums.add") == 3


def test_it_traces_into_the_given_provider(bank, embedded_coordinator):
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    coordinator = embedded_coordinator([bank.participant], tracer_provider=provider)
    coordinator.client.run(purchase())
    assert "saga purchase" in [span.name for span in spans.get_finished_spans()]


def test_settling_gives_up_on_a_blocked_handler(sqlite, embedded_coordinator):
    slow, release = Participant("slow", sqlite("slow")), threading.Event()
    slow.external("wait")(lambda ctx: release.wait(60))
    coordinator = embedded_coordinator([slow])
    coordinator.client.start(Saga("s").pivot("slow.wait"))
    with pytest.raises(TimeoutError, match="handler may be blocked"):
        coordinator.settle(timedelta(milliseconds=50))
    release.set()


def test_the_environment_does_not_reach_it(bank, embedded_coordinator, monkeypatch, tmp_path):
    monkeypatch.setenv("AMENDS_DATABASE", f"sqlite:///{tmp_path}/real.db")
    monkeypatch.setenv("AMENDS_CALLER_TOKEN", "secret")
    assert embedded_coordinator([bank.participant]).client.run(purchase()).committed
    assert not (tmp_path / "real.db").exists()


def test_mistakes_in_the_test_are_named(bank, coordinator):
    with pytest.raises(TypeError, match=r"no setting 'stuck_afer'.*stuck_after"):
        EmbeddedCoordinator([bank.participant], stuck_afer="1s")
    with pytest.raises(ValueError, match="step_timeout"):
        EmbeddedCoordinator([bank.participant], step_timeout="soon")
    with pytest.raises(Exception, match="port is in use"):
        EmbeddedCoordinator([bank.participant], listen=coordinator.address)
    with pytest.raises(ValueError, match="no participant 'debit'"):
        coordinator.crash_after("debit")
    with pytest.raises(ValueError, match="no confirm handler"):
        coordinator.crash_after("bank.debit", "confirm")
    with pytest.raises(ValueError, match="takes a timedelta"):
        coordinator.skip(3)
    coordinator.close()
    with pytest.raises(RuntimeError, match="is closed"):
        coordinator.settle()


def test_the_plugin_loads_no_library():
    code = "import sys, amends_coordinator.testing.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pytest" in loaded
    assert not {"grpc", "sqlalchemy", "pydantic", "google.protobuf", "amends"} & set(loaded)
