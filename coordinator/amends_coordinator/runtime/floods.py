"""C7. Keeps a flood of calls from queueing inside gRPC, where nothing can see or refuse them.

gRPC hands over one new call for every few turns of the event loop. On a node that is short of
CPU the turns are long, so it takes calls only as fast as it finishes them, reaches no limit, and
leaves the rest to wait for ever longer. An idle moment proves that no call is waiting. When there
has been none for a while, the node holds its saves and commands back: the turns get short, and
the waiting calls come in, to be queued or refused.
"""

import asyncio
import time
from collections.abc import Callable

from amends_coordinator.runtime.desk import Desk
from amends_coordinator.runtime.driver import Driver

WATCH_SECONDS = 0.5
# However great the flood, transactions get the first of these for each of the second.
_WORK_SECONDS = 0.1
_INTAKE_SECONDS = 0.1
# The node is idle if it uses less than a quarter of a nap this long.
_NAP_SECONDS = 0.002
# Fewer in one round, such as those for one slow participant, do not pay for holding all back.
_FLOOD_REFUSALS = 128


async def let_callers_in(driver: Driver, desk: Desk) -> bool:
    """Say whether there is a flood, which needs this again at once."""
    refusals = desk.refusals
    if desk.is_flooded:
        await asyncio.sleep(_WORK_SECONDS)
    # By the whole process's time, since the loop also waits while a save holds the GIL.
    elif not driver.holds or await _idles_within(_WORK_SECONDS, time.process_time):
        return False
    desk.is_flooded = True
    driver.hold_back(True)
    try:
        await _idles_within(_INTAKE_SECONDS, time.thread_time)
    finally:
        driver.hold_back(False)
    desk.is_flooded = desk.refusals - refusals >= _FLOOD_REFUSALS
    return desk.is_flooded


async def _idles_within(seconds: float, cpu_seconds: Callable[[], float]) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        used = cpu_seconds()
        await asyncio.sleep(_NAP_SECONDS)
        if cpu_seconds() - used < _NAP_SECONDS / 4:
            return True
    return False
