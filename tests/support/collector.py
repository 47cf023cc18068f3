import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.proto.trace.v1 import trace_pb2

from tests.support.waiting import wait_until


@dataclass(frozen=True)
class Span:
    """Ids are in hex, and a root's `parent_id` is empty. `raw` is the OTLP message."""

    name: str
    service: str
    trace_id: str
    span_id: str
    parent_id: str
    attributes: dict
    is_error: bool
    raw: trace_pb2.Span


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    """An OTLP trace receiver over gRPC, on loopback. Give `env` to the processes to trace."""

    def __init__(self):
        self._spans = []
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(2)
        self._server = grpc.server(self._threads, options=[("grpc.so_reuseport", 0)])
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._server)
        self.endpoint = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.endpoint,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
        self._threads.shutdown()

    def spans(self, trace_id=None):
        """All that have arrived, or those of one trace."""
        with self._lock:
            return [span for span in self._spans if trace_id in (None, span.trace_id)]

    def wait_for_trace(self, trace_id, is_complete):
        """The spans of a trace, once `is_complete(spans)` holds."""

        def complete_trace():
            spans = self.spans(trace_id)
            return spans if is_complete(spans) else None

        try:
            return wait_until(complete_trace, f"trace {trace_id}")
        except AssertionError as error:
            error.add_note(f"Arrived: {[(s.service, s.name) for s in self.spans(trace_id)]}")
            raise

    def Export(self, request, context):
        spans = [
            _span(raw, _attributes(resource.resource).get("service.name", ""))
            for resource in request.resource_spans
            for scope in resource.scope_spans
            for raw in scope.spans
        ]
        with self._lock:
            self._spans += spans
        return trace_service_pb2.ExportTraceServiceResponse()


def _span(raw, service):
    return Span(
        name=raw.name,
        service=service,
        trace_id=raw.trace_id.hex(),
        span_id=raw.span_id.hex(),
        parent_id=raw.parent_span_id.hex(),
        attributes=_attributes(raw),
        is_error=raw.status.code == trace_pb2.Status.STATUS_CODE_ERROR,
        raw=raw,
    )


def _attributes(message):
    return {pair.key: _value(pair.value) for pair in message.attributes}


def _value(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(item) for item in value.array_value.values]
    return getattr(value, kind) if kind else None
