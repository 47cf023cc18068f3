"""Group commit: whatever queued up during one write of the log goes into the next."""

import asyncio
import logging
import random
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from amends._shared.batching import take_batch
from amends._shared.limits import MIB
from amends_coordinator.core.records import Save
from amends_coordinator.runtime.holds import Hold
from amends_coordinator.runtime.listener import Listener
from amends_coordinator.runtime.saver import Saver
from amends_coordinator.runtime.tasks import Tasks
from amends_coordinator.runtime.threads import LogUnavailable
from amends_coordinator.runtime.waiters import Result, Waiter
from amends_coordinator.store.log import Log

logger = logging.getLogger("amends")

# More would gain nothing, and leave the node idle while all that it holds is being written.
_MAX_SAVES = 256
_MAX_BYTES = 8 * MIB
# A second write at once pays only where the first is slow, or many are waiting.
_WORTH_A_LANE = 32
# Callers ride out a shorter outage without hearing of it.
_QUIET_OUTAGE_SECONDS = 2.0


class Write(NamedTuple):
    hold: Hold
    save: Save
    # What to tell each waiter if this save lands.
    results: list[tuple[Waiter, Result | None]]


class Writer:
    def __init__(
        self,
        log: Log,
        tasks: Tasks,
        listener: Listener,
        begin: Callable[[list[Hold]], list[Write]],
        end: Callable[[list[Write], set[str]], None],
        patience_ms: Callable[[Hold], int],
    ) -> None:
        self._log = log
        self._tasks = tasks
        self._listener = listener
        self._begin = begin
        self._end = end
        self._saver = Saver(log)
        self._queue: deque[Hold] = deque()
        self._lanes = 0
        self._patience_ms = patience_ms
        self._is_due = False
        self._gathering: asyncio.TimerHandle | None = None
        self.outage: LogUnavailable | None = None
        # Cleared for a moment during a flood of calls.
        self.may_write = asyncio.Event()
        self.may_write.set()

    @property
    def backlog(self) -> int:
        return len(self._queue)

    def enqueue(self, hold: Hold) -> None:
        hold.is_queued = True
        self._queue.append(hold)
        if self._is_due or not (patience_ms := self._patience_ms(hold)):
            self._write_soon()
        elif not self._gathering:
            loop = asyncio.get_running_loop()
            self._gathering = loop.call_later(patience_ms / 1000, self._write_soon)

    def close(self) -> None:
        if self._gathering:
            self._gathering.cancel()
        self._saver.close()

    def _write_soon(self) -> None:
        self._is_due = True
        if self._gathering:
            self._gathering.cancel()
            self._gathering = None
        if self._lanes < self._log.backend.lanes and len(self._queue) > self._lanes * _WORTH_A_LANE:
            self._lanes += 1
            self._tasks.spawn(self._drain())

    async def _drain(self) -> None:
        while self._is_due:
            await self.may_write.wait()
            holds = take_batch(self._queue, _size, _MAX_SAVES, _MAX_BYTES)
            self._is_due = bool(self._queue)
            if writes := self._begin(holds):
                self._end(writes, await self._write([write.save for write in writes]))
        self._lanes -= 1

    async def _write(self, saves: list[Save]) -> set[str]:
        token, began, pause = random.getrandbits(63), time.monotonic(), 0.01
        while True:
            try:
                lost = await self._saver.write(saves, token)
            except LogUnavailable as error:
                # The commit may have landed, or may yet. Only repeating it settles that.
                if time.monotonic() - began > _QUIET_OUTAGE_SECONDS and not self.outage:
                    logger.error("Saves are failing. %s", error)
                    self.outage = error
                await asyncio.sleep(pause)
                pause = min(2 * pause, 0.25)
                continue
            if self.outage:
                logger.warning("Saves work again.")
                self.outage = None
            self._listener.wrote(len(saves), time.monotonic() - began)
            return lost


def _size(hold: Hold) -> int:
    tx = hold.tx
    size = sum(map(len, tx.unsaved)) + len(tx.tail)
    for activity in tx.active.values():
        if activity.reason:
            kept = (activity.progress, activity.verdict)
            size += len(activity.last_error) + sum(each.ByteSize() for each in kept if each)
    return size
