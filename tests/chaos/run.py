"""One chaos run: traffic and faults together, then quiet until everything has finished."""

import asyncio
import time
from contextlib import suppress

from tests.chaos.faults import Saboteur, schedule
from tests.chaos.transfers import PATIENCE, Callers
from tests.support.waiting import wait_until

_UNFINISHED = "SELECT id FROM amends_transactions WHERE finished_ms IS NULL LIMIT 1"


async def run(world, *, seed, transfers, faults, callers, longest_fault, seconds, say=print):
    """Give the transfers that were made, which are at least as many as asked, and the faults."""
    saboteur, rounds = Saboteur(world), schedule(seed, faults, longest_fault)
    began = time.monotonic()
    try:
        async with (
            asyncio.timeout(seconds),
            Callers(world.addresses, seed) as traffic,
            asyncio.TaskGroup() as workers,
        ):
            await traffic.spread()
            for _ in range(callers):
                workers.create_task(traffic.work())
            share = transfers / (len(rounds) + 1)
            for number, together in enumerate(rounds, 1):
                await _reach(traffic, number * share)
                progress = f"{time.monotonic() - began:5.0f} s {len(traffic.transfers):7,}"
                say(f"{progress} transfers: {', '.join(map(str, together))}")
                await asyncio.to_thread(saboteur.inflict, together)
                await traffic.spread()
            await _reach(traffic, transfers)
            traffic.is_open = False
    finally:
        # asyncio.run then waits for the saboteur's thread, which thaws what it froze.
        saboteur.stopping.set()
    # Nothing prods a transaction from here on. The audit names those that do not finish.
    with suppress(AssertionError):
        wait_until(lambda: not world.query("log", _UNFINISHED), timeout=PATIENCE.total_seconds())
    return traffic.transfers, saboteur.done


async def _reach(traffic, count):
    """Wait for some new transfers too, so that every fault meets traffic."""
    count = max(count, len(traffic.transfers) + 20)
    while len(traffic.transfers) < count:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
