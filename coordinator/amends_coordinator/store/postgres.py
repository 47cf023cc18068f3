"""The log on PostgreSQL, for any number of nodes."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from importlib.util import find_spec
from operator import attrgetter
from typing import Any

import sqlalchemy as sa
from pydantic_core import to_json
from sqlalchemy.dialects.postgresql import insert

from amends._shared.postgres import checked
from amends_coordinator.core.records import Row, Save
from amends_coordinator.store.backend import CHANGING_FIELDS, Backend
from amends_coordinator.store.errors import LogError
from amends_coordinator.store.tables import transactions

_MIGRATION_LOCK = int.from_bytes(b"amends")

# So that a server that vanished is noticed in seconds. The URL may say otherwise.
_CONNECTION_DEFAULTS = {
    "application_name": "amends",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
}
# Every query of the log has an index. Left to choose, the planner prepares scans while the
# table is small, and keeps them as it grows.
_SESSION = """
    SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;
    SET enable_bitmapscan = off; SET jit = off"""


def _field(position: int, name: str) -> str:
    text, kind = f"(r ->> {position})", transactions.c[name].type
    if isinstance(kind, sa.LargeBinary):
        return f"decode({text}, 'hex') AS {name}"
    return f"{text}::{'bigint' if isinstance(kind, sa.Integer) else 'text'} AS {name}"


# One statement for the whole batch: one round trip, and no transaction that a node could leave
# open by freezing. The rows travel as JSON, which Python encodes far faster than arrays.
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
# $4 holds all parts, end to end, and $3 each one's id, offset and length.
_ADD_PARTS = """
    INSERT INTO amends_parts (id, number, data)
    SELECT id, part_count - 1, substring($4 FROM (p ->> 1)::int + 1 FOR (p ->> 2)::int)
    FROM written JOIN jsonb_array_elements($3) AS p ON id = p ->> 0"""
# The ids of jsonb, bigint, jsonb and bytea; and which of them are sent as binary.
_PARAMETER_TYPES, _PARAMETER_FORMATS = (3802, 20, 3802, 17), (0, 0, 0, 1)


def _compare_and_set_sql(inserts: bool, updates: bool, has_parts: bool) -> str:
    """With only the clauses that a batch needs, since each costs time even with no row."""
    writes = {"inserted": _INSERT} if inserts else {}
    if updates:
        writes["updated"] = _UPDATE
    written = " UNION ALL ".join(f"SELECT * FROM {name}" for name in writes)
    clauses = {"saves": _SAVES, **writes, "written": written}
    if has_parts:
        clauses["added"] = _ADD_PARTS
    listed = ", ".join(f"{name} AS ({sql})" for name, sql in clauses.items())
    return f"WITH {listed} SELECT count(*) FROM written"


_encode = partial(to_json, bytes_mode="hex")


class Postgres(Backend):
    is_shared = True
    lanes = 2
    clock = sa.literal_column("CAST(extract(epoch FROM statement_timestamp()) * 1000 AS BIGINT)")

    def __init__(self, url: sa.URL) -> None:
        if find_spec("psycopg") is None:
            raise LogError("PostgreSQL needs its driver: pip install 'amends[postgres]'.")
        query = {**_CONNECTION_DEFAULTS, **url.query, "client_encoding": "utf8"}
        url = url.set(drivername="postgresql+psycopg", query=query)
        self.engine = sa.create_engine(
            url, isolation_level="AUTOCOMMIT", hide_parameters=True, pool_size=10, max_overflow=4
        )
        sa.event.listen(self.engine, "connect", _configure, insert=True)

    @contextmanager
    def migrating(self) -> Iterator[sa.Connection]:
        engine = self.engine.execution_options(isolation_level="READ COMMITTED")
        with engine.begin() as connection:
            if (encoding := connection.scalar(sa.text("SHOW server_encoding"))) != "UTF8":
                raise LogError(f"The log's database is in {encoding}. Create it in UTF8.")
            connection.execute(sa.text("SET LOCAL idle_in_transaction_session_timeout = '10s'"))
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            yield connection

    def writing(self) -> AbstractContextManager[sa.Connection]:
        return self.engine.connect()

    def insert(self, table: sa.Table) -> Any:
        return insert(table)

    def compare_and_set(self, saves: Sequence[Save], token: int) -> int:
        # In one order on every node, so that two batches seldom deadlock.
        rows = sorted((save.row for save in saves), key=attrgetter("id"))
        places, parts = [], bytearray()
        for row, part, _ in saves:
            if part:
                places.append((row.id, len(parts), len(part)))
                parts += part
        versions = {row.version for row in rows}
        shape = (1 in versions, max(versions) > 1, bool(places))
        values = [_encode(rows), b"%d" % token, _encode(places), parts]
        failure = self.engine.dialect.loaded_dbapi.Error
        try:
            with closing(self.engine.raw_connection()) as pooled:
                try:
                    return _run_prepared(pooled, shape, values)
                except failure:
                    pooled.invalidate()
                    raise
        except failure as error:
            raise sa.exc.DBAPIError(None, None, error) from None


def _run_prepared(pooled: Any, shape: tuple[bool, bool, bool], values: Sequence[object]) -> int:
    """In one call of libpq. A cursor would wait for the interpreter lock several times."""
    driver, name = pooled.driver_connection, b"amends_save_%d%d%d" % shape
    if name not in pooled.info:
        sql = _compare_and_set_sql(*shape).encode()
        checked(driver, driver.pgconn.prepare(name, sql, _PARAMETER_TYPES))
        pooled.info[name] = True
    result = checked(driver, driver.pgconn.exec_prepared(name, values, _PARAMETER_FORMATS))
    return int(result.get_value(0, 0))


def _configure(connection: Any, _: object) -> None:
    connection.execute(_SESSION)
    # C1 needs each save on the disk, even where the server's default is not to wait for it.
    if connection.execute("SHOW synchronous_commit").fetchone()[0] == "off":
        connection.execute("SET synchronous_commit = on")
    connection.commit()
