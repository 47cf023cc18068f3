"""What both demos need to open their databases and to audit them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import URL, Engine, MetaData, create_engine
from sqlalchemy.orm import Session

# Each service's database, by the service's name.
Databases = Mapping[str, Engine]


@dataclass(frozen=True)
class Check:
    """One line of an audit."""

    claim: str
    expected: object
    found: object

    @property
    def holds(self) -> bool:
        return self.expected == self.found


def require(checks: Iterable[Check]) -> None:
    """Raise an AssertionError that names every check that does not hold."""
    broken = [f"{c.claim}: expected {c.expected}, found {c.found}" for c in checks if not c.holds]
    if broken:
        raise AssertionError("; ".join(broken))


def sqlite_database(folder: Path, service: str) -> Engine:
    url = URL.create("sqlite", database=str(folder / f"{service}.db"))
    return create_engine(url, connect_args={"timeout": 30})


def refill(database: Engine, tables: MetaData, rows: Iterable[object] = ()) -> None:
    """Leave the tables holding these rows and nothing else."""
    with Session(database) as session, session.begin():
        tables.create_all(session.connection())
        for table in reversed(tables.sorted_tables):
            session.execute(table.delete())
        session.add_all(rows)


def dollars(cents: int) -> str:
    return f"${cents / 100:,.2f}"
