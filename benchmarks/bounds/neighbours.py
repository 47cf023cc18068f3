"""What a dead or a slow participant costs the transactions that do not use it.

Those run as fast as they can. Beside them, a steady stream of sagas goes to the neighbour, on top
of a backlog that fills its queue. The baseline has the same stream, to a healthy neighbour.
"""

import asyncio
import statistics
from collections.abc import Callable

from benchmarks.bounds.load import Load, connect, meanwhile
from benchmarks.bounds.rig import Figure, Rig, Slow, saga
from benchmarks.processes import cpu_seconds

NEIGHBOUR_PER_SECOND = 200
SLOW_SECONDS = 5
ROUNDS = 3
_BACKLOG = 2500
_WARM_SECONDS = 1.5
_SECONDS = 5


async def measure(new_rig: Callable[[], Rig]) -> list[Figure]:
    rounds: dict[str, list[tuple[float, float]]] = {"healthy": [], "dead": [], "slow": []}
    for _ in range(ROUNDS):
        for kind, measured in rounds.items():
            async with new_rig() as rig:
                measured.append(await _run_beside(rig, kind))
    figures, baseline = [], 0.0
    for kind, measured in rounds.items():
        rate, cpu = map(statistics.median, zip(*measured, strict=True))
        what = f"Throughput beside a {kind} participant, and the node's CPU a saga"
        text = f"{rate:,.0f} a second, {cpu * 1e6:.0f} us"
        if kind == "healthy":
            baseline = rate
            figures.append(Figure(what, text))
        else:
            change = rate / baseline - 1
            figures.append(Figure(what, f"{text}; {change:+.0%}", "-10%", change > -0.1))
    return figures


async def _run_beside(rig: Rig, kind: str) -> tuple[float, float]:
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
            before = cpu_seconds(node.process.pid)
            rate = await others.rate(_SECONDS)
            return rate, (cpu_seconds(node.process.pid) - before) / (rate * _SECONDS)
