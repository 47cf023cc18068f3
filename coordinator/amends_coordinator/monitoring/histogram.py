"""Durations, counted in fixed buckets."""

from bisect import bisect_left
from collections.abc import Sequence

_SECOND, _MINUTE, _HOUR = 1000, 60_000, 3_600_000
_SHORT_MS = (1, 2.5, 5, 10, 25, 50, 100, 250, 500, _SECOND, 2.5 * _SECOND, 5 * _SECOND)
CALL_BOUNDS_MS = (*_SHORT_MS, 10 * _SECOND, 30 * _SECOND)
TRANSACTION_BOUNDS_MS = (*CALL_BOUNDS_MS[2:], _MINUTE, 5 * _MINUTE, 15 * _MINUTE, _HOUR, 24 * _HOUR)


class Histogram:
    """Each bucket includes its upper bound, and the last one has none."""

    __slots__ = ("bounds_ms", "counts", "sum_ms")

    def __init__(self, bounds_ms: Sequence[float]) -> None:
        self.bounds_ms = bounds_ms
        self.counts = [0] * (len(bounds_ms) + 1)
        self.sum_ms = 0.0

    def add(self, ms: float) -> None:
        self.counts[bisect_left(self.bounds_ms, ms)] += 1
        # A clock can step back, and a sum that fell would read as a restart.
        if ms > 0:
            self.sum_ms += ms


def quantile_ms(bounds_ms: Sequence[float], counts: Sequence[int], share: float) -> float | None:
    """An estimate, which takes each bucket's members to be evenly spread."""
    rank = share * sum(counts)
    if not rank:
        return None
    for lower, upper, count in zip((0, *bounds_ms), bounds_ms, counts, strict=False):
        if rank <= count:
            return lower + (upper - lower) * rank / count
        rank -= count
    return bounds_ms[-1]
