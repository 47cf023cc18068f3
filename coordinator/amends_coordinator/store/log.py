"""Saving and loading transactions."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import sqlalchemy as sa

from amends._shared.limits import MIB
from amends_coordinator.core.records import Record, Row, Save
from amends_coordinator.store.backend import Backend
from amends_coordinator.store.errors import LogError, cause
from amends_coordinator.store.postgres import Postgres
from amends_coordinator.store.schema import migrate
from amends_coordinator.store.sqlite import Sqlite
from amends_coordinator.store.tables import nodes, parts, transactions

_t = transactions.c
_IDS_PER_QUERY = 500
_LOAD_BYTES = 32 * MIB

_ROWS = sa.select(*(_t[name] for name in Row._fields))
_STAMPS = sa.select(_t.id, _t.version, _t.token)
_LIMIT = sa.bindparam("limit", type_=sa.Integer)
_BLOCKED = (
    sa.select(_t.id).where(_t.blocked_on.in_(sa.bindparam("names", expanding=True))).limit(_LIMIT)
)
_PARTS = (
    sa.select(parts.c.data)
    .join(transactions)
    .where(_t.id == sa.bindparam("id"), _t.uid == sa.bindparam("uid"))
    .where(parts.c.number < sa.bindparam("count"))
    .order_by(parts.c.number)
)


class Log:
    def __init__(self, url: str) -> None:
        """Open the log, and create or migrate its tables."""
        parsed = _parse(url)
        self.location = parsed.set(query={}).render_as_string(hide_password=True)
        try:
            self.backend: Backend = Sqlite(parsed) if _is_sqlite(parsed) else Postgres(parsed)
            try:
                with self.backend.migrating() as connection:
                    migrate(connection)
            except BaseException:
                self.close()
                raise
        except (sa.exc.SQLAlchemyError, OSError) as error:
            raise LogError(f"Cannot open the log at {self.location}: {cause(error)}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.backend.close()

    def read(self, query: sa.Executable, **values: object) -> Sequence[sa.Row[Any]]:
        with self.backend.engine.connect() as connection:
            return connection.execute(query, values).all()

    def change(self, statement: sa.Executable, **values: object) -> None:
        with self.backend.writing() as connection:
            connection.execute(statement, values)

    def write(self, saves: Sequence[Save], token: int) -> set[str]:
        """Save in one commit, and give the ids that lost their compare-and-set (C5).

        After an exception the outcome is unknown, and reading cannot settle it: the commit may
        still land. Call again with the same saves and token until it returns.
        """
        if self.backend.compare_and_set(saves, token) == len(saves):
            return set()
        return self.losers(saves, token)

    def losers(self, saves: Sequence[Save], token: int) -> set[str]:
        """After a compare-and-set that returned, the ids that it did not write."""
        ids = {save.row.id for save in saves}
        return ids - {row.id for row in self._among(_STAMPS, ids) if row.token == token}

    def load(self, ids: Collection[str]) -> dict[str, Record | None]:
        """None for an unknown id. Ids past a budget of bytes are left out: ask for them again."""
        found: dict[str, Record | None] = dict.fromkeys(ids)
        budget = _LOAD_BYTES
        for row in map(Row._make, self._among(_ROWS, ids)):
            if not row.part_count:
                found[row.id] = Record(row, row.tail)
            elif budget <= 0:
                del found[row.id]
            elif data := self.read(_PARTS, id=row.id, uid=row.uid, count=row.part_count):
                journal = b"".join([*(part.data for part in data), row.tail])
                found[row.id] = Record(row, journal)
                budget -= len(journal)
        return found

    def versions(self, ids: Collection[str]) -> dict[str, int]:
        return {row.id: row.version for row in self._among(_STAMPS, ids)}

    def due(self, node: str, now: int, limit: int) -> list[str]:
        """Parked transactions whose time has come, and those whose holder has died."""
        return [row.id for row in self.read(self._due, node=node, now=now, limit=limit)]

    def blocked(self, participants: Collection[str], limit: int) -> list[str]:
        return [row.id for row in self.read(_BLOCKED, names=list(participants), limit=limit)]

    @cached_property
    def _due(self) -> sa.Executable:
        living = sa.select(nodes.c.id).where(nodes.c.lease_ms > self.backend.clock)
        is_orphan = (_t.holder != sa.bindparam("node")) & _t.holder.not_in(living)
        is_due = (_t.due_ms <= sa.bindparam("now")) & (_t.holder.is_(None) | is_orphan)
        return sa.select(_t.id).where(is_due).order_by(_t.due_ms).limit(_LIMIT)

    def _among(self, rows: sa.Select[Any], ids: Collection[str]) -> Iterator[sa.Row[Any]]:
        query, listed = rows.where(self.backend.among_ids), list(ids)
        for first in range(0, len(listed), _IDS_PER_QUERY):
            yield from self.read(query, ids=listed[first : first + _IDS_PER_QUERY])


def _parse(url: str) -> sa.URL:
    try:
        parsed = sa.make_url(url)
    except (sa.exc.ArgumentError, ValueError):
        parsed = None
    if parsed is None or parsed.get_backend_name() not in ("sqlite", "postgresql", "postgres"):
        # The text is not quoted, since it may hold a password.
        raise LogError(
            "The database must be a URL such as sqlite:///amends.db or "
            "postgresql://user@host/amends."
        )
    return parsed


def _is_sqlite(url: sa.URL) -> bool:
    return url.get_backend_name() == "sqlite"
