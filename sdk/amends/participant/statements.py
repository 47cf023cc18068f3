"""The SDK's own SQL: compiled once, and on psycopg planned once for each connection."""

import math
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from zlib import crc32

from sqlalchemy import ClauseElement, Dialect
from sqlalchemy.dialects import postgresql

from amends.participant import libpq
from amends.v1.participant_pb2 import Done

if TYPE_CHECKING:
    from amends.participant.transaction import GuardedConnection

WANTS_CONFIRM = Done(wants_confirm=True).SerializeToString()
_UNPREPARED_SECONDS = 600.0
# A search that was planned on a small table reads all of it, however it has grown since.
_SEARCH_PLAN_SECONDS = 5.0

# A statement with its values as literals, so that it can share a message with others.
Text = tuple["Statement", tuple[str, ...]]


class Statement:
    """Its values go to the driver as they are."""

    def __init__(self, clause: ClauseElement, dialect: Dialect) -> None:
        self.is_direct = dialect.driver == "psycopg"
        if self.is_direct:
            dialect = postgresql.base.PGDialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
        compiled: Any = clause.compile(dialect=dialect)
        self.sql = str(compiled)
        self.template = re.sub(r"\$\d+", "{}", self.sql)
        self.name = f"amends_{crc32(self.sql.encode()):x}"
        self._order: list[str] | None = compiled.positiontup if compiled.positional else None

    def count(self, connection: "GuardedConnection", values: dict[str, Any]) -> int:
        """Run it, and give the number of rows that it changed."""
        result = self._run(connection, values)
        changed: int = result.command_tuples if self.is_direct else result.rowcount
        return changed

    def first(self, connection: "GuardedConnection", values: dict[str, Any]) -> Any:
        result = self._run(connection, values)
        return libpq.first_row(result) if self.is_direct else result.first()

    def last(self, connection: "GuardedConnection", values: dict[str, Any]) -> None:
        """Run it now or in the commit's own message. Nothing may come between the two."""
        if text := self.as_text(values):
            connection.last_sql = f"{connection.sql_of(text)};"
        else:
            self._run(connection, values)

    def as_text(self, values: dict[str, Any]) -> Text | None:
        if not (self.is_direct and self._order):
            return None
        literals = tuple([literal(values[name]) for name in self._order])
        return (self, literals) if all(literals) else None

    def _run(self, connection: "GuardedConnection", values: dict[str, Any]) -> Any:
        if self._order is None:
            return connection.exec_driver_sql(self.sql, values)
        if text := self.as_text(values):
            return connection.send_text(text)
        ordered = [values[name] for name in self._order]
        if not self.is_direct:
            return connection.exec_driver_sql(self.sql, tuple(ordered))
        return connection.send_with(self, ordered)


def literal(value: object) -> str:
    """Empty for anything that may be a payload, which must stay out of the server's log."""
    if isinstance(value, str):
        return f"'{value}'" if libpq.is_plain(value) else ""
    if isinstance(value, bytes):
        return f"E'\\\\x{value.hex()}'" if value in (b"", WANTS_CONFIRM) else ""
    if value is None:
        return "NULL"
    return str(value) if isinstance(value, int) else ""


class Planner:
    """Prepares statements on the connections of one engine.

    They can vanish unseen: psycopg drops them all at any rollback of its own, and a pooler such as
    PgBouncer changes the server behind a connection. So only a database transaction that will be
    repeated after such a failure may use this.
    """

    def __init__(self, *, is_on: bool) -> None:
        self._resumes_at = 0.0 if is_on else math.inf

    def prepare(
        self, statement: Statement, notes: dict[Any, Any], send: Callable[[str], Any]
    ) -> bool:
        """Say whether it can now be run by name. `notes` last as long as the connection."""
        if (now := time.monotonic()) < self._resumes_at:
            return False
        # When each name's plan goes stale.
        noted_at, stale_at = notes.get(self, (None, None))
        if noted_at != self._resumes_at:
            found = send("SELECT name FROM pg_prepared_statements WHERE name LIKE 'amends%'")
            stale_at = {found.get_value(row, 0).decode(): 0.0 for row in range(found.ntuples)}
            notes[self] = (self._resumes_at, stale_at)
        name = statement.name
        if now >= stale_at.get(name, 0.0):
            dropping = f"DEALLOCATE {name};" if name in stale_at else ""
            send(f"{dropping}PREPARE {name} AS {statement.sql}")
            stale_at[name] = now + _SEARCH_PLAN_SECONDS if "WHERE" in statement.sql else math.inf
        return True

    def doubt(self, notes: dict[Any, Any]) -> None:
        """The connection may have lost its statements."""
        notes.pop(self, None)

    def pause(self) -> None:
        self._resumes_at = time.monotonic() + _UNPREPARED_SECONDS
