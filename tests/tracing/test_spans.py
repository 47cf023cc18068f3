"""The spans that a caller, a coordinator and a participant export, as three processes."""

import asyncio
import os
import socket
import subprocess
import sys
import uuid
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from amends import AsyncClient, Client, Retry, Saga
from amends_demo.runner.processes import reserved_port
from tests.patterns.services import PATIENCE, wait_for_step
from tests.support.collector import Collector
from tests.support.coordinator import Coordinator
from tests.support.waiting import is_listening, wait_until

SECRET = "card-4242424242424242"
ID = "amends.transaction.id"
OUTCOME = "amends.outcome"
QUICKLY = Retry(initial_backoff=timedelta(milliseconds=10))
TWICE = Retry(max_attempts=2, initial_backoff=timedelta(milliseconds=10))


@contextmanager
def work_service(folder, env):
    port = reserved_port()
    command = [sys.executable, "-m", "tests.tracing.service", str(port), f"sqlite:///{folder}/w.db"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=os.environ | env) as process:
        try:
            wait_until(lambda: is_listening(port) or process.poll() is not None, "the service")
            yield {"work": f"127.0.0.1:{port}"}
        finally:
            process.kill()


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def participants(tmp_path_factory, collector):
    with work_service(tmp_path_factory.mktemp("work"), collector.env) as addresses:
        yield addresses


@pytest.fixture(scope="module")
def coordinator(tmp_path_factory, participants, collector):
    folder = tmp_path_factory.mktemp("coordinator")
    with Coordinator(folder, participants=participants, env=collector.env) as coordinator:
        yield coordinator


@pytest.fixture
def client(coordinator):
    with Client(coordinator.address) as client:
        yield client


@pytest.fixture(scope="module")
def tracer(collector):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(collector.endpoint)))
    yield provider.get_tracer("caller")
    provider.shutdown()


def plan_of(*actions, **options):
    plan = Saga("story")
    for index, action in enumerate(actions):
        plan.step(f"work.{action}", SECRET, name=f"step-{index}", **options)
    return plan


def start(client, tracer, plan):
    with tracer.start_as_current_span("checkout"):
        return client.start(plan)


def named(spans, name, service=None):
    found = [s for s in spans if s.name == name and service in (None, s.service)]
    return sorted(found, key=lambda span: span.raw.start_time_unix_nano)


def attempts(spans, name):
    """The coordinator's side of each command."""
    return [span for span in named(spans, name) if span.service != "work"]


def orphans(spans):
    ids = {span.span_id for span in spans}
    return [span for span in spans if span.parent_id and span.parent_id not in ids]


def has_ended(spans):
    return any(OUTCOME in span.attributes for span in named(spans, "saga story"))


def whole_trace(collector, transaction, served):
    """Its spans, once it has ended, `served` commands are in, and every parent has arrived."""

    def is_whole(spans):
        commands = [span for span in spans if span.service == "work" and span.name != "own call"]
        sent = [s for s in spans if s.service != "work" and " work." in s.name]
        return has_ended(spans) and min(len(commands), len(sent)) >= served and not orphans(spans)

    return collector.wait_for_trace(transaction.trace_id, is_whole)


def lineage(span, spans):
    by_id = {each.span_id: each for each in spans}
    names = [span.name]
    while span := by_id.get(span.parent_id):
        names.insert(0, span.name)
    return names


def test_one_trace_runs_from_the_caller_to_the_handlers_own_calls(client, tracer, collector):
    started = start(client, tracer, plan_of("echo", "refuse"))
    spans = whole_trace(collector, started, served=4)

    assert [lineage(span, spans) for span in named(spans, "own call")] == [
        ["checkout", "saga story", f"{phase} work.echo", f"{phase} work.echo", "own call"]
        for phase in ("execute", "compensate")
    ]
    (saga,) = named(spans, "saga story")
    searchable = {ID: started.id, "amends.plan.name": "story", OUTCOME: "aborted"}
    assert saga.attributes.items() >= searchable.items()
    for refusal in named(spans, "execute work.refuse"):
        assert refusal.attributes[OUTCOME] == "refused"
        assert refusal.attributes["amends.refusal.code"] == "declined"
    assert [span.name for span in spans if span.is_error] == []


def test_a_caller_with_no_trace_gets_a_new_one(client, collector):
    spans = whole_trace(collector, client.start(plan_of("echo")), served=1)
    assert [span.name for span in spans if not span.parent_id] == ["saga story"]


def test_batching_puts_no_span_under_another_transactions_parent(coordinator, tracer, collector):
    async def run_one(client, number):
        with tracer.start_as_current_span("checkout", attributes={"for": f"batched-{number}"}):
            plan = plan_of("echo", "refuse" if number % 2 else "echo")
            return await client.run(plan, id=f"batched-{number}", timeout=PATIENCE)

    async def run_all():
        async with AsyncClient(coordinator.address) as client:
            return await asyncio.gather(*(run_one(client, number) for number in range(40)))

    for result in asyncio.run(run_all()):
        spans = whole_trace(collector, result, served=2 if result.committed else 4)
        assert {span.attributes.get(ID) or span.attributes["for"] for span in spans} == {result.id}
        assert len(named(spans, "own call")) == 2
    wait_until(lambda: named(collector.spans(), "batch"), "a sign that commands were batched")


def test_each_retry_is_a_span_of_its_own(client, tracer, collector):
    started = start(client, tracer, plan_of("fail_twice", retry=QUICKLY))
    spans = whole_trace(collector, started, served=3)

    sent = attempts(spans, "execute work.fail_twice")
    assert [(span.attributes["amends.attempt"], span.is_error) for span in sent] == [
        (1, True),
        (2, True),
        (3, False),
    ]
    served = named(spans, "execute work.fail_twice", "work")
    assert [span.parent_id for span in served] == [span.span_id for span in sent]
    assert served[0].attributes["error.type"] == "ValueError"


def test_a_long_wait_is_visible_while_it_lasts_and_stays_in_one_trace(client, tracer, collector):
    started = start(client, tracer, plan_of("echo", "wait", "echo"))
    waiting = collector.wait_for_trace(
        started.trace_id, lambda spans: named(spans, "saga story") and not orphans(spans)
    )
    assert not has_ended(waiting)

    client.wake(started.id)
    spans = whole_trace(collector, started, served=4)
    assert len(named(spans, "saga story")) == 2
    outcomes = [span.attributes[OUTCOME] for span in attempts(spans, "execute work.wait")]
    assert outcomes == ["pending", "done"]


def test_a_stuck_transaction_is_marked_while_it_is_stuck(client, tracer, collector):
    started = start(client, tracer, Saga("story").retriable("work.fail", SECRET, retry=TWICE))
    spans = collector.wait_for_trace(
        started.trace_id, lambda spans: any(span.attributes.get("amends.stuck") for span in spans)
    )
    assert client.get(started.id).stuck
    assert {s.attributes[ID] for s in spans if s.attributes.get("amends.stuck")} == {started.id}


def test_the_callers_sampling_decision_is_followed(client, tracer, collector):
    never = TracerProvider(sampler=ALWAYS_OFF, shutdown_on_exit=False).get_tracer("caller")
    with never.start_as_current_span("checkout") as span:
        unsampled = client.run(plan_of("echo", "refuse"), timeout=PATIENCE)
    # Each process exports in order, so a later trace shows that the earlier one had its turn.
    whole_trace(collector, start(client, tracer, plan_of("echo")), served=1)

    assert collector.spans(trace.format_trace_id(span.get_span_context().trace_id)) == []
    assert [s for s in collector.spans() if unsampled.id in s.attributes.values()] == []


def test_no_span_holds_a_payload_an_output_or_progress(client, tracer, collector):
    plan = plan_of("echo", "fail_twice", "wait", retry=QUICKLY)
    started = start(client, tracer, plan.step("work.count", SECRET, retry=TWICE))
    wait_for_step(client, started.id, "step-2")
    client.wake(started.id)
    spans = whole_trace(collector, started, served=11)

    assert {"execute work.fail_twice", "execute work.count"} == {
        s.name for s in spans if s.is_error
    }
    assert [span.name for span in spans if b"4242424242" in span.raw.SerializeToString()] == []


def start_busy(client, tracer, id):
    """A transaction that a node is holding: its second step keeps failing, and is soon retried."""
    often = Retry(
        max_attempts=100_000,
        initial_backoff=timedelta(milliseconds=20),
        max_backoff=timedelta(milliseconds=20),
    )
    plan = plan_of("echo").step("work.count", "not a number", retry=often)
    with tracer.start_as_current_span("checkout"):
        started = client.start(plan, id=id)
    wait_until(lambda: client.get(id).last_error, "the first failure")
    return started


def abort_and_read(client, collector, started):
    assert client.abort(started.id, wait=PATIENCE).finished

    def has_the_undo(spans):
        return has_ended(spans) and len(named(spans, "compensate work.echo")) == 2

    return collector.wait_for_trace(started.trace_id, has_the_undo)


def assert_goes_on_under_the_caller(spans):
    (undo,) = named(spans, "compensate work.echo", "work")
    assert lineage(undo, spans) == ["checkout", "saga story", *["compensate work.echo"] * 2]


def test_a_graceful_stop_leaves_no_span_without_its_parent(coordinator, client, tracer, collector):
    started = start_busy(client, tracer, uuid.uuid4().hex)
    coordinator.stop()
    coordinator.start()
    spans = abort_and_read(client, collector, started)

    assert len(named(spans, "saga story")) >= 2
    collector.wait_for_trace(started.trace_id, lambda spans: not orphans(spans))


def test_the_trace_goes_on_after_a_crash(coordinator, client, tracer, collector):
    started = start_busy(client, tracer, uuid.uuid4().hex)
    coordinator.kill()
    coordinator.start()
    assert_goes_on_under_the_caller(abort_and_read(client, collector, started))


@pytest.mark.postgres
def test_the_trace_goes_on_after_a_takeover(
    tmp_path_factory, postgres, participants, tracer, collector
):
    database = postgres.create_database()

    def node(name):
        env = {**collector.env, "OTEL_SERVICE_NAME": name}
        folder = tmp_path_factory.mktemp(name)
        return Coordinator(folder, participants=participants, database=database, env=env)

    with node("first") as first, node("second") as second:
        with Client(first.address) as client:
            started = start_busy(client, tracer, "taken-over")
        with Client(second.address) as client:
            assert_goes_on_under_the_caller(abort_and_read(client, collector, started))
        spans = collector.wait_for_trace(
            started.trace_id,
            lambda spans: named(spans, "saga story", "first") and not orphans(spans),
        )
    assert [s.service for s in named(spans, "saga story") if OUTCOME in s.attributes] == ["second"]


def test_a_collector_that_never_answers_holds_nothing_up(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            # Whatever waited for an export, or for room in the queue, would outlast the test.
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
            "OTEL_BSP_SCHEDULE_DELAY": "1",
            "OTEL_BSP_MAX_QUEUE_SIZE": "4",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2",
        }
        with (
            work_service(tmp_path, env) as participants,
            Coordinator(tmp_path, participants=participants, env=env) as coordinator,
            Client(coordinator.address) as client,
        ):
            results = [client.run(plan_of("echo", "echo"), timeout=PATIENCE) for _ in range(20)]
            assert all(result.committed and result.trace_id for result in results)
            silent.settimeout(60)
            silent.accept()[0].close()

            assert coordinator.stop() == 0
