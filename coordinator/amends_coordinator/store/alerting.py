"""Which stuck transactions nobody has been told of. The log remembers, so any node can go on."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from amends_coordinator.store.log import Log
from amends_coordinator.store.tables import transactions

_t = transactions.c
# Each statement holds its rows' locks, which saves may be waiting for.
_IDS_PER_UPDATE = 200


class Stuck(NamedTuple):
    id: str
    name: str
    participant: str
    action: str
    phase: int
    last_error: str
    stuck_ms: int


def unannounced(log: Log, limit: int) -> list[Stuck]:
    """Oldest first. One that got free and became stuck again counts anew."""
    query = (
        sa.select(*(_t[name] for name in Stuck._fields))
        .where(_t.stuck_ms.is_not(None), _t.alerted_ms.is_distinct_from(_t.stuck_ms))
        .order_by(_t.uid)
        .limit(limit)
    )
    return [Stuck._make(row) for row in log.read(query)]


def mark_announced(log: Log, announced: Sequence[Stuck]) -> None:
    # In the order in which saves take their locks.
    ordered = sorted(announced)
    for first in range(0, len(ordered), _IDS_PER_UPDATE):
        times = {each.id: each.stuck_ms for each in ordered[first : first + _IDS_PER_UPDATE]}
        as_read = sa.case(times, value=_t.id)
        log.change(sa.update(transactions).where(_t.id.in_(times)).values(alerted_ms=as_read))
