# mypy: disable-error-code="no-untyped-call, union-attr"
"""The one PostgreSQL server that every system uses, with its durability left on."""

from collections.abc import Iterator
from contextlib import contextmanager

from tests.support.postgres import Postgres

# Room enough that no checkpoint falls into one system's run and not another's.
SETTINGS = {
    "shared_buffers": "1GB",
    "max_wal_size": "16GB",
    "checkpoint_timeout": "1h",
    "max_connections": "500",
}


class Server:
    def __init__(self, server: Postgres) -> None:
        self._server = server

    @property
    def pid(self) -> int:
        return int(self._server.process.pid)

    def execute(self, statement: str) -> None:
        with self._server.connect() as connection:
            connection.execute(statement)

    def show(self, setting: str) -> str:
        with self._server.connect() as connection:
            return str(connection.execute(f"SHOW {setting}").fetchone()[0])

    @contextmanager
    def new_database(self) -> Iterator[str]:
        """Its URL. It is dropped afterwards, so that its vacuuming disturbs no later run."""
        url: str = self._server.create_database()
        yield url
        self.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


@contextmanager
def start_postgres() -> Iterator[Server]:
    with Postgres(**SETTINGS) as server:
        yield Server(server)
