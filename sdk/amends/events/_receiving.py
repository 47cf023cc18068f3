"""Feeds an inbox from the broker, and hands its rows to a few workers."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import suppress

from amends.events._applying import Applier, read_event
from amends.events._broker import BrokerLink, Message
from amends.events._event import Event, Malformed
from amends.events._queue import Row
from amends.events._running import Pace, Runtime, explain

logger = logging.getLogger("amends.events")

# Rows that a relay holds for each of its workers.
_ROWS_PER_WORKER = 16


class Receiver:
    def __init__(
        self, runtime: Runtime, applier: Applier, pace: Pace, lease_ms: int, workers: int
    ) -> None:
        self._runtime = runtime
        self._applier = applier
        self._pace = pace
        self._lease_ms = lease_ms
        self._workers = asyncio.Semaphore(workers)
        self._capacity = workers * _ROWS_PER_WORKER
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._last_of_saga: dict[str, asyncio.Task[None]] = {}
        self._not_begun: list[str] = []
        # While the handlers are behind, the backlog stays at the broker and out of the table.
        self._caught_up = asyncio.Event()

    async def listen(self, link: BrokerLink, service: str, type: str) -> None:
        """Store the events of one type, until cancelled."""
        batches: AsyncGenerator[list[Message], None] | None = None

        async def turn() -> None:
            nonlocal batches
            batches = batches or link.receive(service, type)
            try:
                # An empty batch lets the last one be acknowledged before we wait for room.
                if batch := await anext(batches):
                    await self._runtime.in_database(self._applier.store, batch)
                    if len(batch) > 1:  # A sign of a backlog: take no more until there is room.
                        self._caught_up.clear()
                    self._pace.wake()
                elif not self._runtime.stopping.is_set():
                    await self._caught_up.wait()
            except BaseException:
                failed, batches = batches, None
                await failed.aclose()
                raise

        try:
            await self._runtime.repeat(f"receive {type}", turn)
        finally:
            if batches is not None:
                await batches.aclose()

    async def turn(self) -> None:
        room = self._capacity - len(self._tasks)
        if room < self._capacity // 2:
            await asyncio.wait(self._tasks.values(), return_when=asyncio.FIRST_COMPLETED)
            return
        claim = self._applier.queue.claim
        rows = await self._runtime.in_database(claim, room, self._lease_ms, set(self._tasks))
        for row in rows:
            self._begin(row)
        if rows:
            self._caught_up.clear()
        else:
            self._caught_up.set()
            await self._pace.wait()

    async def finish(self) -> None:
        """Let the running handlers end, and give the other rows back."""
        await asyncio.gather(*self._tasks.values())
        if self._not_begun:
            with suppress(Exception):  # Their leases run out.
                await self._runtime.in_database(self._applier.release, sorted(self._not_begun))

    def _begin(self, row: Row) -> None:
        event = read_event(row)
        saga = event.saga if isinstance(event, Event) else None
        # One at a time for a saga, or its events would fill the workers with waits for one lock.
        previous = None if saga is None else self._last_of_saga.get(saga)
        task = self._tasks[row.id] = asyncio.create_task(self._work(row, event, previous))
        if saga is not None:
            self._last_of_saga[saga] = task

        def forget(_: object) -> None:
            del self._tasks[row.id]
            if saga is not None and self._last_of_saga.get(saga) is task:
                del self._last_of_saga[saga]
            # It may have freed an event that was held.
            self._pace.wake()

        task.add_done_callback(forget)

    async def _work(
        self, row: Row, event: Event | Malformed, previous: asyncio.Task[None] | None
    ) -> None:
        if previous is not None:
            await previous
        async with self._workers:
            try:
                if self._runtime.stopping.is_set():
                    self._not_begun.append(row.id)
                elif isinstance(event, Malformed):
                    await self._runtime.in_database(self._applier.give_up, row, str(event))
                else:
                    await self._runtime.in_database(self._applier.apply, event)
            except Exception as error:
                logger.warning("%s %s waits for its lease. %s", row.subject, row.id, explain(error))
