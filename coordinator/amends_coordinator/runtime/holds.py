"""A transaction that this node has in memory and drives."""

from asyncio import TimerHandle
from dataclasses import dataclass

from opentelemetry.trace import Span

from amends_coordinator.core.machine import Transaction
from amends_coordinator.core.steps import Activity


@dataclass(slots=True, eq=False, repr=False)
class Hold:
    tx: Transaction
    # When a caller last asked for a change.
    touched_ms: int
    # False once it has finished, been parked, or been lost to another node.
    is_live: bool = True
    is_queued: bool = False
    # The save that is queued or under way gives the transaction back to the log.
    is_parking: bool = False
    # When its oldest unsaved progress was first noticed.
    dirty_ms: int = 0
    saved_stuck_ms: int = 0
    # What it counts toward the node's limit on memory.
    size_bytes: int = 0
    timer: TimerHandle | None = None
    timer_ms: int = 0
    span: Span | None = None
    # The steps of others that wait for it to end.
    followers: "dict[Activity, Hold] | None" = None
