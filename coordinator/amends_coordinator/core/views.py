"""A transaction as callers see it."""

from collections.abc import Sequence
from functools import lru_cache

from amends._shared.limits import MAX_STEPS, MAX_VIEW_BYTES, MIB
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


def describe(tx: Transaction, view: pb.View = DEFAULT_VIEW) -> pb.Transaction:
    return pb.Transaction.FromString(serialize(tx, view))


def serialize(tx: Transaction, view: pb.View, only: Sequence[str] | None = None) -> bytes:
    """A `pb.Transaction` of the state in memory, which is a record's or a save's under way.

    With `only`, it lists just those steps and no history, so that its cost is not the plan's.
    """
    state = tx.work.state
    own = pb.Transaction(id=tx.id, uid=tx.uid, version=tx.version + tx.saving)
    if not tx.finished_ms:
        own.stuck, own.open = tx.stuck_ms > 0, tx.open
        own.restored = tx.restored and state == pb.STATE_RUNNING
    if tx.failure:
        own.failure.CopyFrom(tx.failure)
    if traceparent := tx.traceparent:
        own.trace_id = traceparent[3:35]
    # Protobuf reads a concatenation as one message, far faster than it sets fields one by one.
    pieces = [
        own.SerializeToString(),
        _outline(tx.name, tx.mode, state, tx.started_ms, tx.deadline_ms, tx.finished_ms),
    ]
    if only is None:
        steps = tx.graph.steps
        pieces += tx.events
    else:
        steps = [tx.graph.by_name[name] for name in only if name in tx.graph.by_name]
    details = None
    is_plain = not (tx.active or view.include_graph or view.include_payloads)
    for step in steps:
        piece = _status(step.name, step.participant, step.action, step.kind, step.state)
        if step.done or not is_plain:
            details, message = details or _Details(view), pb.Transaction.FromString(piece)
            details.fill(message.steps[0], step, tx.active.get(step.index), tx)
            piece = message.SerializeToString()
        pieces.append(piece)
    return b"".join(pieces)


@lru_cache(maxsize=256)
def _outline(
    name: str,
    mode: pb.Mode.ValueType,
    state: pb.State.ValueType,
    started_ms: int,
    deadline_ms: int,
    finished_ms: int,
) -> bytes:
    return pb.Transaction(
        name=name,
        mode=mode,
        state=state,
        decision=_DECISIONS[state],
        start_time=timestamp(started_ms),
        deadline_time=timestamp(deadline_ms),
        finish_time=timestamp(finished_ms) if finished_ms else None,
    ).SerializeToString()


@lru_cache(maxsize=4 * MAX_STEPS)
def _status(
    name: str,
    participant: str,
    action: str,
    kind: pb.StepKind.ValueType,
    state: pb.StepState.ValueType,
) -> bytes:
    message = pb.Transaction()
    message.steps.add(name=name, participant=participant, action=action, kind=kind, state=state)
    return message.SerializeToString()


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
