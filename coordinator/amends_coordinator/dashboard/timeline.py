"""When each step ran. The history records ends, so a bar begins when its step was free to."""

from collections import defaultdict
from typing import NamedTuple

from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core.times import milliseconds
from amends_coordinator.dashboard.graph import predecessors
from amends_coordinator.monitoring.words import PHASES

_ABORT_CAUSES = (pb.EVENT_KIND_FAILED, pb.EVENT_KIND_DEADLINE_PASSED, pb.EVENT_KIND_ABORT_REQUESTED)
_MARKS = {
    pb.EVENT_KIND_ATTEMPT_FAILED: "error",
    pb.EVENT_KIND_STUCK: "stuck",
    pb.EVENT_KIND_PENDING: "pending",
    pb.EVENT_KIND_RESOLVE_REQUESTED: "resolved",
}
# In percent, so that a bar of a millisecond shows beside one of a day.
_NARROWEST = 0.6
_ROOM_FOR_WAITING = 1.25


class Bar(NamedTuple):
    # How it ended; or the phase, for one that has not.
    word: str
    start_ms: int
    end_ms: int
    is_open: bool = False


class Timeline:
    def __init__(self, transaction: pb.Transaction, now: int) -> None:
        self._start_ms = milliseconds(transaction.start_time)
        last_ms = milliseconds(transaction.history[-1].time)
        end_ms = last_ms if transaction.HasField("finish_time") else max(now, last_ms)
        # Otherwise a long wait would squeeze all that led to it against the left edge.
        eventful_ms = int((last_ms - self._start_ms) * _ROOM_FOR_WAITING)
        self.length_ms = max(min(end_ms - self._start_ms, eventful_ms or end_ms), 1)
        # By step.
        self.bars: defaultdict[str, list[Bar]] = defaultdict(list)
        self.marks: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)
        self._read_history(transaction)
        for step in transaction.steps:
            if step.HasField("activity"):
                since_ms = milliseconds(step.activity.start_time)
                bar = Bar(PHASES[step.activity.phase], since_ms, end_ms, is_open=True)
                self.bars[step.name].append(bar)

    def left(self, ms: int) -> str:
        return f"{min(max(self._percent(ms - self._start_ms), 0), 100 - _NARROWEST):.2f}%"

    def width(self, bar: Bar) -> str:
        end_ms = min(bar.end_ms, self._start_ms + self.length_ms)
        return f"{max(self._percent(end_ms - bar.start_ms), _NARROWEST):.2f}%"

    def _percent(self, ms: int) -> float:
        return 100 * ms / self.length_ms

    def _read_history(self, transaction: pb.Transaction) -> None:
        follows = predecessors(transaction.steps)
        on_abort = {step.name for step in transaction.steps if step.kind == pb.STEP_KIND_ON_ABORT}
        # The earliest that a step's execution or undo could have begun.
        executed_ms: dict[str, int] = {}
        undoable_ms: dict[str, int] = {}
        abort_ms = undone_ms = confirmable_ms = self._start_ms
        for event in transaction.history:
            kind, step, ms = event.kind, event.step, milliseconds(event.time)
            if kind in (pb.EVENT_KIND_DONE, pb.EVENT_KIND_FAILED):
                floor = max(abort_ms, undone_ms) if step in on_abort else self._start_ms
                began = max([floor, *(executed_ms.get(name, 0) for name in follows[step])])
                word = "done" if kind == pb.EVENT_KIND_DONE else "failed"
                self.bars[step].append(Bar(word, began, ms))
                executed_ms[step] = confirmable_ms = ms
            elif kind == pb.EVENT_KIND_SKIPPED:
                executed_ms[step] = ms
            elif kind == pb.EVENT_KIND_COMPENSATED:
                began = max(abort_ms, undoable_ms.get(step, 0))
                self.bars[step].append(Bar("compensated", began, ms))
                undoable_ms.update(dict.fromkeys(follows[step], ms))
                undone_ms = ms
            elif kind == pb.EVENT_KIND_CONFIRMED:
                self.bars[step].append(Bar("confirmed", confirmable_ms, ms))
            elif kind == pb.EVENT_KIND_COMMIT_REQUESTED:
                confirmable_ms = ms
            elif kind in _MARKS:
                self.marks[step].append((_MARKS[kind], ms))
            if kind in _ABORT_CAUSES and step not in on_abort:
                abort_ms = ms
