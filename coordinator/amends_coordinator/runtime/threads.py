"""Runs the log's blocking calls off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from sqlalchemy.exc import SQLAlchemyError

from amends_coordinator.core.errors import Reason, Rejected
from amends_coordinator.store.errors import cause

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class LogUnavailable(Rejected):
    def __init__(self, error: BaseException) -> None:
        super().__init__(
            Reason.LOG_UNAVAILABLE,
            f"The coordinator cannot use its database ({cause(error)}). Repeat the call.",
        )


class Threads:
    """Each kind of work has its own, so that slow lists cannot hold up saves or leases."""

    def __init__(self, name: str, count: int) -> None:
        self._pool = ThreadPoolExecutor(count, f"amends-{name}")

    async def run(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._pool, function, *arguments
            )
        except SQLAlchemyError as error:
            raise LogUnavailable(error) from None

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
