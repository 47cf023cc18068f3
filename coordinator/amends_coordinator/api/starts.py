"""Gathers the results of a batch of calls into as few messages as their timing allows."""

import asyncio
from collections import deque
from typing import Any

from amends._shared.batching import take_batch
from amends.v1 import coordinator_pb2 as api
from amends_coordinator.api.statuses import code_number, short_message
from amends_coordinator.core.errors import Rejected
from amends_coordinator.runtime.waiters import Result


class BatchResults:
    def __init__(self, count: int) -> None:
        self.remaining = count
        self._ready: deque[tuple[int, Result]] = deque()
        self._has_ready = asyncio.Event()

    def add(self, index: int, result: Result) -> None:
        if not self._ready:
            self._has_ready.set()
        self._ready.append((index, result))

    async def take(self, into: Any) -> None:
        """Add the next results to that repeated field."""
        if not self._ready:
            self._has_ready.clear()
            await self._has_ready.wait()
        add = into.add
        # Many starts can share one rejection.
        errors: dict[Rejected, api.StartError] = {}
        for index, result in take_batch(self._ready, _size):
            self.remaining -= 1
            if isinstance(result, Rejected):
                if result not in errors:
                    errors[result] = api.StartError(
                        code=code_number(result),
                        reason=result.reason.value,
                        message=short_message(result),
                    )
                add(index=index, error=errors[result])
            else:
                add(index=index).transaction.MergeFromString(result)


def _size(item: tuple[int, Result]) -> int:
    return 0 if isinstance(item[1], Rejected) else len(item[1])
