"""Brings a log up to this release's format."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from amends_coordinator.store.errors import LogError

# Not Alembic's default name, so that the log can share a database with an application.
VERSION_TABLE = "amends_log_version"


def migrate(connection: Connection) -> None:
    """The caller holds a transaction, and a lock that keeps other nodes from migrating."""
    config = Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
    folder = Path(__file__).parent / "migrations"
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
    context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    found = context.get_current_revision()
    if found is not None and found not in known:
        raise LogError(
            f"The log has format {found}, and this release knows formats up to {known[0]}. "
            "A newer release wrote it: upgrade Amends on this node."
        )
    if found != known[0]:
        command.upgrade(config, "head")
