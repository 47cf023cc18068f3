"""Makes a large log quickly, by copying the rows of a few real transactions in SQL."""

from collections.abc import Sequence
from datetime import timedelta

import sqlalchemy as sa

from amends_coordinator.core.record_pb2 import Snapshot
from amends_coordinator.store.tables import transactions
from benchmarks.programs.load import SCATTER

_TIMES = ("started_ms", "finished_ms", "retained_ms")


def fill(
    log: sa.Engine,
    originals: Sequence[str],
    count: int,
    *,
    age: timedelta = timedelta(hours=1),
    first: int = 0,
) -> None:
    """Add `count` copies to a SQLite or PostgreSQL log, taking the originals' ids in turn.

    A copy has a new uid, and so new keys, and the id "<8 hex digits>-copy-<number>". Numbers count
    from `first`, which a later call must set past them. A copy's start, finish and retention are
    `age` earlier than its original's, plus a millisecond a number. Its history, its deadline and
    its holder are the original's. So stop the coordinator before you copy unfinished ones.
    """
    with log.begin() as connection:
        query = sa.select(transactions.c.id, transactions.c.snapshot).where(
            transactions.c.id.in_(originals), transactions.c.part_count == 0
        )
        age_ms = age // timedelta(milliseconds=1)
        snapshots = {row.id: _aged(row.snapshot, age_ms) for row in connection.execute(query)}
        if not originals or len(snapshots) != len(originals):
            raise ValueError("Each original must be in the log, and small enough for one row.")
        numbers = _numbers(first, count)
        turns = {id: turn for turn, id in enumerate(originals)}
        # Materialized, so that the originals are not looked up again for each copy.
        original = (
            sa.select(transactions, sa.case(turns, value=transactions.c.id).label("turn"))
            .where(transactions.c.id.in_(originals))
            .cte("original")
            .prefix_with("MATERIALIZED")
        )
        number = numbers.c.number
        earlier = number + age_ms
        dialect = log.dialect.name
        changed = {name: original.c[name] - earlier for name in _TIMES}
        changed["id"] = (
            _hex(number * SCATTER % 2**32, 8, dialect) + "-copy-" + sa.cast(number, sa.Text)
        )
        changed["uid"] = _hex(changed["started_ms"], 11, dialect) + _hex(number, 21, dialect)
        changed["snapshot"] = sa.case(snapshots, value=original.c.id)
        names = transactions.c.keys()
        copies = sa.select(*(changed.get(name, original.c[name]) for name in names)).join_from(
            numbers, original, number % len(originals) == original.c.turn
        )
        connection.execute(transactions.insert().from_select(names, copies))


def _aged(data: bytes, age_ms: int) -> bytes:
    """Clean-up waits until a transaction's last command has expired."""
    snapshot = Snapshot.FromString(data)
    snapshot.saved_ms -= age_ms
    snapshot.last_expiry_ms = max(0, snapshot.last_expiry_ms - age_ms)
    return snapshot.SerializeToString()


def _numbers(first: int, count: int) -> sa.CTE:
    """Highest first, so that the oldest copy is written first."""
    highest = sa.cast(sa.literal(first + count - 1), sa.BigInteger)
    numbers = (
        sa.select(highest.label("number")).where(highest >= first).cte("numbers", recursive=True)
    )
    return numbers.union_all(sa.select(numbers.c.number - 1).where(numbers.c.number > first))


def _hex(value: sa.ColumnElement[int], digits: int, dialect: str) -> sa.ColumnElement[str]:
    if dialect == "sqlite":
        return sa.func.printf(f"%0{digits}x", value, type_=sa.Text)
    return sa.func.lpad(sa.func.to_hex(value), digits, "0", type_=sa.Text)
