"""Takes up transactions from the log: those that are due, unblocked, or left by a dead node."""

import asyncio
import logging
import random

from amends_coordinator.core.records import DAMAGED
from amends_coordinator.runtime.desk import Desk
from amends_coordinator.runtime.driver import Driver
from amends_coordinator.runtime.threads import Threads
from amends_coordinator.store.log import Log

logger = logging.getLogger("amends")

SWEEP_SECONDS = 0.25
_PER_SWEEP = 500
_NAP_SECONDS = 0.02
_MAX_UNREADABLE = 1000


class Sweeper:
    def __init__(self, driver: Driver, desk: Desk, log: Log, threads: Threads) -> None:
        self.node_count = 1
        self._driver = driver
        self._desk = desk
        self._log = log
        self._threads = threads
        self._unreadable: set[str] = set()

    async def sweep(self) -> bool:
        """Say whether more are likely."""
        driver, desk = self._driver, self._desk
        # Past the limit on starts, so that a flood of them cannot starve work that has begun.
        room = min(desk.max_active * 5 // 4 + 1 - len(driver.holds), _PER_SWEEP)
        has_memory = driver.held_bytes < desk.max_active_bytes * 5 // 4
        if room <= 0 or not has_memory or driver.writer.outage or not desk.is_open:
            return False
        if driver.writer.backlog > _PER_SWEEP:
            await asyncio.sleep(_NAP_SECONDS)
            return True
        usable = {name: link.room for name, link in driver.links.items() if link.room}
        ids = await self._threads.run(self._find, usable, driver.clock(), room)
        held_count = sum(each in driver.holds for each in ids)
        ids = [each for each in ids if each not in driver.holds and each not in self._unreadable]
        if is_behind := held_count > _PER_SWEEP // 10:
            # The last takeovers are not saved yet, and hide those that come after them.
            await asyncio.sleep(_NAP_SECONDS)
        # Nodes that look at the same moment mostly choose differently.
        ids = random.sample(ids, room) if len(ids) > room else ids
        if not ids:
            return is_behind
        found = await self._threads.run(self._log.load, ids)
        now, taken = driver.clock(), 0
        for record in found.values():
            if not record or record.row.finished_ms or record.row.id in driver.holds:
                continue
            row = record.row
            if not desk.is_open or not (row.blocked_on or (row.due_ms and row.due_ms <= now)):
                continue
            try:
                driver.drive(driver.take_over(record, now), now)
                taken += 1
            except DAMAGED:
                logger.exception(
                    "Transaction %r is damaged in the log, and is left as it is.", row.id
                )
                if len(self._unreadable) < _MAX_UNREADABLE:
                    self._unreadable.add(row.id)
        return is_behind or taken > _PER_SWEEP // 10

    def _find(self, usable: dict[str, int], now: int, room: int) -> list[str]:
        window = room * self.node_count + len(self._unreadable)
        ids = self._log.due(self._driver.node_id, now, window)
        if usable:
            ids += self._log.blocked(usable, min(window, max(usable.values())))
        return list(dict.fromkeys(ids))
