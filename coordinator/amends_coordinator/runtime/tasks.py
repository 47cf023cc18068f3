"""Background tasks, none of which may die unseen."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from amends_coordinator.runtime.threads import LogUnavailable

logger = logging.getLogger("amends")


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()
        # Set by a bug. The node then stops, since the log is right and its memory may not be.
        self.crashed = asyncio.Event()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    def repeat(self, seconds: float, work: Callable[[], Awaitable[bool | None]]) -> None:
        """Work that returns True has more to do, and runs again without the pause."""
        self.spawn(self._repeat(seconds, work))

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    @staticmethod
    async def _repeat(seconds: float, work: Callable[[], Awaitable[bool | None]]) -> None:
        while True:
            try:
                has_more = await work()
            except LogUnavailable:
                # The writer and the heartbeat report an outage.
                has_more = False
            await asyncio.sleep(0 if has_more else seconds)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.critical("Stopping after an internal error.", exc_info=error)
            self.crashed.set()
