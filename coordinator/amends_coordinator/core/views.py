"""A transaction as callers see it."""

from collections.abc import Sequence

from amends._shared.limits import MAX_VIEW_BYTES, MIB
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core.machine import Transaction
from amends_coordinator.core.steps import Activity, Step
from amends_coordinator.core.times import timestamp

DEFAULT_VIEW = pb.View()
_DEFAULT_OUTPUT_BYTES = 2 * MIB

_DECISIONS = {
    pb.STATE_RUNNING: pb.DECISION_UNDECIDED,
    pb.STATE_COMMITTING: pb.DECISION_COMMIT,
    pb.STATE_COMMITTED: pb.DECISION_COMMIT,
    pb.STATE_ABORTING: pb.DECISION_ABORT,
    pb.STATE_ABORTED: pb.DECISION_ABORT,
}
_BUSY_STATES = {
    pb.PHASE_EXECUTE: pb.STEP_STATE_EXECUTING,
    pb.PHASE_CONFIRM: pb.STEP_STATE_CONFIRMING,
    pb.PHASE_COMPENSATE: pb.STEP_STATE_COMPENSATING,
}


def describe(
    tx: Transaction, view: pb.View = DEFAULT_VIEW, only: Sequence[str] | None = None
) -> pb.Transaction:
    """The state in memory, which must be that of a record or of the save under way.

    With `only`, it lists just those steps and no history, so that its cost is not the plan's.
    """
    state = tx.work.state
    message = pb.Transaction(
        id=tx.id,
        uid=tx.uid,
        name=tx.name,
        mode=tx.mode,
        state=state,
        decision=_DECISIONS[state],
        history=tx.history if only is None else None,
        start_time=timestamp(tx.started_ms),
        deadline_time=timestamp(tx.deadline_ms),
        version=tx.version + tx.saving,
    )
    if tx.finished_ms:
        message.finish_time.MergeFrom(timestamp(tx.finished_ms))
    else:
        message.stuck, message.open = tx.stuck_ms > 0, tx.open
        message.restored = tx.restored and state == pb.STATE_RUNNING
    if tx.failure:
        message.failure.CopyFrom(tx.failure)
    if traceparent := tx.origin.traceparent:
        message.trace_id = traceparent[3:35]

    by_name = tx.graph.by_name
    steps = tx.graph.steps if only is None else [by_name[name] for name in only if name in by_name]
    details = None
    is_default = not view.ByteSize()
    add = message.steps.add
    for step in steps:
        status = add(
            name=step.name,
            participant=step.participant,
            action=step.action,
            kind=step.kind,
            state=step.state,
        )
        if step.done or tx.active or not is_default:
            details = details or _Details(view)
            details.fill(status, step, tx.active.get(step.index), tx)
    return message


class _Details:
    """Adds what only some steps or views have, within the view's budget of bytes."""

    def __init__(self, view: pb.View) -> None:
        self._view = view
        self._wanted = set(view.output_steps)
        asked = (
            view.max_output_bytes if view.HasField("max_output_bytes") else _DEFAULT_OUTPUT_BYTES
        )
        self._budget = min(asked, MAX_VIEW_BYTES)

    def fill(
        self, status: pb.StepStatus, step: Step, activity: Activity | None, tx: Transaction
    ) -> None:
        is_wanted = not self._wanted or step.name in self._wanted
        if done := step.done:
            status.label, status.output_dropped = done.label, done.output_dropped
            if done.HasField("output"):
                if is_wanted and self._fits(step.output_bytes + 1):
                    status.output.CopyFrom(done.output)
                else:
                    status.output_omitted = True
        if activity:
            is_undecided = tx.work.state == pb.STATE_RUNNING
            status.state = _BUSY_STATES[pb.PHASE_EXECUTE if is_undecided else activity.phase]
            _fill_activity(status.activity, activity)
            if activity.progress and is_wanted and self._fits(activity.progress.ByteSize()):
                status.activity.progress.CopyFrom(activity.progress)
        if self._view.include_graph:
            status.after.extend(earlier.name for earlier in step.after)
        if self._view.include_payloads and self._fits(step.spec.payload.ByteSize()):
            status.payload.CopyFrom(step.spec.payload)

    def _fits(self, size: int) -> bool:
        if size > self._budget:
            return False
        self._budget -= size
        return True


def _fill_activity(message: pb.Activity, activity: Activity) -> None:
    message.phase = activity.phase
    message.start_time.MergeFrom(timestamp(activity.since_ms))
    if activity.reason:
        message.failed_attempts = activity.failures
        message.wait_reason = activity.reason
        message.last_error = activity.last_error
        message.stuck = activity.stuck_ms > 0
        if activity.due_ms and not activity.is_blocked:
            message.next_attempt_time.MergeFrom(timestamp(activity.due_ms))
