"""What a dead or a slow participant costs the transactions that do not use it.

Those run as fast as they can. Beside them, a steady stream of sagas goes to the neighbour, on top
of a backlog that fills its queue. The baseline has the same stream, to a healthy neighbour.
"""

import asyncio
import statistics
from collections.abc import Callable

from benchmarks.bounds.load import Load, connect, meanwhile
from benchmarks.bounds.rig import Figure, Rig, Slow, saga

NEIGHBOUR_PER_SECOND = 200
SLOW_SECONDS = 5
ROUNDS = 3
_BACKLOG = 2500
_WARM_SECONDS = 1.5
_SECONDS = 5


async def measure(new_rig: Callable[[], Rig]) -> list[Figure]:
    rates: dict[str, list[float]] = {"healthy": [], "dead": [], "slow": []}
    for _ in range(ROUNDS):
        for kind, measured in rates.items():
            async with new_rig() as rig:
                measured.append(await _rate_beside(rig, kind))
    baseline, *others = map(statistics.median, rates.values())
    figures = [Figure("Throughput beside a healthy participant", f"{baseline:,.0f} a second")]
    for kind, rate in zip(("a dead one", f"one that takes {SLOW_SECONDS} s"), others, strict=True):
        change = rate / baseline - 1
        text = f"{rate:,.0f} a second, {change:+.0%}"
        figures.append(Figure(f"Throughput beside {kind}", text, "-10%", change > -0.1))
    return figures


async def _rate_beside(rig: Rig, kind: str) -> float:
    server = await rig.serve("neighbour", Slow(SLOW_SECONDS if kind == "slow" else 0))
    if kind == "dead":
        await server.stop(None)
    node = await rig.start_node()
    async with connect(node.address) as channel:
        others = Load(channel, saga("quick", "quick", "quick"), waits=True)
        users = Load(channel, saga("neighbour", "quick", "quick"), waits=False)
        await users.send(_BACKLOG)
        async with meanwhile(others.saturate(), users.offer(NEIGHBOUR_PER_SECOND)):
            await asyncio.sleep(_WARM_SECONDS)
            return await others.rate(_SECONDS)
