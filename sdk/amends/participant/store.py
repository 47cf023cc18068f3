"""Reads and writes records, inside a transaction that the caller owns."""

import json
import os
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from sqlalchemy import bindparam, literal_column, select
from sqlalchemy.dialects import mysql, postgresql, sqlite

from amends.participant import locks
from amends.participant.database import Database
from amends.participant.record import Record, State
from amends.participant.statements import WANTS_CONFIRM, Statement, Text, literal
from amends.participant.tables import steps
from amends.participant.transaction import GuardedConnection, Scope

# What most steps store.
DONE, DONE_WANTING_CONFIRM = Record(State.DONE, b""), Record(State.DONE, WANTS_CONFIRM)

_FIELDS = Record._fields
_BLANK = (None, *Record._field_defaults.values())
_THIS_KEY = steps.c.step_key == bindparam("this_key")


def new_attempt_id() -> str:
    return os.urandom(16).hex()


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
        found = select(*(steps.c[name] for name in _FIELDS)).where(_THIS_KEY)
        self._select = Statement(found.with_for_update(), self._dialect)
        # It never waits, so it can travel with another step's commit.
        self._glance = Statement(found.with_for_update(skip_locked=True), self._dialect)
        self._insert_of: Callable[[tuple[str, ...]], Statement] = cache(self._compile_insert)
        self.update_of: Callable[[tuple[str, ...]], Statement] = cache(self._compile_update)
        self._usual_claims: dict[Record, Statement] = {}
        if self._glance.is_direct:
            for likely in (DONE, DONE_WANTING_CONFIRM):
                fixed: dict[str, Any] = {
                    n: literal_column(literal(v)) for n, v in _differences(likely, _BLANK).items()
                }
                self._usual_claims[likely] = self._compile_insert(("step_key",), **fixed)

    def find(self, connection: GuardedConnection, key: str) -> Slot:
        """Lock the key's record, if it has one."""
        record = self._read_if_free(connection, key) or self._read(connection, key)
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
        elif is_new and (text := self.claiming_text(key, likely)):
            if connection.send_text(text).command_tuples == 1:
                return Slot(self, connection, key, None, likely)
            is_new = False
        elif not is_new and self._glance.is_direct:
            if (row := self._read_if_free(connection, key)) is not None:
                return Slot(self, connection, key, row, row)
            is_new = True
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

    def finding_text(self, key: str) -> Text | None:
        """The first statement for a key that is probably not new, if it can share a message."""
        return self._glance.as_text({"this_key": key})

    def claiming_text(self, key: str, likely: Record) -> Text | None:
        """The same for a key that is probably new."""
        statement = self._usual_claims.get(likely)
        return (statement, (quoted,)) if statement and (quoted := literal(key)) else None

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
        return _record(self._select.first(connection, {"this_key": key}))

    def _read_if_free(self, connection: GuardedConnection, key: str) -> Record | None:
        """None proves nothing: another command may hold the key."""
        if not self._glance.is_direct:
            return None
        return _record(self._glance.first(connection, {"this_key": key}))

    def _compile_insert(self, names: tuple[str, ...], **fixed: Any) -> Statement:
        values = {**fixed, **{name: bindparam(name) for name in names}}
        if self._kind == "mysql":
            # Unlike INSERT IGNORE, this takes an exclusive lock on a duplicate, and hides no error.
            upsert = mysql.insert(steps).values(values)
            return Statement(upsert.on_duplicate_key_update(state=steps.c.state), self._dialect)
        insert = (sqlite if self._kind == "sqlite" else postgresql).insert(steps)
        return Statement(insert.values(values).inline().on_conflict_do_nothing(), self._dialect)

    def _compile_update(self, names: tuple[str, ...]) -> Statement:
        values: dict[str, Any] = {name: bindparam(name) for name in names}
        return Statement(steps.update().where(_THIS_KEY).values(values), self._dialect)


def _record(row: Any) -> Record | None:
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


def _differences(record: Record, row: tuple[object, ...]) -> dict[str, Any]:
    values: dict[str, Any] = {
        name: new for name, new, old in zip(_FIELDS, record, row, strict=True) if new != old
    }
    if "state" in values:
        values["state"] = str(record.state)
    if "locks" in values:
        values["locks"] = json.dumps(record.locks) if record.locks else None
    return values
