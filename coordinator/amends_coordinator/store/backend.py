"""What differs between the databases that can hold the log."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from sqlalchemy import ColumnElement, Connection, Engine, Table, bindparam

from amends_coordinator.core.records import Row, Save
from amends_coordinator.store.tables import transactions

CHANGING_FIELDS = Row._fields[: Row._fields.index("id")]


class Line(ABC):
    """A connection on which an event loop saves by itself, which spares two thread switches."""

    @abstractmethod
    async def compare_and_set(self, saves: Sequence[Save], token: int) -> int:
        """As the backend's. After any exception, close the line."""

    @abstractmethod
    def close(self) -> None: ...


class Backend(ABC):
    """Its engine is in autocommit, so a node that freezes between statements holds no lock."""

    engine: Engine
    # Whether other nodes may use the log too.
    is_shared: bool
    # How many writes can usefully be under way at once.
    lanes: int
    # The database's own time, in milliseconds.
    clock: ColumnElement[int]
    # A transaction's id is in the list that the parameter "ids" gives.
    among_ids: ColumnElement[bool] = transactions.c.id.in_(bindparam("ids", expanding=True))
    # It blocks. None where the database is no server.
    open_line: Callable[[], Line] | None = None

    @abstractmethod
    def migrating(self) -> AbstractContextManager[Connection]:
        """A transaction that excludes every other migration."""

    @abstractmethod
    def writing(self) -> AbstractContextManager[Connection]:
        """A connection for one statement that writes."""

    @abstractmethod
    def insert(self, table: Table) -> Any:
        """The dialect's INSERT, which has ON CONFLICT."""

    @abstractmethod
    def compare_and_set(self, saves: Sequence[Save], token: int) -> int:
        """In one commit, write each save that the log is ready for, with its part. Count them."""

    def close(self) -> None:
        self.engine.dispose()
