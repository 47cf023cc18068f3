"""A batch of saves on PostgreSQL: one statement, sent straight through libpq."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic_core import to_json

from amends._shared.postgres import checked, last_result
from amends_coordinator.core.records import Row, Save
from amends_coordinator.store.backend import CHANGING_FIELDS, Line
from amends_coordinator.store.tables import transactions

# The parameters: the rows as JSON, which Python encodes far faster than arrays; the token; each
# part's id, offset and length; and the bytes of all rows and parts, end to end.
# Lists, since psycopg 3.2.1 takes no tuples.
_PARAMETER_TYPES, _PARAMETER_FORMATS = [3802, 20, 3802, 17], [0, 0, 0, 1]
# In a row's JSON these two hold their lengths, and the snapshot's offset comes last.
_SNAPSHOT, _TAIL = map(Row._fields.index, ("snapshot", "tail"))
_OFFSET = len(Row._fields)


def _field(position: int, name: str) -> str:
    text = f"(r ->> {position})"
    if position in (_SNAPSHOT, _TAIL):
        skipped = f" + (r ->> {_SNAPSHOT})::int" if position == _TAIL else ""
        return f"substring($4 FROM (r ->> {_OFFSET})::int + 1{skipped} FOR {text}::int) AS {name}"
    is_number = isinstance(transactions.c[name].type, sa.Integer)
    return f"{text}::{'bigint' if is_number else 'text'} AS {name}"


_SAVES = f"""
    SELECT {", ".join(_field(*field) for field in enumerate(Row._fields))}
    FROM jsonb_array_elements($1) AS r"""
_INSERT = f"""
    INSERT INTO amends_transactions ({", ".join(Row._fields)}, token, retained_ms)
    SELECT *, $2, finished_ms FROM saves WHERE version = 1
    ON CONFLICT DO NOTHING
    RETURNING id, part_count"""
_UPDATE = f"""
    UPDATE amends_transactions AS t
    SET {", ".join(f"{name} = s.{name}" for name in CHANGING_FIELDS)},
        token = $2, retained_ms = s.finished_ms
    FROM saves AS s
    WHERE s.version > 1 AND t.id = s.id
        AND (t.uid = s.uid AND t.version = s.version - 1) IS TRUE
    RETURNING t.id, t.part_count"""
_ADD_PARTS = """
    INSERT INTO amends_parts (id, number, data)
    SELECT id, part_count - 1, substring($4 FROM (p ->> 1)::int + 1 FOR (p ->> 2)::int)
    FROM written JOIN jsonb_array_elements($3) AS p ON id = p ->> 0"""


class _Shape(NamedTuple):
    """The clauses that a batch needs. Each costs time even with no row."""

    inserts: bool
    updates: bool
    has_parts: bool

    def name(self) -> bytes:
        return b"amends_save_%d%d%d" % self

    def sql(self) -> bytes:
        """One round trip, and no transaction that a node could leave open by freezing."""
        writes = {"inserted": _INSERT} if self.inserts else {}
        if self.updates:
            writes["updated"] = _UPDATE
        written = " UNION ALL ".join(f"SELECT * FROM {name}" for name in writes)
        clauses = {"saves": _SAVES, **writes, "written": written}
        if self.has_parts:
            clauses["added"] = _ADD_PARTS
        listed = ", ".join(f"{name} AS ({sql})" for name, sql in clauses.items())
        return f"WITH {listed} SELECT count(*) FROM written".encode()


def _statement(saves: Sequence[Save], token: int) -> tuple[bytes, list[object], Sequence[int]]:
    rows, places, data = [], [], bytearray()
    # In one order on every node, so that two batches seldom deadlock.
    for row, part, _ in sorted(saves, key=attrgetter("row.id")):
        fields: list[object] = [*row, len(data)]
        fields[_SNAPSHOT], fields[_TAIL] = len(row.snapshot), len(row.tail)
        rows.append(fields)
        data += row.snapshot
        data += row.tail
        if part:
            places.append((row.id, len(data), len(part)))
            data += part
    versions = {save.row.version for save in saves}
    shape = _Shape(1 in versions, max(versions) > 1, bool(places))
    return shape.name(), [to_json(rows), b"%d" % token, to_json(places), data], _PARAMETER_FORMATS


def _close(pooled: Any, driver: Any) -> None:
    # First, or the pool would try a rollback, and wait for a server that may be frozen.
    pooled.invalidate()
    driver.close()


class PostgresLine(Line):
    def __init__(self, engine: sa.Engine) -> None:
        self._failure = engine.dialect.loaded_dbapi.Error
        with self._reporting():
            pooled: Any = engine.raw_connection()
            self._driver = pooled.driver_connection
            pooled.detach()
            # Also for a line that opens after its node has stopped waiting for it.
            self._close = weakref.finalize(self, _close, pooled, self._driver)
            self._libpq = self._driver.pgconn
            try:
                for shape in map(_Shape._make, product((False, True), repeat=3)):
                    if shape.inserts or shape.updates:
                        prepared = self._libpq.prepare(shape.name(), shape.sql(), _PARAMETER_TYPES)
                        checked(self._driver, prepared)
            except BaseException:
                self.close()
                raise

    async def compare_and_set(self, saves: Sequence[Save], token: int) -> int:
        with self._reporting():
            self._libpq.send_query_prepared(*_statement(saves, token))
            return self._count(await last_result(self._libpq))

    def compare_and_set_blocking(self, saves: Sequence[Save], token: int) -> int:
        with self._reporting():
            return self._count(self._libpq.exec_prepared(*_statement(saves, token)))

    def close(self) -> None:
        self._close()

    def _count(self, result: Any) -> int:
        return int(checked(self._driver, result).get_value(0, 0))

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except self._failure as error:
            raise sa.exc.DBAPIError(None, None, error) from None
