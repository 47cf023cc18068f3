"""A node that is offered ten times what it can take."""

import asyncio
import itertools
import statistics
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.bounds.load import Load, connect, meanwhile
from benchmarks.bounds.rig import Figure, Rig, saga
from benchmarks.processes import BenchmarkError, resident_bytes

FACTOR = 10
ROUNDS = 5
_WARM_SECONDS = 1.5
# Long enough to fill the node to its limit.
_FILL_SECONDS = 3
_SECONDS = 4


class Round(NamedTuple):
    capacity: float
    kept: float
    memory_mb: float
    refusal_seconds: list[tuple[float, int]]


async def measure(new_rig: Callable[[], Rig]) -> list[Figure]:
    rounds = []
    for _ in range(ROUNDS):
        async with new_rig() as rig:
            rounds.append(await _run(rig))
    refusals = [refusal for each in rounds for refusal in each.refusal_seconds]
    median, slow = (1000 * _percentile(refusals, share) for share in (0.5, 0.99))
    capacity = statistics.median(each.capacity for each in rounds)
    shares = [each.kept / each.capacity for each in rounds]
    kept = f"{statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
    flooded = f"Offered {FACTOR} times that"
    return [
        Figure("Capacity, in sagas of three empty steps", f"{capacity:,.0f} a second"),
        Figure(f"{flooded}: the throughput that it keeps", kept),
        Figure(f"{flooded}: time to refuse, p50 and p99", f"{median:.0f} ms, {slow:.0f} ms"),
        Figure(f"{flooded}: the node's memory", f"{max(r.memory_mb for r in rounds):.0f} MB"),
    ]


async def _run(rig: Rig) -> Round:
    plan = saga("quick", "quick", "quick")
    node = await rig.start_node()
    async with connect(node.address) as channel:
        steady, flood = Load(channel, plan, waits=True), Load(channel, plan, waits=True)
        async with meanwhile(steady.saturate()):
            await asyncio.sleep(_WARM_SECONDS)
            capacity = await steady.rate(_SECONDS)
        async with meanwhile(flood.offer(FACTOR * capacity)):
            await asyncio.sleep(_FILL_SECONDS)
            flood.refusal_seconds.clear()
            kept = await flood.rate(_SECONDS)
            memory_mb = resident_bytes(node.process.pid) / 1e6
    if not flood.refusal_seconds:
        raise BenchmarkError("The node refused nothing.")
    return Round(capacity, kept, memory_mb, flood.refusal_seconds)


def _percentile(counted: list[tuple[float, int]], share: float) -> float:
    values, counts = zip(*sorted(counted), strict=True)
    rank, totals = share * sum(counts), itertools.accumulate(counts)
    return float(next(value for value, total in zip(values, totals, strict=True) if total >= rank))
