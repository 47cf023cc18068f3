"""OpenTelemetry's exporter over gRPC, with a short cut for Amends' own spans.

Encoding a span costs more than making it. Ours differ in little but their ids and times, so the
library encodes one of each sort, and that serves as the pattern for the rest.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import ReadableSpan

from amends._shared import telemetry

_OWN_ATTRIBUTES = (telemetry.TRANSACTION_ID, telemetry.KEY)
_OWN_FIELDS = (
    "trace_id",
    "span_id",
    "parent_span_id",
    "start_time_unix_nano",
    "end_time_unix_nano",
)
_OUR_ATTRIBUTES = {value for name, value in vars(telemetry).items() if name.isupper()}
_MAX_PATTERNS = 4096


class PatternExporter(OTLPSpanExporter):
    """For the spans of one provider."""

    def __init__(self) -> None:
        super().__init__()
        self._patterns: dict[Hashable, bytes] = {}

    # This hook is not public. With a release that drops it, only the short cut is lost.
    def _translate_data(self, data: Sequence[ReadableSpan]) -> ExportTraceServiceRequest:
        request, others, add = ExportTraceServiceRequest(), [], None
        for span in data:
            if (attributes := _plain_attributes(span)) is None:
                others.append(span)
            elif add is None:
                request = super()._translate_data([span])
                add = request.resource_spans[0].scope_spans[0].spans.add
            else:
                self._encode(span, attributes, add())
        request.MergeFrom(super()._translate_data(others))
        return request

    def _encode(self, span: Any, attributes: dict[str, Any], into: Any) -> None:
        context, parent, status = span.context, span.parent, span.status
        own = [(name, attributes.pop(name)) for name in _OWN_ATTRIBUTES if name in attributes]
        sort = (
            span.name,
            span.kind.value,
            status.status_code.value,
            status.description,
            parent and parent.is_remote,
            context.trace_flags,
            context.trace_state.to_header(),
            *attributes.items(),
        )
        into.MergeFromString(self._patterns.get(sort) or self._add_pattern(sort, span))
        into.trace_id, into.span_id = context.trace_id.to_bytes(16), context.span_id.to_bytes(8)
        if parent:
            into.parent_span_id = parent.span_id.to_bytes(8)
        into.start_time_unix_nano, into.end_time_unix_nano = span.start_time, span.end_time
        for name, value in own:
            into.attributes.add(key=name).value.string_value = str(value)

    def _add_pattern(self, sort: Hashable, span: ReadableSpan) -> bytes:
        message: Any = super()._translate_data([span]).resource_spans[0].scope_spans[0].spans[0]
        for name in _OWN_FIELDS:
            message.ClearField(name)
        for attribute in [each for each in message.attributes if each.key in _OWN_ATTRIBUTES]:
            message.attributes.remove(attribute)
        if len(self._patterns) >= _MAX_PATTERNS:
            self._patterns.clear()
        return self._patterns.setdefault(sort, message.SerializeToString())


def _plain_attributes(span: Any) -> dict[str, Any] | None:
    """None unless the span is ours, and no handler or limit has changed it."""
    if span.instrumentation_scope.name != telemetry.TRACER_NAME or span.events or span.links:
        return None
    if span.dropped_attributes or span.dropped_events or span.dropped_links:
        return None
    attributes: dict[str, Any] = span.attributes.copy()
    return attributes if attributes.keys() <= _OUR_ATTRIBUTES else None
