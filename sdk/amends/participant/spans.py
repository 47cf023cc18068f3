"""One span for each command, under the parent that the command names."""

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider

from amends._shared import telemetry
from amends._shared.limits import MAX_ID_CHARS, MAX_KEY_CHARS, MAX_NAME_CHARS
from amends._shared.text import one_line
from amends.participant.job import Job
from amends.participant.record import Phase
from amends.participant.replies import Response
from amends.v1.participant_pb2 import ExecuteResponse
from amends.v1.transaction_pb2 import Mode, StepKind

_METHODS = {phase: f"amends.v1.ParticipantService/{phase.title()}" for phase in Phase}
_MODES = {number: name.removeprefix("MODE_").lower() for name, number in Mode.items()}
_KINDS = {number: name.removeprefix("STEP_KIND_").lower() for name, number in StepKind.items()}


class Spans:
    def __init__(self, participant: str, provider: TracerProvider | None) -> None:
        self._participant = participant
        self._provider = provider
        self._tracer = trace.get_tracer(telemetry.TRACER_NAME, tracer_provider=provider)

    def is_on(self) -> bool:
        """Asked once a batch, since the application may install its provider at any time."""
        provider = self._provider or trace.get_tracer_provider()
        return not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)

    def start(self, job: Job) -> Span:
        command = job.command
        action = one_line(command.action, MAX_NAME_CHARS)
        parent = telemetry.parent_context(command.traceparent, command.tracestate)
        span = self._tracer.start_span(
            telemetry.command_span_name(job.phase, self._participant, action),
            parent,
            SpanKind.SERVER,
        )
        if span is trace.INVALID_SPAN:
            # With no provider, older releases of the API drop the parent. Pass it on all the same.
            return trace.get_current_span(parent)
        if span.is_recording():
            span.set_attributes(
                {
                    telemetry.RPC_SYSTEM: "grpc",
                    telemetry.RPC_METHOD: _METHODS[job.phase],
                    telemetry.TRANSACTION_ID: one_line(command.transaction_id, MAX_ID_CHARS),
                    telemetry.PARTICIPANT: self._participant,
                    telemetry.ACTION: action,
                    telemetry.STEP: one_line(command.step, MAX_NAME_CHARS),
                    telemetry.STEP_KIND: _KINDS.get(command.kind, ""),
                    telemetry.MODE: _MODES.get(command.mode, ""),
                    telemetry.PHASE: job.phase.value,
                    telemetry.KEY: one_line(command.key, MAX_KEY_CHARS),
                }
            )
        return span


def end_span(span: Span, job: Job, response: Response) -> None:
    if span.is_recording():
        outcome = response.WhichOneof("outcome") or ""
        span.set_attributes({telemetry.OUTCOME: outcome, telemetry.REPLAYED: job.replayed})
        if isinstance(response, ExecuteResponse) and outcome == "refused":
            span.set_attribute(telemetry.REFUSAL_CODE, response.refused.code)
        elif outcome in ("error", "conflict"):
            # The code only: a message may quote a handler's own words.
            span.set_attribute(telemetry.ERROR_TYPE, response.error.code or outcome)
            span.set_status(StatusCode.ERROR)
    span.end()
