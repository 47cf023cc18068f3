"""What a participant's answer, or the lack of one, does to a transaction."""

from typing import Any

from amends._shared.limits import MAX_NAME_CHARS, MAX_PROGRESS_BYTES
from amends._shared.payloads import payload_bytes
from amends._shared.text import one_line
from amends.v1 import participant_pb2 as wire
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core.attempts import Attempt
from amends_coordinator.core.machine import EXECUTING, Transaction
from amends_coordinator.core.policy import Retries
from amends_coordinator.core.record_pb2 import Answer, Journal
from amends_coordinator.core.sizes import TOO_LARGE, output_problem, too_large
from amends_coordinator.core.stages import Stage, Trigger
from amends_coordinator.core.steps import Activity, Step
from amends_coordinator.core.times import LONGEST_MS, NEVER, milliseconds

Response = wire.ExecuteResponse | wire.ConfirmResponse | wire.CompensateResponse

_NOTED_FAILURES = 5
_PENDING_CAP_MS = 60_000


def answer(attempt: Attempt, response: Response, now: int) -> None:
    """The response must be of the attempt's phase, or else an error."""
    if not _land(attempt, now):
        return
    tx, activity = attempt.tx, attempt.activity
    outcome = response.WhichOneof("outcome")
    body: Any = getattr(response, outcome) if outcome else None
    is_pivot = activity.step.kind == pb.STEP_KIND_PIVOT
    if outcome == "done" or (is_pivot and outcome == "too_late"):
        succeed(tx, activity.step, body, now)
        return
    activity.outage_ms = 0
    match body:
        case wire.Refused() if tx.work.state == pb.STATE_RUNNING:
            refuse(tx, activity.step, body, now)
        case wire.Undone() | wire.NothingToUndo() if is_pivot:
            refuse(tx, activity.step, wire.Refused(reason="It never happened."), now)
        case wire.Undone() | wire.NothingToUndo():
            detail = "nothing to undo" if outcome == "nothing_to_undo" else ""
            tx.settle(activity.step, pb.STEP_STATE_COMPENSATED, now, detail)
            tx.advance(activity.step, now)
        case wire.Confirmed():
            tx.settle(activity.step, pb.STEP_STATE_CONFIRMED, now)
            tx.advance(activity.step, now)
        case _ if activity.verdict:
            pass
        case wire.Pending():
            _pend(tx, activity, body, now)
        case wire.RetryLater():
            _retry_later(tx, activity, body, now)
        case _:
            fail(tx, activity, _as_error(body), now)


def defer(attempt: Attempt, reason: pb.WaitReason.ValueType, detail: str, now: int) -> None:
    """The participant is unreachable, busy or paused: wait for `unblock`, not for a timer."""
    tx, activity = attempt.tx, attempt.activity
    if not _land(attempt, now) or activity.verdict:
        return
    if reason == pb.WAIT_REASON_PAUSED and activity.reason != reason:
        tx.note(pb.EVENT_KIND_PAUSED, now, activity, detail)
    activity.reason, activity.last_error, activity.woken = reason, one_line(detail), False
    due_ms = NEVER
    if reason == pb.WAIT_REASON_UNREACHABLE:
        if not activity.outage_ms:
            activity.outage_ms = now
            _count_failure(tx, activity, now)
        # An outage spends the retries as fast as trying would, without the work of trying.
        patience_ms = _retries(tx, activity.step).patience_ms(activity.failures)
        due_ms = activity.outage_ms + min(patience_ms, LONGEST_MS)
        if due_ms <= now:
            if _give_up(tx, activity, "unreachable", now):
                return
            due_ms = NEVER
    else:
        activity.outage_ms = 0
    _wait(tx, activity, due_ms, now)


def withdraw(attempt: Attempt, now: int) -> None:
    """The command never left, so it is ready again and nothing is spent."""
    if _land(attempt, now):
        attempt.tx.ready.append(attempt.activity)


def unblock(tx: Transaction, participant: str) -> None:
    for activity in tx.active.values():
        if activity.is_blocked and activity.step.participant == participant:
            tx.hasten(activity)


def check_deadline(tx: Transaction, now: int) -> None:
    if now >= tx.deadline_ms and tx.can_abort:
        tx.note(pb.EVENT_KIND_DEADLINE_PASSED, now)
        failure = pb.Failure(kind=pb.FAILURE_KIND_DEADLINE, reason="The deadline passed.")
        if activity := next(iter(tx.active.values()), None):
            failure.step = activity.step.name
            if activity.last_error:
                failure.reason = one_line(f"The deadline passed after: {activity.last_error}")
        tx.wish_abort(failure, now)


def succeed(tx: Transaction, step: Step, done: wire.Done, now: int, actor: str = "") -> None:
    problem = ""
    if done.ByteSize():
        # A copy, so that the whole batch of replies is not kept alive for it.
        kept = Answer(step=step.index, done=done)
        size = payload_bytes(done.output)
        if problem := output_problem(size, tx.output_bytes):
            kept = Answer(step=step.index)
            kept.done.label, kept.done.wants_confirm = done.label, done.wants_confirm
            kept.done.output_dropped, size = True, 0
        if done.label:
            kept.done.label = one_line(done.label, MAX_NAME_CHARS)
        step.done, step.output_bytes = kept.done, size
        tx.output_bytes += size
        tx.unsaved.append(Journal(answers=[kept]).SerializeToString())
    tx.settle(step, pb.STEP_STATE_DONE, now, problem, actor)
    if problem and tx.stage is EXECUTING and tx.can_abort:
        tx.wish_abort(too_large(step, problem), now)
    else:
        tx.advance(step, now)


def refuse(tx: Transaction, step: Step, refused: wire.Refused, now: int, actor: str = "") -> None:
    code, reason = one_line(refused.code, MAX_NAME_CHARS), one_line(refused.reason)
    tx.settle(step, pb.STEP_STATE_FAILED, now, _coded(code, reason), actor)
    if tx.failure is None:
        kind = pb.FAILURE_KIND_REFUSED
        tx.failure = pb.Failure(kind=kind, step=step.name, code=code, reason=reason)
    tx.fire(Trigger.FAILED, now)


def fail(tx: Transaction, activity: Activity, error: wire.Error, now: int) -> None:
    code = one_line(error.code, MAX_NAME_CHARS)
    activity.reason, activity.last_error = pb.WAIT_REASON_ERROR, _coded(code, error.message)
    _count_failure(tx, activity, now)
    retries = _retries(tx, activity.step)
    if (error.permanent or activity.failures >= retries.max_attempts) and _give_up(
        tx, activity, code, now
    ):
        return
    delay_ms = retries.backoff_ms(activity.failures)
    if activity.stuck_ms:
        delay_ms = tx.policy.stuck_probe_ms
    _wait(tx, activity, now + tx.policy.jittered(delay_ms), now)


def _land(attempt: Attempt, now: int) -> bool:
    """Take the command out of flight, and say whether its outcome still matters."""
    tx, activity = attempt.tx, attempt.activity
    tx.in_flight -= 1
    activity.in_flight = False
    if now >= tx.deadline_ms and tx.stage is EXECUTING:
        check_deadline(tx, now)
    return tx.awaits(activity)


def _as_error(body: object) -> wire.Error:
    match body:
        case wire.Error():
            return body
        case wire.Conflict():
            return wire.Error(code="conflict", message=body.reason, permanent=True)
        case wire.Refused():
            message = (
                f"This step must succeed, but it was refused: {_coded(body.code, body.reason)}"
            )
            return wire.Error(code="refused", message=message)
        case wire.Done():
            message = "The participant answered too_late, which only a pivot may."
            return wire.Error(code="bad_answer", message=message, permanent=True)
    return wire.Error(
        code="bad_answer",
        message="The answer has no outcome, or is not valid protobuf.",
    )


def _pend(tx: Transaction, activity: Activity, pending: wire.Pending, now: int) -> None:
    if activity.progress is None:
        tx.note(pb.EVENT_KIND_PENDING, now, activity)
    activity.progress = pb.Payload()
    if payload_bytes(pending.progress) <= MAX_PROGRESS_BYTES:
        activity.progress.CopyFrom(pending.progress)
    activity.reason, activity.last_error = pb.WAIT_REASON_PENDING, ""
    _wait_as_asked(tx, activity, milliseconds(pending.check_after), _PENDING_CAP_MS, now)


def _retry_later(tx: Transaction, activity: Activity, later: wire.RetryLater, now: int) -> None:
    activity.reason, activity.last_error = pb.WAIT_REASON_RETRY_LATER, one_line(later.reason)
    if tx.stage is Stage.QUESTIONING and activity.phase == pb.PHASE_COMPENSATE:
        # C4. Only Execute can move a pivot that has begun; the wait comes after its answer.
        activity.phase = pb.PHASE_EXECUTE
        activity.waits += 1
        tx.ready.append(activity)
        return
    cap_ms = _retries(tx, activity.step).max_backoff_ms
    _wait_as_asked(tx, activity, milliseconds(later.delay), cap_ms, now)


def _wait_as_asked(
    tx: Transaction, activity: Activity, asked_ms: int, cap_ms: int, now: int
) -> None:
    delay_ms = tx.policy.wait_ms(min(asked_ms, LONGEST_MS), activity.waits, cap_ms=cap_ms)
    if activity.stuck_ms:
        delay_ms = max(delay_ms, tx.policy.jittered(tx.policy.stuck_probe_ms))
    activity.waits += 1
    _wait(tx, activity, now + delay_ms, now)


def _wait(tx: Transaction, activity: Activity, due_ms: int, now: int) -> None:
    if tx.stage is Stage.QUESTIONING:
        activity.phase = pb.PHASE_COMPENSATE
    if not (tx.can_abort or activity.stuck_ms):
        overdue_ms = activity.since_ms + tx.policy.stuck_after_ms
        if now >= overdue_ms:
            _mark_stuck(tx, activity, now)
        else:
            due_ms = min(due_ms, overdue_ms)
    tx.wait(activity, due_ms)
    if activity.woken:
        activity.woken = False
        tx.hasten(activity)


def _count_failure(tx: Transaction, activity: Activity, now: int) -> None:
    activity.failures += 1
    if activity.failures <= _NOTED_FAILURES:
        tx.note(pb.EVENT_KIND_ATTEMPT_FAILED, now, activity, activity.last_error)


def _give_up(tx: Transaction, activity: Activity, code: str, now: int) -> bool:
    """C6. The retries are spent: abort if that is possible, and say so; otherwise be stuck."""
    if not tx.can_abort:
        _mark_stuck(tx, activity, now)
        return False
    step, reason = activity.step, activity.last_error.removeprefix(f"{code}: ")
    if tx.stage is EXECUTING:
        tx.settle(step, pb.STEP_STATE_FAILED, now, activity.last_error)
    kind = pb.FAILURE_KIND_TOO_LARGE if TOO_LARGE in code else pb.FAILURE_KIND_RETRIES_SPENT
    tx.wish_abort(pb.Failure(kind=kind, step=step.name, code=code, reason=reason), now)
    return True


def _mark_stuck(tx: Transaction, activity: Activity, now: int) -> None:
    if not activity.stuck_ms:
        activity.stuck_ms = now
        activity.last_error = activity.last_error or "It has waited longer than stuck_after."
        tx.note(pb.EVENT_KIND_STUCK, now, activity, activity.last_error)


def _retries(tx: Transaction, step: Step) -> Retries:
    if step.spec.HasField("retry"):
        return tx.policy.retries.overridden_by(step.spec.retry)
    return tx.policy.retries


def _coded(code: str, message: str) -> str:
    return one_line(f"{code}: {message}" if code and message else code or message)
