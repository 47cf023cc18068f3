"""The first format of the log."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

EXACT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "amends_transactions",
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("holder", EXACT),
        sa.Column("state", sa.SmallInteger, nullable=False),
        sa.Column("due_ms", sa.BigInteger),
        sa.Column("blocked_on", EXACT),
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
        sa.Column("id", EXACT, primary_key=True),
        sa.Column("uid", EXACT, nullable=False),
        sa.Column("name", EXACT, nullable=False),
        sa.Column("mode", sa.SmallInteger, nullable=False),
        sa.Column("started_ms", sa.BigInteger, nullable=False),
        sa.Column("token", sa.BigInteger, nullable=False),
        sa.Column("retained_ms", sa.BigInteger),
        sa.Column("alerted_ms", sa.BigInteger),
    )
    op.create_index("amends_by_state", "amends_transactions", ["state", "uid"])
    op.create_index("amends_by_name", "amends_transactions", ["name", "state", "uid"])
    for name, tested, indexed in [
        ("amends_due", "due_ms", "due_ms"),
        ("amends_blocked", "blocked_on", "blocked_on"),
        ("amends_stuck", "stuck_ms", "uid"),
        ("amends_retained", "retained_ms", "retained_ms"),
    ]:
        where = sa.text(f"{tested} IS NOT NULL")
        op.create_index(
            name, "amends_transactions", [indexed], postgresql_where=where, sqlite_where=where
        )
    owner = sa.ForeignKey("amends_transactions.id", ondelete="CASCADE")
    op.create_table(
        "amends_parts",
        sa.Column("id", EXACT, owner, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "amends_nodes",
        sa.Column("id", EXACT, primary_key=True),
        sa.Column("lease_ms", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "amends_pauses",
        sa.Column("participant", EXACT, primary_key=True),
        sa.Column("paused", sa.Boolean, nullable=False),
        sa.Column("actor", sa.Text, nullable=False),
        sa.Column("note", sa.Text, nullable=False),
        sa.Column("changed_ms", sa.BigInteger, nullable=False),
    )
