"""Span names, attribute names and the trace context that messages carry."""

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

TRACER_NAME = "amends"

TRANSACTION_ID = "amends.transaction.id"
PLAN_NAME = "amends.plan.name"
MODE = "amends.mode"
PARTICIPANT = "amends.participant"
ACTION = "amends.action"
STEP = "amends.step"
STEP_KIND = "amends.step.kind"
PHASE = "amends.phase"
KEY = "amends.key"
ATTEMPT = "amends.attempt"
# On a transaction: committed or aborted. On a command: the name of the reply's `outcome` field.
OUTCOME = "amends.outcome"
REFUSAL_CODE = "amends.refusal.code"
FAILURE_KIND = "amends.failure.kind"
REPLAYED = "amends.replayed"
STUCK = "amends.stuck"

RPC_SYSTEM = "rpc.system.name"
RPC_METHOD = "rpc.method"
ERROR_TYPE = "error.type"

_W3C = TraceContextTextMapPropagator()


def command_span_name(phase: str, participant: str, action: str) -> str:
    """Such as "compensate payments.charge"."""
    return f"{phase} {participant}.{action}"


def parent_context(traceparent: str, tracestate: str = "") -> Context:
    """The context that a message names. It never falls back on the ambient one, which in a
    batch belongs to another transaction."""
    if not traceparent:
        return Context()
    headers = {"traceparent": traceparent}
    if tracestate:
        headers["tracestate"] = tracestate
    return _W3C.extract(headers, Context())


def trace_fields(span: trace.Span | None = None) -> tuple[str, str]:
    """The traceparent and tracestate of a span, by default the current one; or empty strings."""
    context = (span or trace.get_current_span()).get_span_context()
    if not context.is_valid:
        return "", ""
    traceparent = f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"
    return traceparent, context.trace_state.to_header()
