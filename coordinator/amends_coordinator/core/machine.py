"""A transaction's way through its stages.

`Transaction` holds the state and keeps the rule that saves come first. The functions in
`answers`, `requests` and `commands` are its events and effects.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from heapq import heappush
from typing import Any

from amends._shared.limits import MAX_STEPS
from amends.v1 import transaction_pb2 as pb
from amends.v1.transaction_pb2 import PHASE_CONFIRM, PHASE_EXECUTE, STEP_STATE_NOT_STARTED
from amends_coordinator.core.graph import Graph
from amends_coordinator.core.policy import Policy
from amends_coordinator.core.record_pb2 import Journal
from amends_coordinator.core.sizes import oversized_before_pivot
from amends_coordinator.core.stages import TRANSITIONS, WORK, Stage, Trigger, Work
from amends_coordinator.core.steps import NOT_IN_STAGE, Activity, Step
from amends_coordinator.core.times import NEVER, timestamp

# Events that only tell the story are dropped past this; those that hold state never are.
_MAX_HISTORY = 10 * MAX_STEPS

_SETTLING_EVENTS = {
    pb.STEP_STATE_DONE: pb.EVENT_KIND_DONE,
    pb.STEP_STATE_FAILED: pb.EVENT_KIND_FAILED,
    pb.STEP_STATE_SKIPPED: pb.EVENT_KIND_SKIPPED,
    pb.STEP_STATE_CONFIRMED: pb.EVENT_KIND_CONFIRMED,
    pb.STEP_STATE_COMPENSATED: pb.EVENT_KIND_COMPENSATED,
}
SETTLED_BY = {event: state for state, event in _SETTLING_EVENTS.items()}

# Looking a member up on an enum is slow, and these are read at every step.
EXECUTING, UNDOING, COMPLETE = Stage.EXECUTING, Stage.UNDOING, Trigger.COMPLETE


@lru_cache(maxsize=256)
def _event(
    kind: pb.EventKind.ValueType,
    now: int,
    step: str = "",
    detail: str = "",
    actor: str = "",
    phase: pb.Phase.ValueType = pb.PHASE_UNSPECIFIED,
    failures: int = 0,
) -> tuple[bytes, bytes]:
    """For a view and for the journal. The transactions of a batch share most of their events."""
    event = pb.Event(kind=kind, time=timestamp(now), step=step)
    if detail or actor or phase or failures:
        event.detail, event.actor, event.phase = detail, actor, phase
        event.failed_attempts = failures
    return view_fragment(event), Journal(history=[event]).SerializeToString()


def view_fragment(event: pb.Event) -> bytes:
    return pb.Transaction(history=[event]).SerializeToString()


@dataclass(slots=True, eq=False, repr=False)
class Transaction:
    id: str
    uid: str
    origin: Journal
    started_ms: int
    policy: Policy
    graph: Graph
    name: str = field(init=False)
    mode: pb.Mode.ValueType = field(init=False)
    deadline_ms: int = field(init=False)
    # As in `origin`, which is slow to read.
    traceparent: str = field(init=False)

    stage: Stage = EXECUTING
    work: Work = WORK[EXECUTING]
    # It takes more steps, and waits for a commit.
    open: bool = False
    restored: bool = False
    # A step has settled since it was started or loaded.
    is_under_way: bool = False
    failure: pb.Failure | None = None
    finished_ms: int = 0
    output_bytes: int = 0
    last_expiry_ms: int = 0
    # Steps of this stage that have not settled.
    remaining: int = 0
    # Commands that await an outcome, including those that no longer matter.
    in_flight: int = 0
    # The history, each event as its `view_fragment`.
    events: list[bytes] = field(default_factory=list)
    active: dict[int, Activity] = field(default_factory=dict)
    ready: list[Activity] = field(default_factory=list)
    # A heap of (due time, step index). Entries that no longer match are skipped.
    timers: list[tuple[int, int]] = field(default_factory=list)

    # The last version known to be durable, and the one that must be before anything is sent.
    version: int = 0
    gate: int = 1
    saving: bool = False
    dirty: bool = True
    # When the last durable save began: the last proof that this node holds the transaction.
    confirmed_ms: int = 0
    # Serialised fragments of the journal that no save has taken yet.
    unsaved: list[bytes] = field(default_factory=list)
    # The end of the journal, which the row itself holds, and how many parts come before it.
    tail: bytes = b""
    part_count: int = 0

    def __post_init__(self) -> None:
        self.name = self.origin.plan.name
        self.mode = self.graph.mode
        self.deadline_ms = self.origin.deadline_ms
        self.traceparent = self.origin.traceparent

    @property
    def history(self) -> Sequence[pb.Event]:
        return pb.Transaction.FromString(b"".join(self.events)).history

    @property
    def needs_save(self) -> bool:
        """A command or an answer waits for a save that has not begun."""
        return self.gate > self.version + self.saving

    @property
    def can_abort(self) -> bool:
        """Whether trouble leads to an abort. Otherwise it leads to being stuck."""
        return self.stage <= Stage.PIVOTING and not self.restored

    @property
    def stuck_ms(self) -> int:
        """When it became stuck, or zero."""
        return min((a.stuck_ms for a in self.active.values() if a.stuck_ms), default=0)

    def awaits(self, activity: Activity) -> bool:
        """False once the step has settled, or the transaction has turned to aborting."""
        return self.active.get(activity.step.index) is activity

    def require_save(self) -> None:
        """Send nothing more until the present state is durable (C1)."""
        # A save under way holds an earlier state, so it does not count.
        self.gate = self.version + self.saving + 1
        self.dirty = True

    def note(
        self,
        kind: pb.EventKind.ValueType,
        now: int,
        activity: Activity | None = None,
        detail: str = "",
        actor: str = "",
    ) -> None:
        self.dirty = True
        if len(self.events) < _MAX_HISTORY:
            step, phase = (activity.step.name, activity.phase) if activity else ("", 0)
            self.record(kind, now, step, detail, actor, phase)

    def record(self, *fields: Any) -> None:
        """Add an event, with the fields of `_event`, however long the history is."""
        event, fragment = _event(*fields)
        self.events.append(event)
        self.unsaved.append(fragment)

    def fire(self, trigger: Trigger, now: int) -> None:
        """Follow the table, on through every stage that has nothing to do."""
        while True:
            if self.stage is EXECUTING and trigger is COMPLETE:
                if self.open:
                    return
                if failure := oversized_before_pivot(self.graph):
                    self.failure, trigger = failure, Trigger.FAILED
            self.stage, save_first = TRANSITIONS[self.stage][trigger]
            self.work = WORK[self.stage]
            if save_first:
                self.require_save()
            if not self.work.kinds:
                self._finish(now)
                return
            if trigger is not COMPLETE:
                self._drop_work(now)
            elif self.work.state == pb.STATE_COMMITTING:
                self.failure = None
            self.open_stage(now)
            if self.remaining:
                return
            trigger = COMPLETE

    def wish_abort(self, failure: pb.Failure, now: int) -> None:
        self.failure = failure
        self.fire(Trigger.ABORT_WISHED, now)

    def open_stage(self, now: int) -> None:
        by_kind = self.graph.by_kind
        for kind in self.work.kinds:
            if kind in by_kind:
                self.enlist(by_kind[kind], now)

    def enlist(self, candidates: list[Step], now: int) -> None:
        """Make those with work to do part of this stage, and begin any that wait for no other."""
        if self.work.phase == PHASE_CONFIRM:
            members = [step for step in candidates if self._needs_confirm(step)]
        elif self.stage is UNDOING:
            members = [step for step in candidates if step.state != pb.STEP_STATE_COMPENSATED]
        else:
            members = [step for step in candidates if step.state == STEP_STATE_NOT_STARTED]
        if not members:
            return
        self.remaining += len(members)
        for step in members:
            step.blockers = 0
        if self.work.phase != PHASE_CONFIRM:
            for step in members:
                for earlier in step.after:
                    if earlier.blockers != NOT_IN_STAGE:
                        (earlier if self.stage is UNDOING else step).blockers += 1
        self._begin([step for step in members if not step.blockers], now)

    def settle(
        self, step: Step, state: pb.StepState.ValueType, now: int, detail: str = "", actor: str = ""
    ) -> None:
        """End a step's phase. The caller then either advances or aborts."""
        step.state = state
        self.dirty = self.is_under_way = True
        activity = self.active.pop(step.index, None)
        failures = activity.failures if activity else 0
        self.record(_SETTLING_EVENTS[state], now, step.name, detail, actor, 0, failures)

    def advance(self, settled: Step, now: int) -> None:
        if free := self._release(settled):
            self._begin(free, now)
        if not self.remaining:
            self.fire(COMPLETE, now)

    def wait(self, activity: Activity, due_ms: int) -> None:
        activity.due_ms = due_ms
        self.dirty = True
        if due_ms < NEVER:
            heappush(self.timers, (due_ms, activity.step.index))

    def hasten(self, activity: Activity) -> None:
        """End a wait now, unless an operator has stopped the step's commands."""
        if activity.due_ms and not activity.verdict:
            activity.due_ms = 0
            self.ready.append(activity)

    def _needs_confirm(self, step: Step) -> bool:
        if step.state != pb.STEP_STATE_DONE:
            return False
        is_try = self.mode == pb.MODE_TCC and step.kind == pb.STEP_KIND_COMPENSABLE
        return is_try or (step.done is not None and step.done.wants_confirm)

    def _begin(self, steps: list[Step], now: int) -> None:
        phase = self.work.phase
        for step in steps:  # which grows, as steps with nothing to send release others
            if phase == PHASE_EXECUTE and step.tested and not _condition_holds(step, step.tested):
                self.settle(step, pb.STEP_STATE_SKIPPED, now)
                steps += self._release(step)
            elif self.stage is UNDOING and not step.may_have_run:
                steps += self._release(step)
            elif step.index not in self.active:
                activity = self.active[step.index] = Activity(step, phase, now)
                self.ready.append(activity)

    def _release(self, step: Step) -> list[Step]:
        """Take a step out of this stage, and give those that waited only for it."""
        step.blockers = NOT_IN_STAGE
        self.remaining -= 1
        if self.work.phase == PHASE_CONFIRM:
            return []
        followers = map(self.graph.steps.__getitem__, step.followers)
        free = []
        for other in step.after if self.stage is UNDOING else followers:
            if other.blockers > 0:
                other.blockers -= 1
                if not other.blockers:
                    free.append(other)
        return free

    def _drop_work(self, now: int) -> None:
        """Leave a stage early. Answers to its commands are ignored from here on."""
        dropped, self.active = self.active, {}
        self.open = False
        self.remaining = 0
        self.ready.clear()
        for step in self.graph.steps:
            step.blockers = NOT_IN_STAGE
        if self.stage is UNDOING:
            # C3. No later holder can know more than this one, so the set is fixed for good.
            reached = [step.index for step in self.graph.steps if step.may_have_run]
            self.unsaved.append(Journal(to_undo=reached).SerializeToString())
            return
        for index, pivot in dropped.items():
            if pivot.verdict:
                self.active[index] = pivot
            else:
                question = self.active[index] = Activity(pivot.step, self.work.phase, now)
                question.progress = pivot.progress
                self.ready.append(question)

    def _finish(self, now: int) -> None:
        self.finished_ms = now
        committed = self.work.state == pb.STATE_COMMITTED
        kind = pb.EVENT_KIND_COMMITTED if committed else pb.EVENT_KIND_ABORTED
        self.record(kind, now)


def _condition_holds(step: Step, tested: Step) -> bool:
    if tested.state == pb.STEP_STATE_SKIPPED:
        return False
    return (tested.done.label if tested.done else "") in step.spec.when.labels
