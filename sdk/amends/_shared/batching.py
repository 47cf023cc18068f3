"""Queues of work, and the batches that are taken from them."""

from collections import deque
from collections.abc import Callable
from typing import TypeVar

from amends._shared.limits import BATCH_BYTES, MAX_BATCH_ITEMS

T = TypeVar("T")

_PASSES_PER_TURN = 8


class Line(deque[T]):
    """A queue in which work that is under way goes before new work, but cannot starve it.

    A transaction that has begun holds locks and needs its progress saved. One that has not yet
    begun waits for nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        # How many at the end may still be passed, unless they have been taken meanwhile.
        self._passable = 0
        self._passes = 0

    def join(self, item: T, is_under_way: bool) -> None:
        passable = min(self._passable, len(self))
        if not is_under_way:
            self.append(item)
            passable += 1
        elif passable:
            self.insert(-passable, item)
            self._passes += 1
            if self._passes % _PASSES_PER_TURN == 0:
                passable -= 1
        else:
            self.append(item)
        self._passable = passable


def take_batch(
    queue: deque[T],
    size_of: Callable[[T], int],
    max_items: int = MAX_BATCH_ITEMS,
    max_bytes: int = BATCH_BYTES,
) -> list[T]:
    """Remove the next batch from the queue. An item over `max_bytes` makes a batch alone."""
    batch: list[T] = []
    total = 0
    while queue and len(batch) < max_items:
        total += size_of(queue[0])
        if batch and total > max_bytes:
            break
        batch.append(queue.popleft())
    return batch
