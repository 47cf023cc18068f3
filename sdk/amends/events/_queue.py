"""One lane of a table, as a queue that any number of relays share.

There is no cursor, so a row that commits late is found like any other. A lease only saves work:
whatever is done twice is recognised by its id, at the coordinator or in an inbox.
"""

import json
import random
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    Insert,
    Table,
    bindparam,
    literal,
    select,
)
from sqlalchemy.dialects import mysql, postgresql, sqlite

from amends._shared.batching import take_batch
from amends.events._broker import Message
from amends.events._ids import now_ms
from amends.participant.database import Database

# The `due_ms` of a row that should be taken at once, whatever the clocks say.
AT_ONCE = 0

_FIRST_BACKOFF_MS = 100
_LONGEST_BACKOFF_MS = 30_000


class Row(NamedTuple):
    id: str
    subject: str
    headers: str | None
    body: bytes
    failures: int

    def message(self) -> Message:
        return Message(self.subject, json.loads(self.headers or "{}"), bytes(self.body))


def new_row(
    service: str, lane: str, id: str, subject: str, headers: Mapping[str, str], body: bytes
) -> dict[str, Any]:
    text = json.dumps(headers) if headers else None
    return {
        "service": service,
        "id": id,
        "lane": lane,
        "due_ms": AT_ONCE,
        "subject": subject,
        "headers": text,
        "body": body,
        "size": len(body) + len(text or ""),
        "failures": 0,
    }


def failed(row: Row, error: str, *, park: bool = False) -> dict[str, Any]:
    """The change that records a failed attempt."""
    backoff = min(_FIRST_BACKOFF_MS << min(row.failures, 20), _LONGEST_BACKOFF_MS)
    due_ms = None if park else now_ms() + random.randint(backoff // 2, backoff)
    return {"this_id": row.id, "due_ms": due_ms, "failures": row.failures + 1, "error": error}


def insert_or_lock(table: Table, kind: str) -> Insert:
    """An INSERT that leaves a row with the same key as it is, and locks it."""
    upsert: Insert
    if kind == "mysql":
        upsert = mysql.insert(table).on_duplicate_key_update(lane=table.c.lane)
    else:
        insert = (sqlite if kind == "sqlite" else postgresql).insert(table)
        upsert = insert.on_conflict_do_update(
            index_elements=[table.c.service, table.c.id], set_={"lane": table.c.lane}
        )
    return upsert


def is_in_lane(table: Table, lane: str) -> ColumnElement[bool]:
    """For a look-up by key. It hides the lane's index, which PostgreSQL would otherwise search
    from end to end whenever its statistics are stale, as a queue's mostly are."""
    return table.c.lane.concat("") == lane


class Queue:
    def __init__(self, database: Database, table: Table, service: str, lane: str) -> None:
        self.database = database
        self.lane = lane
        self._table = table
        mine = (table.c.service == service, is_in_lane(table, lane))
        due = table.c.due_ms <= bindparam("now_ms")
        this = table.c.id == bindparam("this_id")

        size = table.c.get("size", literal(0))
        first = select(table.c.id, size).filter_by(service=service, lane=lane).where(due)
        self._peek = first.order_by(table.c.due_ms, table.c.id).limit(bindparam("most"))
        # Every lock is taken by primary key. On MySQL a scan would wait for the rows that the
        # service has not committed yet, and would lock the gaps that its new rows go into.
        columns = [table.c[name] for name in Row._fields if name in table.c]
        rows = select(*columns).where(*mine)
        for dialect in ("mysql", "mariadb"):
            rows = rows.with_hint(table, "FORCE INDEX (PRIMARY)", dialect)
        chosen = table.c.id.in_(bindparam("ids", expanding=True))
        self._take = rows.where(chosen, due).order_by(table.c.id).with_for_update(skip_locked=True)
        self._lock = rows.where(this).with_for_update()
        self._update = table.update().where(*mine, this)
        # MySQL may scan for a list of keys, so there each row gets a statement.
        self._one_by_one = database.kind == "mysql"
        listed = this if self._one_by_one else chosen
        self._postpone = table.update().where(*mine, listed)
        self._delete = table.delete().where(*mine, listed)
        self._expire = self._delete.where(due)

    def claim(self, most: int, lease_ms: int, skip: Collection[str] = ()) -> list[Row]:
        """Take the rows that are due, and hide them from other relays for a while."""
        found = deque(pair for pair in self._due(most + len(skip)) if pair[0] not in skip)
        ids = [id for id, _ in take_batch(found, lambda pair: pair[1], most)]
        if not ids:
            return []
        with self.database.transaction() as connection:
            taken = connection.execute(self._take, {"ids": ids, "now_ms": now_ms()})
            rows = [Row(*values) for values in taken]
            self.postpone(connection, [row.id for row in rows], now_ms() + lease_ms)
            connection.commit()
        return rows

    def expire(self, most: int) -> int:
        """Delete rows that are due, and count those that were found."""
        found = sorted(id for id, _ in self._due(most))
        if found:
            with self.database.transaction() as connection:
                self._for_each(connection, self._expire, found, now_ms=now_ms())
                connection.commit()
        return len(found)

    def lock(self, connection: Connection, id: str) -> Row | None:
        values = connection.execute(self._lock, {"this_id": id}).first()
        return None if values is None else Row(*values)

    def change(self, connection: Connection, changes: Sequence[Mapping[str, Any]]) -> None:
        """Each names its row as "this_id", and all set the same columns."""
        if changes:
            connection.execute(self._update, changes)

    def postpone(self, connection: Connection, ids: Sequence[str], due_ms: int) -> None:
        self._for_each(connection, self._postpone, ids, due_ms=due_ms)

    def delete(self, connection: Connection, ids: Sequence[str]) -> None:
        self._for_each(connection, self._delete, ids)

    def _for_each(
        self, connection: Connection, statement: Executable, ids: Sequence[str], **values: int
    ) -> None:
        if ids and self._one_by_one:
            connection.execute(statement, [{"this_id": id, **values} for id in ids])
        elif ids:
            connection.execute(statement, {"ids": ids, **values})

    def _due(self, most: int) -> list[tuple[str, int]]:
        # Only reads, so that an idle relay never takes SQLite's write lock. It commits,
        # since psycopg drops a connection's prepared statements at a rollback.
        with self.database.sync_engine.begin() as connection:
            found = connection.execute(self._peek, {"now_ms": now_ms(), "most": most})
            return [(id, size) for id, size in found]
