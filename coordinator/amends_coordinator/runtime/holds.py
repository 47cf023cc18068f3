"""A transaction that this node has in memory and drives."""

from asyncio import TimerHandle

from opentelemetry.trace import Span

from amends_coordinator.core.machine import Transaction


class Hold:
    # False once it has finished, been parked, or been lost to another node.
    is_live = True
    is_queued = False
    # The save that is queued or under way gives the transaction back to the log.
    is_parking = False
    # When its oldest unsaved progress was first noticed.
    dirty_ms = 0
    saved_stuck_ms = 0
    # What it counts toward the node's limit on memory.
    size_bytes = 0
    timer: TimerHandle | None = None
    timer_ms = 0
    span: Span | None = None

    def __init__(self, tx: Transaction, now: int) -> None:
        self.tx = tx
        # When a caller last asked for a change.
        self.touched_ms = now
