"""The log on PostgreSQL, for any number of nodes."""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from importlib.util import find_spec
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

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
_COMPARE_AND_SET = f"""
    WITH saves AS (
        SELECT {", ".join(_field(*field) for field in enumerate(Row._fields))}
        FROM jsonb_array_elements(%(rows)s::jsonb) AS r
    ), inserted AS (
        INSERT INTO amends_transactions ({", ".join(Row._fields)}, token, retained_ms)
        SELECT *, %(token)s::bigint, finished_ms FROM saves WHERE version = 1
        ON CONFLICT DO NOTHING
        RETURNING id, part_count
    ), updated AS (
        UPDATE amends_transactions AS t
        SET {", ".join(f"{name} = s.{name}" for name in CHANGING_FIELDS)},
            token = %(token)s::bigint, retained_ms = s.finished_ms
        FROM saves AS s
        WHERE s.version > 1 AND t.id = s.id
            AND (t.uid = s.uid AND t.version = s.version - 1) IS TRUE
        RETURNING t.id, t.part_count
    ), written AS (
        SELECT * FROM inserted UNION ALL SELECT * FROM updated
    )"""
_COUNT = " SELECT count(*) FROM written"
_AND_PARTS = """, added AS (
        INSERT INTO amends_parts (id, number, data)
        SELECT id, part_count - 1, data
        FROM written JOIN unnest(%(ids)s::text[], %(parts)b::bytea[]) AS p (id, data) USING (id)
    )"""
_WITHOUT_PARTS, _WITH_PARTS = _COMPARE_AND_SET + _COUNT, _COMPARE_AND_SET + _AND_PARTS + _COUNT
_encode = json.JSONEncoder(default=bytes.hex, check_circular=False, separators=(",", ":")).encode


class Postgres(Backend):
    is_shared = True
    lanes = 2
    clock = sa.literal_column("CAST(extract(epoch FROM statement_timestamp()) * 1000 AS BIGINT)")

    def __init__(self, url: sa.URL) -> None:
        if find_spec("psycopg") is None:
            raise LogError("PostgreSQL needs its driver: pip install 'amends[postgres]'.")
        url = url.set(drivername="postgresql+psycopg", query={**_CONNECTION_DEFAULTS, **url.query})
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
        rows = sorted((save.row for save in saves), key=lambda row: row.id)
        values: dict[str, object] = {"rows": _encode(rows), "token": token}
        if parts := {save.row.id: save.part for save in saves if save.part}:
            values.update(ids=list(parts), parts=list(parts.values()))
        statement = _WITH_PARTS if parts else _WITHOUT_PARTS
        # A lone saga waits for this twice, and SQLAlchemy's layers cost as much as the driver's.
        failure = self.engine.dialect.loaded_dbapi.Error
        try:
            with closing(self.engine.raw_connection()) as pooled:
                driver: Any = pooled.driver_connection
                try:
                    written: int = driver.execute(statement, values, prepare=True).fetchone()[0]
                except failure:
                    pooled.invalidate()
                    raise
        except failure as error:
            raise sa.exc.DBAPIError(None, None, error) from None
        return written


def _configure(connection: Any, _: object) -> None:
    connection.execute(_SESSION)
    # C1 needs each save on the disk, even where the server's default is not to wait for it.
    if connection.execute("SHOW synchronous_commit").fetchone()[0] == "off":
        connection.execute("SET synchronous_commit = on")
    connection.commit()
