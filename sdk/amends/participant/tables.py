"""The participant's tables, and the migrations that lead to them."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
)
from sqlalchemy.dialects import mysql
from sqlalchemy.types import TypeEngine

from amends.participant.schema import Schema

# A plain BLOB holds 64 KiB on MySQL.
BYTES = LargeBinary().with_variant(mysql.LONGBLOB(), "mysql", "mariadb")
LONG_TEXT = Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")
INNODB: dict[str, Any] = {"mysql_engine": "InnoDB", "mariadb_engine": "InnoDB"}


def exact_text(length: int) -> TypeEngine[str]:
    """Compared byte by byte. MySQL's default collation would merge "a", "A" and "á"."""
    return (
        String(length)
        .with_variant(String(length, collation="utf8mb4_bin"), "mysql", "mariadb")
        .with_variant(String(length, collation="C"), "postgresql")
    )


metadata = MetaData()

# The columns are the fields of `Record`, where they are explained. NULL is a field's default.
steps = Table(
    "amends_steps",
    metadata,
    Column("step_key", exact_text(64), primary_key=True),
    Column("state", String(16), nullable=False),
    Column("answer", BYTES),
    Column("inputs", BYTES),
    Column("progress", BYTES),
    Column("attempt", String(32)),
    Column("lease_until_ms", BigInteger),
    Column("interrupted", Boolean),
    Column("undone", Boolean),
    Column("locks", LONG_TEXT),
    **INNODB,
)

locks = Table(
    "amends_locks",
    metadata,
    Column("name", exact_text(255), primary_key=True),
    Column("uid", exact_text(64), nullable=False),
    Column("transaction_id", exact_text(255), nullable=False),
    # How many steps of that transaction hold it.
    Column("holders", Integer, nullable=False),
    **INNODB,
)


def _create_first_tables(connection: Connection) -> None:
    first = MetaData()
    Table(
        "amends_steps",
        first,
        Column("step_key", exact_text(64), primary_key=True),
        Column("state", String(16), nullable=False),
        *(Column(name, BYTES) for name in ("answer", "inputs", "progress")),
        Column("attempt", String(32)),
        Column("lease_until_ms", BigInteger),
        *(Column(name, Boolean) for name in ("interrupted", "undone")),
        Column("locks", LONG_TEXT),
        **INNODB,
    )
    Table(
        "amends_locks",
        first,
        Column("name", exact_text(255), primary_key=True),
        Column("uid", exact_text(64), nullable=False),
        Column("transaction_id", exact_text(255), nullable=False),
        Column("holders", Integer, nullable=False),
        **INNODB,
    )
    first.create_all(connection)


SCHEMA = Schema("participant", metadata, [_create_first_tables])


def add_tables(metadata: MetaData) -> None:
    """Add the participant's tables to your own metadata, so that your migrations manage them."""
    SCHEMA.add_to(metadata)
