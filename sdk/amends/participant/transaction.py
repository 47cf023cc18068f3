"""A database transaction that a handler can use and cannot end (P4)."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from sqlalchemy import Connection, PoolProxiedConnection, RootTransaction, TextClause
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.sql.expression import RollbackToSavepointClause

from amends.participant import libpq
from amends.participant.errors import PREPARED_AMISS, CommandError
from amends.participant.sessions import GuardedSession, session_ended
from amends.participant.statements import Statement, Text

if TYPE_CHECKING:
    from amends.participant.database import Database

_ENDS_TRANSACTION = re.compile(
    r"\s*(commit|end|abort|begin|start\s+transaction|rollback(?!\s+(\w+\s+)?to\b))\b", re.IGNORECASE
)


def _lost() -> CommandError:
    return CommandError(
        "transaction_lost",
        "The handler ended its database transaction, or went on after a failed statement, so "
        "nothing was committed. To recover from a database error, use ctx.session.begin_nested().",
    )


class Begun(NamedTuple):
    """A transaction that was begun in the same message as the commit before it."""

    pooled: PoolProxiedConnection
    first_text: Text
    first_result: Any


class GuardedConnection(Connection):
    """While it is lent to a handler, commit and close do nothing and a rollback fails the attempt.

    A subclass, since event listeners would slow down every statement.
    """

    def __init__(self, database: "Database", begun: Begun | None, *, may_prepare: bool) -> None:
        engine = database.sync_engine
        # False spares joining the engine's listeners, where it has none.
        has_events = None if engine._has_events else False
        super().__init__(engine, begun.pooled if begun else None, has_events)
        self._planner, self._may_prepare = database.planner, may_prepare
        self._lent: RootTransaction | None = None
        self._begun = begun
        self._has_committed = False
        # Statements that travel with the commit, before it and after it.
        self.last_sql = self._next_sql = ""
        self._next_result: Any = None
        pooled = self.connection
        self._adapted = pooled.dbapi_connection
        # psycopg's connection, on which `libpq` can be used. None for other drivers.
        self.direct: Any = pooled.driver_connection if self.dialect.driver == "psycopg" else None

    def _send(self, sql: str, values: Sequence[object] | None = None, name: str = "") -> Any:
        """`libpq.send`, with failures reported as those of any other statement."""
        if not (self.in_transaction() and self._holds_direct()):
            raise _lost()
        try:
            return libpq.send(self.direct, sql, values, name)
        except BaseException as error:
            # PgBouncer hangs up on a name that it has not seen prepared.
            is_hung_up = name and self.direct.closed
            if is_hung_up or getattr(error, "sqlstate", None) in PREPARED_AMISS:
                self._planner.pause()
            self._handle_dbapi_exception(error, sql, None, None, None)

    def send_text(self, text: Text) -> Any:
        """With the transaction's BEGIN in the same message, if that is still to come."""
        if (begun := self._begun) is not None and begun.first_text == text:
            self._begun = None
            return begun.first_result
        return self._send(self._beginning() + self.sql_of(text))

    def send_with(self, statement: Statement, values: Sequence[object]) -> Any:
        """A statement with parameters needs a message of its own."""
        if beginning := self._beginning():
            self._send(beginning)
        return self._send(statement.sql, values, statement.name if self._prepare(statement) else "")

    def sql_of(self, text: Text) -> str:
        statement, literals = text
        if self._prepare(statement):
            return f"EXECUTE {statement.name}({','.join(literals)})"
        return statement.template.format(*literals)

    def _prepare(self, statement: Statement) -> bool:
        return self._may_prepare and self._planner.prepare(statement, self.info, self._send)

    def _beginning(self) -> str:
        if self._begun is not None:
            # It was begun for another command.
            self._begun = None
            return f"ROLLBACK;{libpq.begin(self.direct)}"
        is_idle = self.direct.pgconn.transaction_status == libpq.IDLE
        return libpq.begin(self.direct) if is_idle else ""

    def commit_and_begin(self, text: Text) -> Begun:
        """Needs `is_direct_and_healthy`. The result owns the connection, which this gives up."""
        self._next_sql = libpq.begin(self.direct) + self.sql_of(text)
        self.commit()
        begun = Begun(self.connection, text, self._next_result)
        self.direct = self._dbapi_connection = None
        super().close()
        return begun

    def lend(self) -> None:
        if self.direct is None:
            # Whatever ends the transaction, such as a deadlock that the handler swallows,
            # takes this savepoint with it.
            super().exec_driver_sql("SAVEPOINT amends_handler")
        self._lent = self.get_transaction()

    def take_back(self) -> None:
        """End the loan. Raises unless the transaction that was lent can still commit."""
        lent, self._lent = self._lent, None
        if lent is None or not lent.is_active or self.invalidated:
            raise _lost()
        if self.direct is not None:
            # After a failed statement, PostgreSQL answers COMMIT by rolling back, with no error.
            if not self._holds_direct() or self.direct.pgconn.transaction_status != libpq.HEALTHY:
                raise _lost()
            return
        try:
            super().exec_driver_sql("RELEASE SAVEPOINT amends_handler")
        except Exception as error:
            if self.invalidated:
                raise
            raise _lost() from error

    def abandon_loan(self) -> None:
        self._lent = None

    def release(self) -> None:
        """Roll back whatever is not committed, and return to the pool."""
        self._lent = None
        transaction = self.get_transaction()
        if transaction is not None and not transaction.is_active and not self.invalidated:
            # A COMMIT failed. SQLite then keeps the transaction open, and the pool would too.
            self.invalidate()
        elif self.is_direct_and_healthy():
            # psycopg's own rollback drops the prepared statements, which a refusal does not call
            # for. Closing the connection rolls back as well.
            try:
                libpq.send(self.direct, "ROLLBACK", None)
            except self.dialect.loaded_dbapi.Error:
                self.invalidate()
            except BaseException:
                self.invalidate()
                super().close()
                raise
        elif self._holds_direct() and not self._has_committed:
            # psycopg rolls back, or has done so.
            self._planner.doubt(self.info)
        super().close()

    def is_direct_and_healthy(self) -> bool:
        # A listener for commit or rollback expects to be called beforehand.
        return (
            self._holds_direct()
            and not (self._has_events or self.engine._has_events)
            and self.direct.pgconn.transaction_status == libpq.HEALTHY
        )

    def _holds_direct(self) -> bool:
        """Not once a handler has closed the pool's connection: another step may have it by now."""
        pooled = self._dbapi_connection
        return (
            self.direct is not None
            and pooled is not None
            and pooled.dbapi_connection is self._adapted
        )

    def begin(self) -> RootTransaction:
        if self._lent is not None:
            raise _lost()
        return super().begin()

    def commit(self) -> None:
        if self._lent is None:
            super().commit()

    def close(self) -> None:
        if self._lent is None:
            super().close()

    def execute(self, statement: Any, parameters: Any = None, **options: Any) -> Any:
        if isinstance(statement, TextClause):
            self._check_sql(statement.text)
        elif isinstance(statement, RollbackToSavepointClause) and self._holds_direct():
            # psycopg drops the prepared statements at this too.
            self._planner.doubt(self.info)
        return super().execute(statement, parameters, **options)

    def exec_driver_sql(self, statement: str, *args: Any, **options: Any) -> Any:
        self._check_sql(statement)
        return super().exec_driver_sql(statement, *args, **options)

    def _check_sql(self, sql: str) -> None:
        if self._lent is not None and _ENDS_TRANSACTION.match(sql):
            self.rollback()
            raise _lost()

    def _commit_impl(self) -> None:
        # Every other way to commit ends here, such as get_transaction().commit().
        if self._lent is not None or self._begun is not None:
            self.invalidate()
            raise _lost()
        if self._next_sql:
            self._next_result = self._send(f"{self.last_sql}COMMIT;{self._next_sql}")
            return
        if self.is_direct_and_healthy():
            self._send(f"{self.last_sql}COMMIT")
        elif self.last_sql:
            self._send(self.last_sql)
        super()._commit_impl()
        self._has_committed = True


class Loan:
    """A connection, as a handler may use it. Nothing is set up until the handler asks."""

    _is_lent = False
    _is_over = False
    _session: GuardedSession | None = None
    _async_session: AsyncSession | None = None

    def __init__(self, database: "Database", connection: GuardedConnection) -> None:
        self._database = database
        self._connection = connection

    def __enter__(self) -> "Loan":
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over = True
        self._connection.abandon_loan()
        if self._session is not None:
            self._session.discard()

    def connection(self) -> GuardedConnection:
        if self._is_over:
            session_ended()
        if not self._is_lent:
            self._connection.lend()
            self._is_lent = True
        return self._connection

    def session(self) -> GuardedSession:
        if self._session is None:
            if not self._database.is_async:
                # At once, since `session.bind` reaches the connection too. An async handler
                # cannot send a statement from here, nor use that attribute.
                self.connection()
            self._session = self._database.session(self._connection, self.connection)
        return self._session

    def async_session(self) -> AsyncSession:
        if self._async_session is None:
            self._async_session = self._database.async_session(self.session())
        return self._async_session

    @property
    def is_unused(self) -> bool:
        return self._session is None and not self._is_lent

    def in_savepoint(self) -> bool:
        in_session = self._session is not None and self._session.in_nested_transaction()
        return in_session or self._connection.in_nested_transaction()

    def finish(self) -> None:
        """Send the handler's last writes. Raises unless all of them can commit."""
        if self._session is not None:
            self._session.flush_all()
        if self._is_lent:
            self._is_lent = False
            self._connection.take_back()


class Scope(Protocol):
    """A database transaction or a part of one, rolled back unless committed."""

    def __enter__(self) -> GuardedConnection: ...
    def __exit__(self, *_: object) -> None: ...
    def commit(self) -> None: ...


class Savepoint:
    """Each command's part of a shared transaction, one after another."""

    def __init__(self, connection: GuardedConnection) -> None:
        self._connection = connection
        self._shared = connection.get_transaction()
        self._is_open = False

    def itself(self) -> "Savepoint":
        return self

    def check(self) -> None:
        """Raises if a command took the shared transaction down with it."""
        if self._is_open or self._shared is None or not self._shared.is_active:
            raise _lost()

    def __enter__(self) -> GuardedConnection:
        self.check()
        self._is_open = True
        self._connection.exec_driver_sql("SAVEPOINT amends_command")
        return self._connection

    def commit(self) -> None:
        self._connection.exec_driver_sql("RELEASE SAVEPOINT amends_command")
        self._is_open = False

    def __exit__(self, *_: object) -> None:
        if self._is_open:
            self._connection.exec_driver_sql("ROLLBACK TO SAVEPOINT amends_command")
            self.commit()
