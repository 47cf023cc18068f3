"""What a relay's loops share: a way to the database, a pace, and a way through outages."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from sqlalchemy.exc import StatementError
from sqlalchemy.util import greenlet_spawn

from amends._shared.text import one_line
from amends.participant.database import Database
from amends.participant.errors import describe, is_transient

T = TypeVar("T")
logger = logging.getLogger("amends.events")

_FIRST_POLL_SECONDS = 0.001
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1.0


def explain(error: BaseException) -> str:
    """For a failure outside any handler. Only a database's errors may quote a payload."""
    if isinstance(error, StatementError):
        return describe(error).message
    return one_line(f"{type(error).__name__}: {error}".rstrip(": "))


class Pace:
    """When to look at a table again: soon after a sign of life, then ever less often.

    A write is a sign that a commit is near. That works for any session, with no hook in it, and
    costs the writer nothing like the server-wide lock of PostgreSQL's NOTIFY.
    """

    def __init__(self, idle_seconds: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._idle_seconds = idle_seconds
        self._seconds = idle_seconds
        self._woken = asyncio.Event()
        self._nudged = False

    def nudge(self) -> None:
        """From any thread: a row is about to commit."""
        if not self._nudged:
            self._nudged = True
            with suppress(RuntimeError):  # The relay has just stopped.
                self._loop.call_soon_threadsafe(self.wake)

    def wake(self) -> None:
        self._woken.set()

    def quicken(self) -> None:
        self._seconds = _FIRST_POLL_SECONDS

    async def wait(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(min(self._seconds, self._idle_seconds)):
                await self._woken.wait()
        if self._woken.is_set():
            self._woken.clear()
            self._nudged = False
            self.quicken()
        else:
            self._seconds = min(self._seconds * 2, self._idle_seconds)


class Runtime:
    """The threads and the stop signal of one run of a relay."""

    def __init__(self, service: str, database: Database, threads: int) -> None:
        self.stopping = asyncio.Event()
        self._service = service
        self._is_async = database.is_async
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix=f"amends-relay-{service}")
        self._under_way: set[asyncio.Future[Any]] = set()

    def in_thread(self, work: Callable[..., T], *arguments: Any) -> Awaitable[T]:
        loop = asyncio.get_running_loop()
        return self._to_its_end(loop.run_in_executor(self._threads, work, *arguments))

    def in_database(self, work: Callable[..., T], *arguments: Any) -> Awaitable[T]:
        """Run blocking code: on a thread, or for an async engine in SQLAlchemy's bridge."""
        if not self._is_async:
            return self.in_thread(work, *arguments)
        return self._to_its_end(asyncio.create_task(greenlet_spawn(work, *arguments)))

    async def repeat(self, job: str, turn: Callable[[], Awaitable[None]]) -> None:
        """Take turns until the relay stops. An outage is logged once, and so is its end."""
        pause, told = _FIRST_PAUSE_SECONDS, ""
        while not self.stopping.is_set():
            try:
                await turn()
            except Exception as error:
                reason = explain(error)
                is_race = is_transient(error) and pause < _LONGEST_PAUSE_SECONDS
                if reason != told and not is_race:
                    logger.warning("%s cannot %s, and keeps trying. %s", self._service, job, reason)
                    told = reason
                await self.sleep(pause)
                pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
            else:
                if told:
                    logger.info("%s can %s again.", self._service, job)
                pause, told = _FIRST_PAUSE_SECONDS, ""

    async def sleep(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.stopping.wait()

    async def close(self) -> None:
        await asyncio.gather(*self._under_way, return_exceptions=True)
        self._threads.shutdown()

    def _to_its_end(self, work: asyncio.Future[T]) -> Awaitable[T]:
        """Cancelling the caller must not cut a database transaction in two."""
        self._under_way.add(work)
        work.add_done_callback(self._under_way.discard)
        return asyncio.shield(work)
