"""Finding and deleting finished transactions, in small batches along an index."""

from collections.abc import Collection

import sqlalchemy as sa

from amends_coordinator.core.records import Record
from amends_coordinator.store.log import Log
from amends_coordinator.store.tables import transactions

_t = transactions.c


def expired(log: Log, before_ms: int, limit: int) -> list[Record]:
    query = sa.select(_t.id).where(_t.retained_ms < before_ms).order_by(_t.retained_ms).limit(limit)
    found = log.load([row.id for row in log.read(query)])
    return [record for record in found.values() if record and record.row.finished_ms]


def delete(log: Log, ids: Collection[str], before_ms: int) -> None:
    # An id can be in use again, if another node deleted its first transaction meanwhile.
    is_expired = sa.func.coalesce(_t.retained_ms, before_ms) < before_ms
    log.change(sa.delete(transactions).where(_t.id.in_(ids), is_expired))


def put_off(log: Log, ids: Collection[str], retained_ms: int) -> None:
    is_finished = _t.finished_ms.is_not(None)
    log.change(
        sa.update(transactions).where(_t.id.in_(ids), is_finished).values(retained_ms=retained_ms)
    )
