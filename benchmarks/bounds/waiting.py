"""A node that restarts on a log with a million waiting transactions."""

import asyncio
import time
from collections.abc import Callable
from datetime import timedelta

from amends import AsyncClient
from benchmarks.bounds.rig import Figure, Rig, Slow, Undecided, saga, until
from benchmarks.filling import fill
from benchmarks.processes import resident_bytes

TRANSACTIONS = 1_000_000
_WATCH_SECONDS = 10
# A third each: asleep until tomorrow, overdue at the restart, and held up by a dead participant.
_KINDS = ("asleep", "overdue", "dead")
_PARKED = "SELECT count(*) FROM amends_transactions WHERE holder IS NULL"


async def measure(new_rig: Callable[[], Rig]) -> list[Figure]:
    async with new_rig() as rig:
        await rig.serve("asleep", Undecided(timedelta(days=1)))
        await rig.serve("overdue", Undecided(timedelta(seconds=5)))
        await (await rig.serve("dead", Slow(0))).stop(None)
        node = await rig.start_node()
        async with AsyncClient(node.address) as client:
            for kind in _KINDS:
                await client.start(saga("quick", kind, "quick"), id=kind)
        await until(lambda: rig.value(_PARKED) == len(_KINDS))
        node.process.kill()
        await asyncio.to_thread(fill, rig.log, _KINDS, TRANSACTIONS, age=timedelta(0))

        began = time.monotonic()
        node = await rig.start_node()
        async with AsyncClient(node.address) as client:
            (await client.run(saga("quick", "quick", "quick"))).raise_if_aborted()
            seconds, peak_mb = time.monotonic() - began, 0.0
            while time.monotonic() < began + seconds + _WATCH_SECONDS:
                (await client.run(saga("quick", "quick", "quick"))).raise_if_aborted()
                peak_mb = max(peak_mb, resident_bytes(node.process.pid) / 1e6)
                await asyncio.sleep(0.1)

    waiting = f"{TRANSACTIONS:,} waiting, a third of them overdue"
    return [
        Figure(f"{waiting}: restart until a saga commits", f"{seconds:.1f} s", "5 s", seconds <= 5),
        Figure(f"{waiting}: the node's peak memory", f"{peak_mb:.0f} MB", "300 MB", peak_mb < 300),
    ]
