"""The log in a file, for one node."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from filelock import FileLock, Timeout
from sqlalchemy.dialects.sqlite import insert

from amends_coordinator.core.records import Row, Save
from amends_coordinator.store.backend import CHANGING_FIELDS, Backend
from amends_coordinator.store.errors import LogError

# Parameters are numbered as the fields of a Row, and then comes the token.
_AT = {name: f"?{number}" for number, name in enumerate((*Row._fields, "token"), start=1)}
_AT["retained_ms"] = _AT["finished_ms"]

_INSERT = f"""
    INSERT INTO amends_transactions ({", ".join(_AT)}) VALUES ({", ".join(_AT.values())})
    ON CONFLICT DO NOTHING"""
_UPDATE = f"""
    UPDATE amends_transactions
    SET {", ".join(f"{name} = {_AT[name]}" for name in (*CHANGING_FIELDS, "token", "retained_ms"))}
    WHERE id = {_AT["id"]} AND uid = {_AT["uid"]} AND version = {_AT["version"]} - 1"""
_INSERT_PART = """
    INSERT INTO amends_parts (id, number, data)
    SELECT id, part_count - 1, ? FROM amends_transactions WHERE id = ? AND token = ?
    ON CONFLICT DO NOTHING"""


class Sqlite(Backend):
    is_shared = False
    lanes = 1
    clock = sa.literal_column("CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)")

    def __init__(self, url: sa.URL) -> None:
        if not url.database or url.database == ":memory:" or url.query:
            raise LogError("A SQLite log must be a plain file, such as sqlite:///amends.db.")
        path = Path(url.database).expanduser().resolve()
        if not path.parent.is_dir():
            raise LogError(f"The folder {path.parent} does not exist. Create it for the log.")
        self._owner = FileLock(f"{path}.lock", thread_local=False)
        try:
            self._owner.acquire(blocking=False)
        except Timeout:
            raise LogError(
                f"Another coordinator is using {path}. Stop it, or give this one another "
                "--database. Several nodes need PostgreSQL."
            ) from None
        # Writers queue here, because SQLite's own wait for its lock is a poll with sleeps.
        self._turn = threading.Lock()
        self.engine = sa.create_engine(
            url.set(database=str(path)), isolation_level="AUTOCOMMIT", hide_parameters=True
        )
        sa.event.listen(self.engine, "connect", _configure)

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self._turn, self.engine.connect() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            try:
                yield connection
                connection.exec_driver_sql("COMMIT")
            except BaseException:
                # Closing the connection is sure to roll back, whatever state it is in.
                connection.invalidate()
                raise

    migrating = writing

    def insert(self, table: sa.Table) -> Any:
        return insert(table)

    def compare_and_set(self, saves: Sequence[Save], token: int) -> int:
        new = [(*save.row, token) for save in saves if save.row.version == 1]
        changed = [(*save.row, token) for save in saves if save.row.version > 1]
        with self.writing() as connection:
            written = sum(
                connection.exec_driver_sql(statement, rows).rowcount
                for statement, rows in ((_INSERT, new), (_UPDATE, changed))
                if rows
            )
            if parts := [(save.part, save.row.id, token) for save in saves if save.part]:
                connection.exec_driver_sql(_INSERT_PART, parts)
        return written

    def close(self) -> None:
        super().close()
        self._owner.release()


def _configure(connection: sqlite3.Connection, _: object) -> None:
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "fullfsync=ON", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")
