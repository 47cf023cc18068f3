"""The last hour of this node's counts, for the overview. The log has too many rows to count."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from amends_coordinator.monitoring.histogram import TRANSACTION_BOUNDS_MS, quantile_ms
from amends_coordinator.monitoring.tally import Tally

SAMPLE_SECONDS = 5
BARS = 60
# In samples a bar.
WINDOWS = {"5 min": 1, "15 min": 3, "1 hour": 12}
_SAMPLE_MS = SAMPLE_SECONDS * 1000


class Counts(NamedTuple):
    started: int = 0
    committed: int = 0
    aborted: int = 0
    # Finished transactions, by their duration.
    buckets: Sequence[int] = (0,) * (len(TRANSACTION_BOUNDS_MS) + 1)

    def since(self, earlier: "Counts") -> "Counts":
        return Counts(
            self.started - earlier.started,
            self.committed - earlier.committed,
            self.aborted - earlier.aborted,
            [now - then for now, then in zip(self.buckets, earlier.buckets, strict=True)],
        )

    @property
    def finished(self) -> int:
        return self.committed + self.aborted

    def duration_ms(self, share: float) -> float | None:
        return quantile_ms(TRANSACTION_BOUNDS_MS, self.buckets, share)


class _Sample(NamedTuple):
    """The counts since the node started."""

    ms: int
    plans: dict[str, Counts]
    total: Counts


class Trend(NamedTuple):
    seconds: float
    bar_seconds: int
    total: Counts
    # The busiest first.
    plans: list[tuple[str, Counts]]
    # The oldest first. The last is still filling.
    bars: list[Counts]


class Trends:
    def __init__(self, tally: Tally, clock: Callable[[], int]) -> None:
        self._tally = tally
        self._clock = clock
        self._samples = deque([_Sample(clock(), {}, Counts())], BARS * max(WINDOWS.values()) + 1)

    async def sample(self) -> None:
        """Call it more often than SAMPLE_SECONDS. It takes one as each period begins."""
        if self._clock() // _SAMPLE_MS != self._samples[-1].ms // _SAMPLE_MS:
            self._samples.append(self._take())

    def over(self, window: str) -> Trend:
        now, bar_ms = self._take(), WINDOWS[window] * _SAMPLE_MS
        first_bar = now.ms // bar_ms - BARS + 1
        # The earliest sample of each bar is its left edge.
        edges = {each.ms // bar_ms: each for each in reversed(self._samples)}
        starts = [now]
        for bar in reversed(range(first_bar, first_bar + BARS)):
            starts.append(edges.get(bar, starts[-1]))
        starts.reverse()
        then = starts[0]
        plans = [(name, c.since(then.plans.get(name, Counts()))) for name, c in now.plans.items()]
        return Trend(
            seconds=max((now.ms - then.ms) / 1000, 1),
            bar_seconds=bar_ms // 1000,
            total=now.total.since(then.total),
            plans=sorted(
                ((name, counts) for name, counts in plans if counts.started or counts.finished),
                key=lambda plan: -plan[1].started,
            ),
            bars=[right.total.since(left.total) for left, right in pairwise(starts)],
        )

    def _take(self) -> _Sample:
        plans, last = {}, self._samples[-1].plans
        for name, plan in self._tally.plans.items():
            committed, aborted = plan.committed.counts, plan.aborted.counts
            buckets = tuple(map(sum, zip(committed, aborted, strict=True)))
            counts = Counts(plan.started, sum(committed), sum(aborted), buckets)
            # An idle plan shares its counts with earlier samples.
            plans[name] = last[name] if last.get(name) == counts else counts
        started, done, undone, each_buckets = zip(Counts(), *plans.values(), strict=True)
        all_buckets = tuple(map(sum, zip(*each_buckets, strict=True)))
        total = Counts(sum(started), sum(done), sum(undone), all_buckets)
        return _Sample(self._clock(), plans, total)
