"""Batches grow with load: take whatever has queued up, and never wait on a timer."""

from collections import deque
from collections.abc import Callable
from typing import TypeVar

from amends._shared.limits import BATCH_BYTES, MAX_BATCH_ITEMS

T = TypeVar("T")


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
