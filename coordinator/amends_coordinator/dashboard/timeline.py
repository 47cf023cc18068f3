"""When each step ran. The history records ends, so a bar begins when its step was free to."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core.times import milliseconds
from amends_coordinator.core.words import PHASES
from amends_coordinator.dashboard.graph import predecessors

_ABORT_CAUSES = (pb.EVENT_KIND_FAILED, pb.EVENT_KIND_DEADLINE_PASSED, pb.EVENT_KIND_ABORT_REQUESTED)
_MARKS = {
    pb.EVENT_KIND_ATTEMPT_FAILED: "error",
    pb.EVENT_KIND_STUCK: "stuck",
    pb.EVENT_KIND_PENDING: "pending",
    pb.EVENT_KIND_RESOLVE_REQUESTED: "resolved",
}
# In percent, so that a bar of a millisecond shows beside one of a day.
_NARROWEST = 0.6
# A wait is shortened where it is this long, and so many times all the shorter ones together.
_LONG_WAIT_MS, _LONG_WAIT_TIMES = 5000, 4


class Bar(NamedTuple):
    # How it ended; or the phase, for one that has not.
    word: str
    start_ms: int
    end_ms: int
    is_open: bool = False


class Axis:
    """Turns times into percent. A wait of hours is drawn short, or it would hide all the rest."""

    def __init__(self, moments: list[int]) -> None:
        """They are in order, and all different."""
        self._moments = moments if len(moments) > 1 else [moments[0], moments[0] + 1]
        gaps = [later - earlier for earlier, later in pairwise(self._moments)]
        eventful_ms = longest_kept_ms = 0
        for gap in sorted(gaps):
            if eventful_ms and gap > max(_LONG_WAIT_MS, _LONG_WAIT_TIMES * eventful_ms):
                break
            eventful_ms, longest_kept_ms = eventful_ms + gap, gap
        drawn = [gap if gap <= longest_kept_ms else eventful_ms / 5 for gap in gaps]
        whole = sum(drawn)
        self._places = [100 * length / whole for length in accumulate(drawn, initial=0)]
        self.shortened = [(a, b) for a, b in pairwise(self._moments) if b - a > longest_kept_ms]

    def left(self, ms: int) -> str:
        return f"{min(self._place(ms), 100 - _NARROWEST):.2f}%"

    def width(self, start_ms: int, end_ms: int) -> str:
        return f"{max(self._place(end_ms) - self._place(start_ms), _NARROWEST):.2f}%"

    def elapsed_ms(self, percent: float) -> float:
        return _interpolate(percent, self._places, self._moments) - self._moments[0]

    def _place(self, ms: int) -> float:
        return _interpolate(ms, self._moments, self._places)


def _interpolate(value: float, source: Sequence[float], target: Sequence[float]) -> float:
    after = bisect_right(source, value, 1, len(source) - 1)
    share = (value - source[after - 1]) / (source[after] - source[after - 1])
    return target[after - 1] + min(max(share, 0), 1) * (target[after] - target[after - 1])


class Timeline:
    def __init__(self, transaction: pb.Transaction, now: int) -> None:
        self._start_ms = milliseconds(transaction.start_time)
        last_ms = milliseconds(transaction.history[-1].time)
        end_ms = last_ms if transaction.HasField("finish_time") else max(now, last_ms)
        moments = {self._start_ms, end_ms, *(milliseconds(e.time) for e in transaction.history)}
        self.axis = Axis(sorted(ms for ms in moments if ms >= self._start_ms))
        # By step.
        self.bars: defaultdict[str, list[Bar]] = defaultdict(list)
        self.marks: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)
        self._read_history(transaction)
        for step in transaction.steps:
            if step.HasField("activity"):
                since_ms = milliseconds(step.activity.start_time)
                bar = Bar(PHASES[step.activity.phase], since_ms, end_ms, is_open=True)
                self.bars[step.name].append(bar)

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
