"""The only way that commands leave a transaction, and so the one place that keeps C1."""

from functools import lru_cache

from amends.v1 import participant_pb2 as wire
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core import answers
from amends_coordinator.core.attempts import Attempt
from amends_coordinator.core.machine import Transaction
from amends_coordinator.core.sizes import TOO_LARGE, input_problem
from amends_coordinator.core.stages import Stage
from amends_coordinator.core.times import timestamp

# Measuring a step costs a copy of it, which a small plan's own size spares.
_SMALL_PLAN_BYTES = 2048


def take_attempts(tx: Transaction, now: int) -> list[Attempt]:
    """The commands to send. `stamp` each as it leaves, and give it one outcome in `answers`."""
    if not tx.ready or tx.version < tx.gate:
        return []
    policy = tx.policy
    if now - tx.confirmed_ms > policy.fresh_ms:
        # C8. Expiry counts from the last save, so a node that lost the transaction falls silent.
        if not tx.saving:
            tx.require_save()
        return []
    if tx.graph.passes_outputs:
        _fail_oversized(tx, now)
        if tx.version < tx.gate:
            return []
    attempts = []
    for activity in tx.ready:
        step = activity.step
        if activity.due_ms or activity.in_flight or not tx.awaits(activity):
            continue
        activity.in_flight = step.may_have_run = True
        attempts.append(Attempt(tx, activity, step.timeout_ms or policy.step_timeout_ms))
    tx.ready.clear()
    tx.in_flight += len(attempts)
    return attempts


def _fail_oversized(tx: Transaction, now: int) -> None:
    for activity in [a for a in tx.ready if a.step.uses and a.phase == pb.PHASE_EXECUTE]:
        if tx.awaits(activity) and (why := input_problem(activity.step)):
            answers.fail(tx, activity, wire.Error(code=TOO_LARGE, message=why, permanent=True), now)


def stamp(attempt: Attempt, now: int) -> bool:
    """Set the command's expiry. False, after a wait in a queue, means withdraw it instead."""
    tx, activity = attempt.tx, attempt.activity
    if not tx.awaits(activity) or activity.verdict or now - tx.confirmed_ms > tx.policy.fresh_ms:
        return False
    attempt.sent_ms = now
    attempt.expiry_ms = tx.confirmed_ms + tx.policy.grace_ms + attempt.timeout_ms
    if attempt.expiry_ms > tx.last_expiry_ms:
        tx.last_expiry_ms = attempt.expiry_ms
    return True


def command_bytes(attempt: Attempt) -> int:
    """An estimate that is never short by more than the envelope, for filling batches."""
    step, graph = attempt.activity.step, attempt.tx.graph
    size = graph.size_bytes if graph.size_bytes < _SMALL_PLAN_BYTES else step.spec.ByteSize()
    if step.uses:
        size += sum(source.output_bytes for source in step.uses.values())
    return size


def step_key(uid: str, index: int) -> str:
    return f"{uid}.{index}"


@lru_cache(maxsize=256)
def _common_fields(
    participant: str,
    step: str,
    kind: pb.StepKind.ValueType,
    action: str,
    mode: pb.Mode.ValueType,
    expiry_ms: int,
    continues: bool,
) -> bytes:
    """The commands of a batch mostly share them, and protobuf is slow to set fields one by one."""
    return wire.Command(
        participant=participant,
        step=step,
        kind=kind,
        action=action,
        mode=mode,
        expire_time=timestamp(expiry_ms),
        continues=continues,
    ).SerializeToString()


def write_command(
    attempt: Attempt, into: wire.BatchCommand, traceparent: str = "", tracestate: str = ""
) -> None:
    tx, activity = attempt.tx, attempt.activity
    step = activity.step
    if attempt.phase == pb.PHASE_EXECUTE:
        command = into.execute.command
        if step.uses:
            for name, source in step.uses.items():
                if source.done and source.done.HasField("output"):
                    into.execute.inputs[name].CopyFrom(source.done.output)
        if step.kind == pb.STEP_KIND_PIVOT and tx.stage is Stage.QUESTIONING:
            into.execute.abort_requested = True
    elif attempt.phase == pb.PHASE_CONFIRM:
        command = into.confirm.command
    else:
        command = into.compensate.command
    command.MergeFromString(
        _common_fields(
            step.participant,
            step.name,
            step.kind,
            step.action,
            tx.mode,
            attempt.expiry_ms,
            tx.is_under_way,
        )
    )
    command.key = step_key(tx.uid, step.index)
    command.transaction_id = tx.id
    command.payload.CopyFrom(step.spec.payload)
    if traceparent:
        command.traceparent = traceparent
        command.tracestate = tracestate
    if activity.waits or activity.failures:
        command.waited.FromMilliseconds(max(attempt.sent_ms - activity.since_ms, 0))
