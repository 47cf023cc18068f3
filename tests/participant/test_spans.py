import json
import os
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from amends import Refuse
from tests.participant.rig import Rig, batch, compensate, execute, in_order, only
from tests.support.collector import Collector


def parent(number, flags="01"):
    return f"00-{number:032x}-{number:016x}-{flags}"


@pytest.fixture(params=["url", "async_url"])
def traced(storage, request):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with Rig(storage, getattr(storage, request.param), tracer_provider=provider) as rig:
        rig.spans, rig.tracer = exporter.get_finished_spans, provider.get_tracer("service")
        yield rig


@only("sqlite", "postgres")
def test_each_command_of_a_batch_and_its_handler_s_spans_are_under_its_own_parent(traced):
    def work(ctx):
        traced.tracer.start_span("work").end()

    async def work_async(ctx):
        work(ctx)

    traced.bank.transactional("a0", read_only=True)(work)
    traced.bank.external("a1", read_only=True)(work)
    traced.bank.external("a2", read_only=True)(work_async)
    numbers = range(1, 19)
    requests = [execute(f"t{n}.0", f"a{n % 3}", traceparent=parent(n)) for n in numbers]
    in_order(traced.serve().Batch(batch(*requests)))
    for n in numbers:
        inner, outer = (span for span in traced.spans() if span.context.trace_id == n)
        assert (outer.name, outer.parent.span_id) == (f"execute bank.a{n % 3}", n)
        assert outer.attributes["amends.key"] == f"t{n}.0"
        assert (inner.name, inner.parent.span_id) == ("work", outer.context.span_id)


@only("sqlite")
def test_spans_tell_the_outcome_and_hold_no_payload(traced):
    @traced.bank.transactional("pay", read_only=True)
    def pay(ctx, payload):
        raise Refuse(payload, code="declined") if ctx.key == "a.0" else ValueError(payload)

    for request in [execute("a.0", payload="4111")] * 2 + [execute("b.0", payload="4111")]:
        traced.send(request)
    traced.send(compensate("c.0"))
    refused, replayed, failed, buried = traced.spans()
    assert dict(refused.attributes) == {
        "rpc.system.name": "grpc",
        "rpc.method": "amends.v1.ParticipantService/Execute",
        "amends.transaction.id": "order-a",
        "amends.participant": "bank",
        "amends.action": "pay",
        "amends.step": "bank.pay",
        "amends.step.kind": "compensable",
        "amends.mode": "saga",
        "amends.phase": "execute",
        "amends.key": "a.0",
        "amends.outcome": "refused",
        "amends.refusal.code": "declined",
        "amends.replayed": False,
    }
    assert (refused.status.is_ok, replayed.attributes["amends.replayed"]) == (True, True)
    assert (failed.status.is_ok, failed.attributes["error.type"]) == (False, "ValueError")
    assert buried.name == "compensate bank.pay"
    shown = {key: json.loads(failed.to_json())[key] for key in ("status", "attributes", "events")}
    assert "4111" not in str(shown)


@only("sqlite")
def test_the_caller_s_sampling_decision_is_followed(traced):
    traced.add_pay()
    traced.send(execute(traceparent=parent(1, flags="00")))
    assert traced.spans() == ()


@only("sqlite")
def test_with_no_provider_a_handler_still_passes_the_trace_on(rig):
    rig.bank.transactional("pay", read_only=True)(
        lambda ctx: trace.get_current_span().get_span_context().trace_id
    )
    assert rig.send(execute("a.0", traceparent=parent(7))).done.output.json == "7"
    assert rig.send(execute("b.0")).done.output.json == "0"


EXPORTING = """
from amends import configure_tracing
from opentelemetry import trace
print(configure_tracing("bank") is not None)
trace.get_tracer("service").start_span("work").end()
"""


def test_traces_are_exported_only_where_the_environment_asks_and_are_flushed_at_exit():
    clean = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}

    def is_configured(**env):
        command = [sys.executable, "-c", EXPORTING]
        return subprocess.check_output(command, env={**clean, **env}, text=True) == "True\n"

    with Collector() as collector:
        assert not is_configured()
        assert not is_configured(**collector.env, OTEL_TRACES_EXPORTER="none")
        assert is_configured(**{**collector.env, "OTEL_BSP_SCHEDULE_DELAY": "600000"})
        assert [(span.service, span.name) for span in collector.spans()] == [("bank", "work")]
