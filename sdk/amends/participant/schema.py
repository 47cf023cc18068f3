"""Creates, upgrades and checks a group of the SDK's tables in a service's database."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sqlalchemy import Column, Connection, Integer, MetaData, String, Table, inspect, select, text

from amends.participant.database import Database, begin_writing
from amends.participant.errors import SetupError

# Any number will do that the service's own advisory locks are unlikely to use.
_POSTGRESQL_LOCK = int.from_bytes(b"amends", "big")
_MYSQL_LOCK_SECONDS = 600

versions = Table(
    "amends_versions",
    MetaData(),
    Column("component", String(32), primary_key=True),
    Column("version", Integer, nullable=False),
    mysql_engine="InnoDB",
    mariadb_engine="InnoDB",
)


@dataclass(frozen=True)
class Schema:
    component: str
    metadata: MetaData
    # Oldest first, and never edited once released. Each must bear being run again: MySQL commits
    # DDL at once, and tables made by the service's own migrations have no version stored.
    migrations: Sequence[Callable[[Connection], None]]

    def add_to(self, metadata: MetaData) -> None:
        if metadata.schema is not None:
            raise SetupError(
                f"This MetaData puts its tables in the schema {metadata.schema!r}, and the SDK "
                "looks in the connection's default one. Add the tables to a MetaData with no "
                "schema, and list both in Alembic's target_metadata."
            )
        for table in (versions, *self.metadata.sorted_tables):
            if table.name not in metadata.tables:
                table.to_metadata(metadata)

    def upgrade(self, database: Database) -> None:
        """Safe to run at every start, and on many replicas at once."""
        database.administer(lambda connection: self._upgrade(connection, database))

    def check(self, database: Database) -> None:
        database.administer(lambda connection: self._check(connection, database))

    def _upgrade(self, connection: Connection, database: Database) -> None:
        _take_turn(connection, database.kind)
        found = self._version(connection, database)
        if found < len(self.migrations):
            versions.create(connection, checkfirst=True)
            for migrate in self.migrations[found:]:
                migrate(connection)
            connection.execute(versions.delete().where(versions.c.component == self.component))
            connection.execute(
                versions.insert().values(component=self.component, version=len(self.migrations))
            )
        self._check(connection, database)
        connection.commit()

    def _check(self, connection: Connection, database: Database) -> None:
        self._version(connection, database)
        inspector = inspect(connection)
        fix = "Call create_tables() first, or use amends.add_tables(metadata) in your migrations."
        for table in self.metadata.sorted_tables:
            if not inspector.has_table(table.name):
                raise SetupError(f"The table {table.name} is missing from {database}. {fix}")
            found = {column["name"] for column in inspector.get_columns(table.name)}
            if missing := [name for name in table.columns.keys() if name not in found]:  # noqa: SIM118
                raise SetupError(
                    f"The table {table.name} in {database} lacks {', '.join(missing)}. {fix}"
                )

    def _version(self, connection: Connection, database: Database) -> int:
        if not inspect(connection).has_table(versions.name):
            return 0
        query = select(versions.c.version).where(versions.c.component == self.component)
        found: int = connection.scalar(query) or 0
        if found > len(self.migrations):
            raise SetupError(
                f"The {self.component} tables in {database} are at version {found}, and this "
                f"release of amends knows only {len(self.migrations)}. Upgrade amends."
            )
        return found


def _take_turn(connection: Connection, kind: str) -> None:
    """Wait for other replicas. The turn ends when the connection closes."""
    if kind == "sqlite":
        connection.begin()
        begin_writing(connection)
        return
    # A snapshot from before the wait would hide what the last replica did.
    connection.execution_options(isolation_level="READ COMMITTED")
    if kind == "postgresql":
        connection.execute(text(f"SELECT pg_advisory_xact_lock({_POSTGRESQL_LOCK})"))
    elif not connection.scalar(text(f"SELECT GET_LOCK('amends', {_MYSQL_LOCK_SECONDS})")):
        raise SetupError("Another process has been upgrading the SDK's tables for ten minutes.")
