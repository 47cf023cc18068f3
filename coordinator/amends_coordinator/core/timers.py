"""What the passing of time does to a transaction."""

from heapq import heappop

from amends.v1 import coordinator_pb2 as api
from amends.v1 import participant_pb2 as wire
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core import answers
from amends_coordinator.core.machine import Transaction
from amends_coordinator.core.record_pb2 import Verdict
from amends_coordinator.core.steps import Activity, Step
from amends_coordinator.core.times import NEVER

_BY_HAND = "Resolved by an operator."
_SETTLED_AS = {
    api.RESOLUTION_FAILED: pb.STEP_STATE_SKIPPED,
    api.RESOLUTION_COMPENSATED: pb.STEP_STATE_COMPENSATED,
    api.RESOLUTION_CONFIRMED: pb.STEP_STATE_CONFIRMED,
}


def tick(tx: Transaction, now: int) -> None:
    """Safe to call at any time, and as often as one likes."""
    answers.check_deadline(tx, now)
    while (activity := _first_waiting(tx)) and activity.due_ms <= now:
        heappop(tx.timers)
        if activity.verdict:
            _apply(tx, activity.step, activity.verdict, now)
        else:
            tx.hasten(activity)


def next_tick_ms(tx: Transaction) -> int:
    """When `tick` next has something to do, or NEVER."""
    activity = _first_waiting(tx)
    return min(activity.due_ms if activity else NEVER, tx.deadline_ms if tx.can_abort else NEVER)


def _first_waiting(tx: Transaction) -> Activity | None:
    while tx.timers:
        due_ms, index = tx.timers[0]
        activity = tx.active.get(index)
        if activity and activity.due_ms == due_ms:
            return activity
        heappop(tx.timers)
    return None


def _apply(tx: Transaction, step: Step, verdict: Verdict, now: int) -> None:
    tx.require_save()
    resolution = api.Resolution.ValueType(verdict.resolution)
    if resolution == api.RESOLUTION_DONE:
        answers.succeed(tx, step, verdict.done, now, verdict.actor)
    elif resolution == api.RESOLUTION_FAILED and tx.work.state == pb.STATE_RUNNING:
        answers.refuse(tx, step, wire.Refused(code="resolved", reason=_BY_HAND), now, verdict.actor)
    else:
        tx.settle(step, _SETTLED_AS[resolution], now, _BY_HAND, verdict.actor)
        tx.advance(step, now)
