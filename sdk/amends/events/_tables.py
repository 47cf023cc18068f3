"""The tables of the outbox, the inbox and the version files, and the migrations to them."""

from typing import Any

from sqlalchemy import BigInteger, Column, Connection, Index, Integer, MetaData, String, Table, Text

from amends.participant.schema import Schema
from amends.participant.tables import BYTES, INNODB, LONG_TEXT, exact_text

# The lanes of the outbox.
STARTS = "start"
EVENTS = "event"
DEAD_LETTERS = "dead"
# The lanes of the inbox.
WAITING = "waiting"
APPLIED = "applied"
# The one lane of the version files.
FILES = "file"


def _queue(name: str, metadata: MetaData, *columns: Any) -> Table:
    return Table(
        name,
        metadata,
        Column("service", exact_text(64), primary_key=True),
        Column("id", exact_text(32), primary_key=True),
        Column("lane", String(8), nullable=False),
        # When a relay should next take the row, or delete it. NULL parks it for an operator.
        Column("due_ms", BigInteger),
        *columns,
        Index(f"{name}_due", "lane", "service", "due_ms", "id"),
        **INNODB,
    )


def _message_columns() -> list[Column[Any]]:
    return [
        # A start's transaction id, or an event's type.
        Column("subject", exact_text(255), nullable=False),
        Column("headers", LONG_TEXT),
        Column("body", BYTES),
        Column("size", Integer, nullable=False),
        Column("failures", Integer, nullable=False),
        Column("error", Text),
    ]


def _first_tables() -> MetaData:
    """Never edited once released: a later version is a further migration."""
    first = MetaData()
    _queue("amends_outbox", first, *_message_columns())
    _queue(
        "amends_inbox",
        first,
        *_message_columns(),
        Column("received_ms", BigInteger, nullable=False),
        # The earlier event that this one is held for.
        Column("waits_for", exact_text(32)),
        Index("amends_inbox_waits_for", "waits_for"),
    )
    _queue("amends_version_files", first, Column("latest", LONG_TEXT, nullable=False))
    return first


def _create_first_tables(connection: Connection) -> None:
    for table in _first_tables().sorted_tables:
        table.create(connection, checkfirst=True)
        # MySQL commits each statement, so a crash can leave a table without its indexes.
        for index in table.indexes:
            index.create(connection, checkfirst=True)


metadata = _first_tables()
outbox = metadata.tables["amends_outbox"]
inbox = metadata.tables["amends_inbox"]
version_files = metadata.tables["amends_version_files"]

SCHEMA = Schema("events", metadata, [_create_first_tables])


def add_tables(metadata: MetaData) -> None:
    """Add the outbox's and the inbox's tables to your own metadata, for your own migrations."""
    SCHEMA.add_to(metadata)
