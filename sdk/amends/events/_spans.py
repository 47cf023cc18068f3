"""The spans of events. They go to the application's tracer provider, if it has one."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import context, trace

from amends._shared import telemetry
from amends.events._event import Event

_tracer = trace.get_tracer(telemetry.TRACER_NAME)


def _attributes(operation: str, type: str, id: str, saga: str | None) -> dict[str, str]:
    attributes = {
        "messaging.operation.type": operation,
        "messaging.destination.name": type,
        "messaging.message.id": id,
    }
    return attributes if saga is None else {**attributes, telemetry.TRANSACTION_ID: saga}


def trace_creation(type: str, id: str, saga: str | None) -> tuple[str, str]:
    """Mark the event in the current trace, and give the context for it to carry."""
    attributes = _attributes("create", type, id, saga)
    span = _tracer.start_span(f"create {type}", kind=trace.SpanKind.PRODUCER, attributes=attributes)
    span.end()
    return telemetry.trace_fields(span if _is_valid(span) else None)


@contextmanager
def processing(event: Event, service: str, attempt: int) -> Iterator[None]:
    """Continue the event's trace. A service that records no spans still hands it on."""
    parent = telemetry.parent_context(event.traceparent, event.tracestate)
    span = _tracer.start_span(
        f"process {event.type}",
        parent,
        trace.SpanKind.CONSUMER,
        {
            **_attributes("process", event.type, event.id, event.saga),
            "messaging.consumer.group.name": service,
            telemetry.ATTEMPT: attempt,
        },
    )
    token = context.attach(trace.set_span_in_context(span, parent) if _is_valid(span) else parent)
    try:
        yield
    except BaseException as error:
        # Not the exception's text, which may quote the payload.
        span.set_attribute(telemetry.ERROR_TYPE, type(error).__name__)
        span.set_status(trace.StatusCode.ERROR)
        raise
    finally:
        context.detach(token)
        span.end()


def _is_valid(span: trace.Span) -> bool:
    return span.get_span_context().is_valid
