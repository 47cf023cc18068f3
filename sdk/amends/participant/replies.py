"""The response messages for verdicts and for stored records. Pure."""

from typing import Any

from amends.participant.guard import Verdict
from amends.participant.record import Phase, Record
from amends.v1 import participant_pb2 as pb

Request = pb.ExecuteRequest | pb.ConfirmRequest | pb.CompensateRequest
Response = pb.ExecuteResponse | pb.ConfirmResponse | pb.CompensateResponse

_RESPONSE: dict[Phase, Any] = {
    Phase.EXECUTE: pb.ExecuteResponse,
    Phase.CONFIRM: pb.ConfirmResponse,
    Phase.COMPENSATE: pb.CompensateResponse,
}


def respond(phase: Phase, **outcome: object) -> Response:
    response: Response = _RESPONSE[phase](**outcome)
    return response


def reply(verdict: Verdict, phase: Phase, record: Record | None) -> Response:
    """The answer that the record gives. Where a handler would have to run, "retry later"."""
    answer = (record.answer if record else None) or b""
    match verdict:
        case Verdict.DONE:
            return pb.ExecuteResponse(done=pb.Done.FromString(answer))
        case Verdict.REFUSED:
            return pb.ExecuteResponse(refused=pb.Refused.FromString(answer))
        case Verdict.CANCELLED:
            reason = "The step was compensated before this command arrived."
            return pb.ExecuteResponse(refused=pb.Refused(code="compensated", reason=reason))
        case Verdict.CONFIRMED:
            return pb.ConfirmResponse(confirmed=pb.Confirmed())
        case Verdict.UNDONE:
            return pb.CompensateResponse(undone=pb.Undone())
        case Verdict.BURY | Verdict.NOTHING_TO_UNDO:
            return pb.CompensateResponse(nothing_to_undo=pb.NothingToUndo())
        case Verdict.TOO_LATE:
            return pb.CompensateResponse(too_late=pb.Done.FromString(answer))
        case Verdict.CONFLICT:
            reason = f"Cannot {phase} this step: {_describe(record)}."
            return respond(phase, conflict=pb.Conflict(reason=reason))
        case Verdict.RETRY_LATER | Verdict.RUN:
            reason = f"Cannot {phase} this step yet: {_describe(record)}."
            return respond(phase, retry_later=pb.RetryLater(reason=reason))


def _describe(record: Record | None) -> str:
    return f"its record says '{record.state}'" if record else "it has no record"
