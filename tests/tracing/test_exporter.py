"""The short cut for our own spans gives what OpenTelemetry's encoder gives."""

import random

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import Link, SpanKind, StatusCode, set_span_in_context

from amends._shared import span_exporter, telemetry
from tests.support.collector import Collector

CHANGES = [
    lambda span: span.set_attribute(telemetry.OUTCOME, "refused"),
    lambda span: span.set_attribute(telemetry.ATTEMPT, 2),
    lambda span: span.set_attribute(telemetry.REPLAYED, True),
    lambda span: span.set_attribute(telemetry.KEY, "ключ.1"),
    lambda span: span.set_attribute("order.lines", [1, 2]),
    lambda span: span.set_status(StatusCode.ERROR),
    lambda span: span.set_status(StatusCode.ERROR, "why"),
    lambda span: span.add_event("noted"),
    lambda span: span.update_name("renamed"),
]


def random_spans(count, limits=None):
    chance, memory = random.Random(0), InMemorySpanExporter()
    provider = TracerProvider(span_limits=limits, shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(memory))
    local = provider.get_tracer("other").start_span("parent")
    remote = f"00-{'a' * 32}-{'b' * 16}-01"
    parents = [
        None,
        set_span_in_context(local),
        telemetry.parent_context(remote),
        telemetry.parent_context(remote, "vendor=1,other=2"),
    ]
    for number in range(count):
        span = provider.get_tracer(chance.choice(["other", *["amends"] * 9])).start_span(
            "execute bank.pay",
            chance.choice(parents),
            chance.choice([SpanKind.CLIENT, SpanKind.SERVER]),
            {telemetry.TRANSACTION_ID: f"t-{number}", telemetry.STEP: "pay"},
            links=[Link(local.get_span_context())] if chance.random() < 0.05 else [],
        )
        for change in chance.sample(CHANGES, chance.randrange(3)):
            change(span)
        span.end()
    return memory.get_finished_spans()


def by_id(request):
    found = {}
    for resource in request.resource_spans:
        for scope in resource.scope_spans:
            for span in scope.spans:
                span.attributes.sort(key=lambda attribute: attribute.key)
                assert span.span_id not in found
                found[span.span_id] = (resource.resource, scope.scope, span)
    return found


@pytest.mark.parametrize("limits", [None, SpanLimits(max_span_attributes=2, max_events=0)])
def test_every_span_is_encoded_as_the_library_would(limits, monkeypatch):
    monkeypatch.setattr(span_exporter, "_MAX_PATTERNS", 100)
    spans, exporter = random_spans(1000, limits), span_exporter.PatternExporter()
    assert by_id(exporter._translate_data(spans)) == by_id(encode_spans(spans))
    assert 0 < len(exporter._patterns) <= 100
    exporter.shutdown()


def test_the_library_takes_the_short_cut(monkeypatch):
    with Collector() as collector:
        for name, value in collector.env.items():
            monkeypatch.setenv(name, value)
        exporter = span_exporter.PatternExporter()
        assert exporter.export(random_spans(20)).name == "SUCCESS"
        exporter.shutdown()
    assert exporter._patterns
