"""Reads and writes records, inside a transaction that the caller owns."""

import json
import os
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from sqlalchemy import ClauseElement, Connection, CursorResult, Dialect, bindparam, select
from sqlalchemy.dialects import mysql, postgresql, sqlite

from amends.participant import locks
from amends.participant.database import Database
from amends.participant.record import Record, State
from amends.participant.tables import steps

_FIELDS = Record._fields
_BLANK = (None, *Record._field_defaults.values())
_THIS_KEY = steps.c.step_key == bindparam("this_key")


def new_attempt_id() -> str:
    return os.urandom(16).hex()


class Statement:
    """SQL that is compiled once. Its values go to the driver as they are."""

    def __init__(self, clause: ClauseElement, dialect: Dialect) -> None:
        compiled: Any = clause.compile(dialect=dialect)
        self._sql = str(compiled)
        self._order = compiled.positiontup if compiled.positional else None

    def run(self, connection: Connection, values: dict[str, Any]) -> CursorResult[Any]:
        if self._order is None:
            return connection.exec_driver_sql(self._sql, values)
        return connection.exec_driver_sql(self._sql, tuple(values[name] for name in self._order))


class Slot:
    """One key, held until the database transaction ends, so that racing commands wait (P2)."""

    __slots__ = ("_connection", "_key", "_row", "_store", "record")

    def __init__(
        self,
        store: "Store",
        connection: Connection,
        key: str,
        record: Record | None,
        row: Record | None,
    ) -> None:
        self._store = store
        self._connection = connection
        self._key = key
        self.record = record
        # Differs from `record` for a key that was just claimed, and has no record yet.
        self._row = row

    def write(self, record: Record) -> None:
        """Store what differs, if anything does, and free the locks that the record gives up."""
        row, self._row, self.record = self._row, record, record
        if row is None:
            raise RuntimeError("A key must be claimed before its first record is written.")
        if record == row:
            return
        if row.locks and not record.locks:
            locks.release(self._connection, row.locks)
        values = _differences(record, row)
        statement = self._store.update_of(tuple(values))
        values["this_key"] = self._key
        statement.run(self._connection, values)


class Store:
    def __init__(self, database: Database) -> None:
        self._dialect = database.dialect
        self._kind = database.kind
        columns = (steps.c[name] for name in _FIELDS)
        self._select = Statement(select(*columns).where(_THIS_KEY).with_for_update(), self._dialect)
        self._insert_of: Callable[[tuple[str, ...]], Statement] = cache(self._compile_insert)
        self.update_of: Callable[[tuple[str, ...]], Statement] = cache(self._compile_update)

    def find(self, connection: Connection, key: str) -> Slot:
        """Lock the key's record, if it has one."""
        record = self._read(connection, key)
        return Slot(self, connection, key, record, record)

    def claim(self, connection: Connection, key: str, likely: Record, *, is_new: bool) -> Slot:
        """Lock the key's record, or else hold the key by inserting a row.

        `likely` is the record that a new key will probably end with, and `is_new` says whether
        the key is probably new. Both only save statements.
        """
        if self._kind != "postgresql":
            # These databases can commit behind our back, as MySQL does at any DDL. What is then
            # left behind must read as an interrupted attempt, not as a result.
            likely = Record(State.ATTEMPTING, inputs=likely.inputs, attempt=new_attempt_id())
        values = _differences(likely, _BLANK)
        values["step_key"] = key
        insert = self._insert_of(tuple(values))
        if self._kind == "mysql":
            # Never read first: locking a missing row locks the gap around it, and then inserts of
            # neighbouring keys deadlock. And its row count does not tell whether it inserted.
            insert.run(connection, values)
            row = self._read(connection, key)
            return Slot(self, connection, key, None if row == likely else row, row)
        while True:
            if is_new and insert.run(connection, values).rowcount == 1:
                return Slot(self, connection, key, None, likely)
            if (row := self._read(connection, key)) is not None:
                return Slot(self, connection, key, row, row)
            is_new = True

    def renew(self, connection: Connection, key: str, attempt: str, until_ms: int) -> None:
        current = steps.update().where(steps.c.step_key == key, steps.c.attempt == attempt)
        connection.execute(current.values(lease_until_ms=until_ms))

    def forget(self, connection: Connection, keys: Iterable[str]) -> None:
        chosen = steps.c.step_key.in_(sorted(keys))
        # A step that an operator resolved by hand got no confirm or undo to free its locks.
        holding = select(steps.c.locks).where(chosen, steps.c.locks.is_not(None))
        for names in connection.scalars(holding.with_for_update()).all():
            locks.release(connection, json.loads(names))
        connection.execute(steps.delete().where(chosen))

    def _read(self, connection: Connection, key: str) -> Record | None:
        row = self._select.run(connection, {"this_key": key}).first()
        if row is None:
            return None
        state, answer, inputs, progress, attempt, until_ms, interrupted, undone, names = row
        return Record(
            State(state),
            # psycopg2 gives memoryviews.
            None if answer is None else bytes(answer),
            None if inputs is None else bytes(inputs),
            None if progress is None else bytes(progress),
            attempt,
            until_ms,
            bool(interrupted),
            bool(undone),
            tuple(json.loads(names)) if names else (),
        )

    def _compile_insert(self, names: tuple[str, ...]) -> Statement:
        values: dict[str, Any] = {name: bindparam(name) for name in names}
        if self._kind == "mysql":
            # Unlike INSERT IGNORE, this takes an exclusive lock on a duplicate, and hides no error.
            upsert = mysql.insert(steps).values(values)
            return Statement(upsert.on_duplicate_key_update(state=steps.c.state), self._dialect)
        insert = (sqlite if self._kind == "sqlite" else postgresql).insert(steps)
        return Statement(insert.values(values).inline().on_conflict_do_nothing(), self._dialect)

    def _compile_update(self, names: tuple[str, ...]) -> Statement:
        values: dict[str, Any] = {name: bindparam(name) for name in names}
        return Statement(steps.update().where(_THIS_KEY).values(values), self._dialect)


def _differences(record: Record, row: tuple[object, ...]) -> dict[str, Any]:
    values: dict[str, Any] = {
        name: new for name, new, old in zip(_FIELDS, record, row, strict=True) if new != old
    }
    if "state" in values:
        values["state"] = str(record.state)
    if "locks" in values:
        values["locks"] = json.dumps(record.locks) if record.locks else None
    return values
