"""Finding and deleting finished transactions, in small batches along an index."""

from collections.abc import Collection

import sqlalchemy as sa

from amends_coordinator.core.records import Record, Row
from amends_coordinator.store.log import ALL_ROWS, Log
from amends_coordinator.store.tables import transactions

_t = transactions.c


def expired(log: Log, before_ms: int, limit: int) -> list[Record]:
    query = ALL_ROWS.where(_t.retained_ms < before_ms).order_by(_t.retained_ms).limit(limit)
    rows = [Row._make(row) for row in log.read(query)]
    # Most rows hold their whole journal.
    records = [Record(row, row.tail) for row in rows if not row.part_count]
    records += filter(None, log.load([row.id for row in rows if row.part_count]).values())
    return [record for record in records if record.row.finished_ms]


def delete(log: Log, ids: Collection[str], before_ms: int) -> None:
    # An id can be in use again, if another node deleted its first transaction meanwhile.
    is_expired = sa.func.coalesce(_t.retained_ms, before_ms) < before_ms
    log.change(sa.delete(transactions).where(log.backend.among_ids, is_expired), ids=list(ids))


def put_off(log: Log, ids: Collection[str], retained_ms: int) -> None:
    finished = sa.update(transactions).where(log.backend.among_ids, _t.finished_ms.is_not(None))
    log.change(finished.values(retained_ms=retained_ms), ids=list(ids))
