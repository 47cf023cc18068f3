"""How soon another node finishes the transactions of one that is killed, or told to stop."""

import os
import signal
import time
from collections.abc import Callable

from benchmarks.bounds.load import Load, connect
from benchmarks.bounds.rig import Figure, Rig, Slow, saga, until

TRANSACTIONS = 1000
ROUNDS = 2
_UNFINISHED = "SELECT count(*) FROM amends_transactions WHERE finished_ms IS NULL"
_LEASE = """
    SELECT lease_ms FROM amends_nodes
    WHERE id = (SELECT max(holder) FROM amends_transactions)"""


async def measure(new_rig: Callable[[], Rig]) -> list[Figure]:
    figures = []
    async with new_rig() as rig:
        participant = Slow(0)
        await rig.serve("held", participant)
        await rig.start_node()
        for number, target in ((signal.SIGKILL, 5), (signal.SIGTERM, 1)):
            worst = max([await _lose_a_node(rig, participant, number) for _ in range(ROUNDS)])
            what = f"{number.name} until another node has finished all {TRANSACTIONS:,} it held"
            figures.append(Figure(what, f"{worst:.2f} s", f"{target} s", worst <= target))
    return figures


async def _lose_a_node(rig: Rig, participant: Slow, number: signal.Signals) -> float:
    node = await rig.start_node()
    # This node's calls fill its limit on commands in flight, and never end.
    participant.seconds = 3600
    async with connect(node.address) as channel:
        await Load(channel, saga("held"), waits=False).send(TRANSACTIONS)
    # The worst moment to die is just after renewing the lease. The second renewal also leaves
    # time for every call to arrive.
    for _ in range(2):
        lease = rig.value(_LEASE)
        await until(lambda lease=lease: rig.value(_LEASE) != lease)  # type: ignore[misc]
    if rig.value(_UNFINISHED) != TRANSACTIONS:
        raise RuntimeError("Some transactions were refused, or finished too early.")
    participant.seconds = 0
    began = time.monotonic()
    os.kill(node.process.pid, number)
    await until(lambda: not rig.value(_UNFINISHED))
    return time.monotonic() - began
