"""Reads and writes records, inside a transaction that the caller owns."""

import json
import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from sqlalchemy import ClauseElement, Dialect, bindparam, select
from sqlalchemy.dialects import mysql, postgresql, sqlite

from amends.participant import libpq, locks
from amends.participant.database import Database
from amends.participant.record import Record, State
from amends.participant.tables import steps
from amends.participant.transaction import GuardedConnection, Scope
from amends.v1.participant_pb2 import Done

WANTS_CONFIRM = Done(wants_confirm=True).SerializeToString()
# What most steps store.
DONE, DONE_WANTING_CONFIRM = Record(State.DONE, b""), Record(State.DONE, WANTS_CONFIRM)

_FIELDS = Record._fields
_BLANK = (None, *Record._field_defaults.values())
_THIS_KEY = steps.c.step_key == bindparam("this_key")


def new_attempt_id() -> str:
    return os.urandom(16).hex()


class Statement:
    """SQL that is compiled once. Its values go to the driver as they are."""

    def __init__(self, clause: ClauseElement, dialect: Dialect) -> None:
        self._is_direct = dialect.driver == "psycopg" and not dialect.is_async
        if self._is_direct:
            dialect = postgresql.base.PGDialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
        compiled: Any = clause.compile(dialect=dialect)
        self._sql = str(compiled)
        self._order: list[str] | None = compiled.positiontup if compiled.positional else None
        self._template = re.sub(r"\$\d+", "{}", self._sql)

    def count(self, connection: GuardedConnection, values: dict[str, Any]) -> int:
        """Run it, and give the number of rows that it changed."""
        result = self._run(connection, values)
        changed: int = result.command_tuples if self._is_direct else result.rowcount
        return changed

    def first(self, connection: GuardedConnection, values: dict[str, Any]) -> Any:
        result = self._run(connection, values)
        return libpq.first_row(result) if self._is_direct else result.first()

    def last(self, connection: GuardedConnection, values: dict[str, Any]) -> None:
        """Run it now or in the commit's own message. Nothing may come between the two."""
        if sql := self.as_text(values):
            connection.last_sql = f"{sql};"
        else:
            self._run(connection, values)

    def as_text(self, values: dict[str, Any]) -> str:
        """With its values, to share a message with other statements; or nothing, if it cannot."""
        if not (self._is_direct and self._order):
            return ""
        literals = [_literal(values[name]) for name in self._order]
        return "" if None in literals else self._template.format(*literals)

    def _run(self, connection: GuardedConnection, values: dict[str, Any]) -> Any:
        if self._order is None:
            return connection.exec_driver_sql(self._sql, values)
        if sql := self.as_text(values):
            return connection.send_text(sql)
        ordered = [values[name] for name in self._order]
        if not self._is_direct:
            return connection.exec_driver_sql(self._sql, tuple(ordered))
        return connection.send_with(self._sql, ordered)


def _literal(value: object) -> str | None:
    """None for anything that may be a payload, which must stay out of the server's log."""
    if isinstance(value, str):
        return f"'{value}'" if libpq.is_plain(value) else None
    if isinstance(value, bytes):
        return f"E'\\\\x{value.hex()}'" if value in (b"", WANTS_CONFIRM) else None
    if value is None:
        return "NULL"
    return str(value) if isinstance(value, int) else None


class Slot:
    """One key, held until the database transaction ends, so that racing commands wait (P2)."""

    __slots__ = ("_connection", "_key", "_row", "_store", "record")

    def __init__(
        self,
        store: "Store",
        connection: GuardedConnection,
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

    def commit(self, record: Record, scope: Scope) -> None:
        self.write(record, is_last=True)
        scope.commit()

    def write(self, record: Record, *, is_last: bool = False) -> None:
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
        (statement.last if is_last else statement.count)(self._connection, values)


class Store:
    def __init__(self, database: Database) -> None:
        self._dialect = database.dialect
        self._kind = database.kind
        columns = (steps.c[name] for name in _FIELDS)
        self._select = Statement(select(*columns).where(_THIS_KEY).with_for_update(), self._dialect)
        self._insert_of: Callable[[tuple[str, ...]], Statement] = cache(self._compile_insert)
        self.update_of: Callable[[tuple[str, ...]], Statement] = cache(self._compile_update)
        # The text before and after the key.
        self._usual_claims = {
            likely: insert.as_text(values).partition("THE-KEY")[::2]
            for likely in (DONE, DONE_WANTING_CONFIRM)
            for insert, values in [self._insertion("THE-KEY", likely)]
        }

    def find(self, connection: GuardedConnection, key: str) -> Slot:
        """Lock the key's record, if it has one."""
        record = self._read(connection, key)
        return Slot(self, connection, key, record, record)

    def claim(
        self, connection: GuardedConnection, key: str, likely: Record, *, is_new: bool
    ) -> Slot:
        """Lock the key's record, or else hold the key by inserting a row.

        `likely` is the record that a new key will probably end with, and `is_new` says whether
        the key is probably new. Both only save statements.
        """
        if self._kind != "postgresql":
            # These databases can commit behind our back, as MySQL does at any DDL. What is then
            # left behind must read as an interrupted attempt, not as a result.
            likely = Record(State.ATTEMPTING, inputs=likely.inputs, attempt=new_attempt_id())
        elif is_new and (sql := self.claiming_sql(key, likely)):
            if connection.send_text(sql).command_tuples == 1:
                return Slot(self, connection, key, None, likely)
            is_new = False
        insert, values = self._insertion(key, likely)
        if self._kind == "mysql":
            # Never read first: locking a missing row locks the gap around it, and then inserts of
            # neighbouring keys deadlock. And its row count does not tell whether it inserted.
            insert.count(connection, values)
            row = self._read(connection, key)
            return Slot(self, connection, key, None if row == likely else row, row)
        while True:
            if is_new and insert.count(connection, values) == 1:
                return Slot(self, connection, key, None, likely)
            if (row := self._read(connection, key)) is not None:
                return Slot(self, connection, key, row, row)
            is_new = True

    def finding_sql(self, key: str) -> str:
        """The first statement of `find`, if it can share a message."""
        return self._select.as_text({"this_key": key})

    def claiming_sql(self, key: str, likely: Record) -> str:
        """The same for `claim`, of a key that is probably new."""
        before, after = self._usual_claims.get(likely, ("", ""))
        return before + key + after if before and libpq.is_plain(key) else ""

    def renew(self, connection: GuardedConnection, key: str, attempt: str, until_ms: int) -> None:
        current = steps.update().where(steps.c.step_key == key, steps.c.attempt == attempt)
        connection.execute(current.values(lease_until_ms=until_ms))

    def forget(self, connection: GuardedConnection, keys: Iterable[str]) -> None:
        chosen = steps.c.step_key.in_(sorted(keys))
        # A step that an operator resolved by hand got no confirm or undo to free its locks.
        holding = select(steps.c.locks).where(chosen, steps.c.locks.is_not(None))
        for names in connection.scalars(holding.with_for_update()).all():
            locks.release(connection, json.loads(names))
        connection.execute(steps.delete().where(chosen))

    def _insertion(self, key: str, likely: Record) -> tuple[Statement, dict[str, Any]]:
        values = _differences(likely, _BLANK)
        values["step_key"] = key
        return self._insert_of(tuple(values)), values

    def _read(self, connection: GuardedConnection, key: str) -> Record | None:
        row = self._select.first(connection, {"this_key": key})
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
