"""Finding and deleting finished transactions, in small batches along an index."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from amends_coordinator.store.log import Log
from amends_coordinator.store.tables import transactions

_t = transactions.c


class Expired(NamedTuple):
    id: str
    uid: str
    snapshot: bytes
    journal: bytes


def expired(log: Log, before_ms: int, limit: int) -> list[Expired]:
    columns = sa.select(_t.id, _t.uid, _t.snapshot, _t.tail, _t.part_count)
    query = columns.where(_t.retained_ms < before_ms).order_by(_t.retained_ms).limit(limit)
    rows: Sequence[Any] = log.read(query)
    # Most rows hold their whole journal.
    found = [
        Expired(id, uid, snapshot, tail) for id, uid, snapshot, tail, parts in rows if not parts
    ]
    if len(found) < len(rows):
        for row, journal in filter(None, log.load([r.id for r in rows if r.part_count]).values()):
            if row.finished_ms:
                found.append(Expired(row.id, row.uid, row.snapshot, journal))
    return found


def delete(log: Log, ids: Collection[str], before_ms: int) -> None:
    # An id can be in use again, if another node deleted its first transaction meanwhile.
    is_expired = sa.func.coalesce(_t.retained_ms, before_ms) < before_ms
    log.change(sa.delete(transactions).where(log.backend.among_ids, is_expired), ids=list(ids))


def put_off(log: Log, ids: Collection[str], retained_ms: int) -> None:
    finished = sa.update(transactions).where(log.backend.among_ids, _t.finished_ms.is_not(None))
    log.change(finished.values(retained_ms=retained_ms), ids=list(ids))
