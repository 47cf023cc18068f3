"""A node that is offered ten times what it can take."""

import asyncio
import itertools
from collections.abc import Callable

from benchmarks.bounds.load import Load, connect, meanwhile
from benchmarks.bounds.rig import Figure, Rig, saga
from benchmarks.processes import BenchmarkError, resident_bytes

FACTOR = 10
_WARM_SECONDS = 2
# Long enough to fill the node to its limit.
_FILL_SECONDS = 6
_SECONDS = 10


async def measure(new_rig: Callable[[], Rig]) -> list[Figure]:
    plan = saga("quick", "quick", "quick")
    async with new_rig() as rig:
        node = await rig.start_node()
        async with connect(node.address) as channel:
            steady, flood = Load(channel, plan, waits=True), Load(channel, plan, waits=True)
            async with meanwhile(steady.saturate()):
                await asyncio.sleep(_WARM_SECONDS)
                capacity = await steady.rate(_SECONDS / 2)
            async with meanwhile(flood.offer(FACTOR * capacity)):
                await asyncio.sleep(_FILL_SECONDS)
                flood.refusal_seconds.clear()
                kept = await flood.rate(_SECONDS)
                memory_mb = resident_bytes(node.process.pid) / 1e6

    if not flood.refusal_seconds:
        raise BenchmarkError("The node refused nothing.")
    median, slow = (1000 * _percentile(flood.refusal_seconds, share) for share in (0.5, 0.99))
    flooded = f"Offered {FACTOR * capacity:,.0f} a second"
    return [
        Figure("Capacity, in sagas of three empty steps", f"{capacity:,.0f} a second"),
        Figure(f"{flooded}: throughput", f"{kept:,.0f} a second, {kept / capacity:.0%}"),
        Figure(f"{flooded}: time to refuse, p50 and p99", f"{median:.0f} ms, {slow:.0f} ms"),
        Figure(f"{flooded}: the node's memory", f"{memory_mb:.0f} MB"),
    ]


def _percentile(counted: list[tuple[float, int]], share: float) -> float:
    values, counts = zip(*sorted(counted), strict=True)
    rank, totals = share * sum(counts), itertools.accumulate(counts)
    return float(next(value for value, total in zip(values, totals, strict=True) if total >= rank))
