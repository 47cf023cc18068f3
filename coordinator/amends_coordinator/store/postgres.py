"""The log on PostgreSQL, for any number of nodes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB, insert

from amends_coordinator.core.records import Save
from amends_coordinator.store.backend import Backend
from amends_coordinator.store.errors import LogError
from amends_coordinator.store.postgres_saves import PostgresLine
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
# As JSON, which Python encodes far faster than an array.
_IDS = sa.select(sa.func.jsonb_array_elements_text(sa.bindparam("ids", type_=JSONB)))


class Postgres(Backend):
    is_shared = True
    lanes = 2
    clock = sa.literal_column("CAST(extract(epoch FROM statement_timestamp()) * 1000 AS BIGINT)")
    # One parameter, since hundreds take longer to prepare than their rows take to find.
    among_ids = transactions.c.id == sa.any_(sa.func.array(_IDS.scalar_subquery()))

    def __init__(self, url: sa.URL) -> None:
        if find_spec("psycopg") is None:
            raise LogError("PostgreSQL needs its driver: pip install 'amends[postgres]'.")
        query = {**_CONNECTION_DEFAULTS, **url.query, "client_encoding": "utf8"}
        url = url.set(drivername="postgresql+psycopg", query=query)
        self.engine = sa.create_engine(
            url, isolation_level="AUTOCOMMIT", hide_parameters=True, pool_size=10, max_overflow=2
        )
        sa.event.listen(self.engine, "connect", _configure, insert=True)
        self.open_line: Callable[[], PostgresLine] = partial(PostgresLine, self.engine)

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
        with closing(self.open_line()) as line:
            return line.compare_and_set_blocking(saves, token)


def _configure(connection: Any, _: object) -> None:
    connection.execute(_SESSION)
    # C1 needs each save on the disk, even where the server's default is not to wait for it.
    if connection.execute("SHOW synchronous_commit").fetchone()[0] == "off":
        connection.execute("SET synchronous_commit = on")
    connection.commit()
