"""One span for each stretch in which a node holds a transaction, and one for each attempt.

A transaction can wait for days and outlive any process, and a span is exported only when it ends.
So no span covers the whole: each stretch is a child of the caller's span, or of the first stretch.
"""

import re

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider

from amends._shared import telemetry as names
from amends._shared.limits import MAX_NAME_CHARS
from amends._shared.text import one_line
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core.answers import Response
from amends_coordinator.core.attempts import Attempt
from amends_coordinator.core.commands import step_key
from amends_coordinator.core.requests import set_trace
from amends_coordinator.core.words import FAILURES, PHASES, words_of
from amends_coordinator.runtime.holds import Hold

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_MAX_TRACESTATE_CHARS = 512
_KINDS = words_of(pb.StepKind)
_METHODS = {phase: f"amends.v1.ParticipantService/{name.title()}" for phase, name in PHASES.items()}


class Tracing:
    """With no provider it makes no spans, and participants get the caller's context as it is."""

    def __init__(self, provider: TracerProvider | None) -> None:
        self._tracer = provider.get_tracer(names.TRACER_NAME) if provider else None

    def begin_transaction(self, hold: Hold, traceparent: str, tracestate: str) -> None:
        if traceparent and _TRACEPARENT.fullmatch(traceparent):
            fits = len(tracestate) <= _MAX_TRACESTATE_CHARS
            set_trace(hold.tx, traceparent, tracestate if fits else "")
        if self._tracer:
            self.begin_stretch(hold)

    def begin_stretch(self, hold: Hold) -> None:
        if not self._tracer:
            return
        tx = hold.tx
        mode = "tcc" if tx.mode == pb.MODE_TCC else "saga"
        hold.span = self._tracer.start_span(
            f"{mode} {tx.name}",
            names.parent_context(tx.traceparent, tx.origin.tracestate),
            attributes={names.TRANSACTION_ID: tx.id, names.PLAN_NAME: tx.name, names.MODE: mode},
        )
        if not tx.traceparent:
            set_trace(tx, *names.trace_fields(hold.span))

    def end_stretch(self, hold: Hold) -> None:
        span, tx = hold.span, hold.tx
        # A start that met an earlier one never was a transaction, so its span is never ended.
        if span is None or not tx.version:
            return
        if hold.saved_stuck_ms:
            span.set_attribute(names.STUCK, True)
        if tx.finished_ms and not tx.saving:
            span.set_attribute(names.OUTCOME, "aborted" if tx.failure else "committed")
            if tx.failure:
                span.set_attribute(names.FAILURE_KIND, FAILURES[tx.failure.kind])
        span.end()

    def begin_attempt(self, hold: Hold, attempt: Attempt) -> Span | None:
        if not (self._tracer and hold.span):
            return None
        tx, activity = hold.tx, attempt.activity
        step, phase = activity.step, PHASES[attempt.phase]
        return self._tracer.start_span(
            names.command_span_name(phase, step.participant, step.action),
            trace.set_span_in_context(hold.span),
            SpanKind.CLIENT,
            {
                names.TRANSACTION_ID: tx.id,
                names.PARTICIPANT: step.participant,
                names.ACTION: step.action,
                names.STEP: step.name,
                names.STEP_KIND: _KINDS[step.kind],
                names.PHASE: phase,
                names.KEY: step_key(tx.uid, step.index),
                names.ATTEMPT: activity.failures + activity.waits + 1,
                names.RPC_SYSTEM: "grpc",
                names.RPC_METHOD: _METHODS[attempt.phase],
            },
        )


def end_attempt(span: Span, response: Response) -> None:
    """Codes only. A reason or a message may quote a payload."""
    outcome = response.WhichOneof("outcome") or "error"
    span.set_attribute(names.OUTCOME, outcome)
    if outcome == "refused":
        span.set_attribute(names.REFUSAL_CODE, _code(getattr(response, outcome).code))
    elif outcome in ("error", "conflict"):
        span.set_attribute(names.ERROR_TYPE, _code(response.error.code) or outcome)
        span.set_status(StatusCode.ERROR)
    span.end()


def _code(code: str) -> str:
    return one_line(code, MAX_NAME_CHARS)
