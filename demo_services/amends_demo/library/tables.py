"""The services' tables. Each service has a database of its own, with its table and a journal."""

from sqlalchemy import Column, Engine, Integer, MetaData, String, Table, select

from amends_demo.books import Databases

metadata = MetaData()

requests = Table(
    "requests",
    metadata,
    Column("loan", String(64), primary_key=True),
    Column("status", String(16), nullable=False),
)
books = Table(
    "books",
    metadata,
    Column("title", String(64), primary_key=True),
    Column("copies", Integer, nullable=False),
)
accounts = Table(
    "accounts",
    metadata,
    Column("member", String(64), primary_key=True),
    Column("cents", Integer, nullable=False),
)
members = Table(
    "members",
    metadata,
    Column("member", String(64), primary_key=True),
    Column("loans", Integer, nullable=False),
    Column("most_loans", Integer, nullable=False),
)
mailboxes = Table(
    "mailboxes",
    metadata,
    Column("member", String(64), primary_key=True),
    Column("notices", Integer, nullable=False),
)
# One line for each piece of work that has committed. Nothing here would stop a second one.
journal = Table(
    "journal",
    metadata,
    Column("line", Integer, primary_key=True),
    Column("loan", String(64), nullable=False),
    Column("entry", String(32), nullable=False),
)

TABLE_OF = {
    "desk": requests,
    "catalog": books,
    "billing": accounts,
    "members": members,
    "notices": mailboxes,
}

_NAMES = ("regular", "broke", "at-limit", "no-address")
_FIRST_ROWS: dict[Table, list[tuple[object, ...]]] = {
    books: [("Atlas", 1000), ("Rare Folio", 0)],
    accounts: [(name, 0 if name == "broke" else 1_000_000) for name in _NAMES],
    members: [(name, 0, 0 if name == "at-limit" else 1000) for name in _NAMES],
    mailboxes: [(name, 0) for name in _NAMES if name != "no-address"],
}


def create(databases: Databases) -> None:
    """Create each service's tables in its empty database, with some books and members."""
    for service, table in TABLE_OF.items():
        with databases[service].begin() as connection:
            metadata.create_all(connection, [table, journal])
            for row in _FIRST_ROWS.get(table, ()):
                connection.execute(table.insert().values(row))


def statuses(desk: Engine) -> dict[str, str]:
    with desk.connect() as connection:
        return {row.loan: row.status for row in connection.execute(select(requests))}


def entries(databases: Databases) -> dict[str, list[str]]:
    """Each loan's journal, service by service."""
    found: dict[str, list[str]] = {}
    for database in databases.values():
        with database.connect() as connection:
            for _, loan, entry in connection.execute(select(journal).order_by(journal.c.line)):
                found.setdefault(loan, []).append(entry)
    return found


def contents(databases: Databases) -> dict[str, object]:
    """All the business data, to compare one run with another."""
    found: dict[str, object] = {"journal": entries(databases)}
    for service, table in TABLE_OF.items():
        with databases[service].connect() as connection:
            found[table.name] = sorted(map(tuple, connection.execute(select(table))))
    return found
