"""The log's tables. A change here needs a migration, and a test checks that the two agree."""

import sqlalchemy as sa

metadata = sa.MetaData()

# Compared byte by byte, whatever the database's collation: for exact ids, and ranges by prefix.
_EXACT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

# The columns up to `started_ms` are those of core.records.Row.
transactions = sa.Table(
    "amends_transactions",
    metadata,
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("holder", _EXACT),
    sa.Column("state", sa.SmallInteger, nullable=False),
    sa.Column("due_ms", sa.BigInteger),
    sa.Column("blocked_on", _EXACT),
    sa.Column("stuck_ms", sa.BigInteger),
    sa.Column("finished_ms", sa.BigInteger),
    sa.Column("step", sa.Text, nullable=False),
    sa.Column("participant", sa.Text, nullable=False),
    sa.Column("action", sa.Text, nullable=False),
    sa.Column("phase", sa.SmallInteger, nullable=False),
    sa.Column("last_error", sa.Text, nullable=False),
    sa.Column("snapshot", sa.LargeBinary, nullable=False),
    sa.Column("tail", sa.LargeBinary, nullable=False),
    sa.Column("part_count", sa.Integer, nullable=False),
    sa.Column("id", _EXACT, primary_key=True),
    sa.Column("uid", _EXACT, nullable=False),
    sa.Column("name", _EXACT, nullable=False),
    sa.Column("mode", sa.SmallInteger, nullable=False),
    sa.Column("started_ms", sa.BigInteger, nullable=False),
    # Names the last write, so that a writer who never heard back can learn whether it landed.
    sa.Column("token", sa.BigInteger, nullable=False),
    # Retention counts from here: the finish, or later where clean-up had to be put off.
    sa.Column("retained_ms", sa.BigInteger),
    # The `stuck_ms` that was last alerted on.
    sa.Column("alerted_ms", sa.BigInteger),
    sa.Index("amends_by_state", "state", "uid"),
    sa.Index("amends_by_name", "name", "state", "uid"),
)


def _index_where_set(name: str, tested: str, indexed: str) -> None:
    condition = transactions.c[tested].is_not(None)
    sa.Index(name, transactions.c[indexed], postgresql_where=condition, sqlite_where=condition)


_index_where_set("amends_due", "due_ms", "due_ms")
_index_where_set("amends_blocked", "blocked_on", "blocked_on")
_index_where_set("amends_stuck", "stuck_ms", "uid")
_index_where_set("amends_retained", "retained_ms", "retained_ms")

parts = sa.Table(
    "amends_parts",
    metadata,
    sa.Column("id", _EXACT, sa.ForeignKey(transactions.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

nodes = sa.Table(
    "amends_nodes",
    metadata,
    sa.Column("id", _EXACT, primary_key=True),
    # On the database's clock.
    sa.Column("lease_ms", sa.BigInteger, nullable=False),
)

pauses = sa.Table(
    "amends_pauses",
    metadata,
    sa.Column("participant", _EXACT, primary_key=True),
    sa.Column("paused", sa.Boolean, nullable=False),
    sa.Column("actor", sa.Text, nullable=False),
    sa.Column("note", sa.Text, nullable=False),
    sa.Column("changed_ms", sa.BigInteger, nullable=False),
)
