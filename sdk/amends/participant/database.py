"""A service's database, however it was given, behind one blocking interface.

Code that uses it is written once, on sync connections. With an async engine, that code runs on an
event loop inside SQLAlchemy's greenlet bridge: see `threads.py`.
"""

import asyncio
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, async_sessionmaker
from sqlalchemy.orm import Session, sessionmaker
from sqlalchemy.pool import QueuePool, SingletonThreadPool, StaticPool
from sqlalchemy.util import await_only, greenlet_spawn

from amends._shared.text import one_line
from amends.participant.errors import SetupError
from amends.participant.sessions import GuardedSession, PlainSession
from amends.participant.statements import Planner
from amends.participant.transaction import Begun, GuardedConnection

T = TypeVar("T")
DatabaseLike = str | URL | Engine | AsyncEngine | sessionmaker[Any] | async_sessionmaker[Any]

_KINDS = {"postgresql": "postgresql", "sqlite": "sqlite", "mysql": "mysql", "mariadb": "mysql"}
# For a URL that names no driver: the one that our extra installs.
_DRIVERS = {
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
    "mysql": "mysql+pymysql",
    "mariadb": "mariadb+pymysql",
}
_ASYNC_DRIVERS = {
    "postgresql": "postgresql+psycopg_async",
    "sqlite": "sqlite+aiosqlite",
    "mysql": "mysql+asyncmy",
}
_EXTRAS = {"psycopg": "amends[postgres]", "pymysql": "amends[mysql]"}
_SQLITE_BUSY_SECONDS = 30
# For lease renewals and the service's own queries, while every worker holds a connection.
_SPARE_CONNECTIONS = 8


class Database:
    def __init__(self, source: DatabaseLike, *, pool_size: int = 16) -> None:
        self.source = source
        self.owns_engine = isinstance(source, str | URL)
        session_class: type[Session] = Session
        self._async_session_class: type[AsyncSession] = AsyncSession
        options: dict[str, Any] = {}
        given: object = source
        if isinstance(source, str | URL):
            given = _create_engine(source, pool_size)
        elif isinstance(source, sessionmaker | async_sessionmaker):
            options = dict(source.kw)
            given = options.pop("bind", None)
            if given is None or options.pop("binds", None):
                raise SetupError(
                    "The sessionmaker must be bound to exactly one engine, since a step's writes "
                    "and its record share one transaction."
                )
            if isinstance(source, sessionmaker):
                session_class = source.class_
            else:
                self._async_session_class = source.class_
                chosen = options.pop("sync_session_class", None) or source.class_.sync_session_class
                session_class = chosen.class_ if isinstance(chosen, sessionmaker) else chosen
        if not isinstance(given, Engine | AsyncEngine):
            raise SetupError(
                "The database must be a URL, an Engine, an AsyncEngine or a sessionmaker, "
                f"not a {type(given).__name__}."
            )
        self.engine: Engine | AsyncEngine = given
        self.sync_engine = given if isinstance(given, Engine) else given.sync_engine
        self.dialect = self.sync_engine.dialect
        self.is_async = self.dialect.is_async
        self.kind = _check_engine(self.sync_engine)

        self._session_class: Any = (
            PlainSession
            if session_class is Session
            else type("Session", (GuardedSession, session_class), {})
        )
        self._session_options = {**options, "join_transaction_mode": "rollback_only"}
        # psycopg drops every prepared statement at a rollback, which a shared engine sees often.
        self.planner = Planner(is_on=self.owns_engine)
        # SQLite has one writer. Its own way to wait for a turn is to sleep and try again.
        self._writer = threading.Lock()
        self._async_writers: WeakKeyDictionary[object, asyncio.Lock] = WeakKeyDictionary()

    def can_spare(self, connections: int) -> bool:
        """Whether that many can stay out of the pool between steps, with nobody the worse."""
        pool = self.sync_engine.pool
        is_roomy = isinstance(pool, QueuePool) and pool.size() > connections
        listeners = pool.dispatch
        return is_roomy and not (listeners.checkout or listeners.checkin or listeners.reset)

    def transaction(self, *, is_retried: bool = False) -> "Transaction":
        """A context manager for a connection in a new transaction, rolled back unless committed.

        Work that `is_retried` after a transient error may use prepared statements.
        """
        return Transaction(self, is_retried=is_retried)

    def session(
        self, connection: GuardedConnection, borrow: Callable[[], Connection] | None = None
    ) -> GuardedSession:
        """A session for a handler. With no `borrow`, call `connection.lend()` first."""
        session: GuardedSession = self._session_class(bind=connection, **self._session_options)
        session.borrow = borrow or (lambda: connection)
        return session

    def async_session(self, session: GuardedSession) -> AsyncSession:
        """The same session, for an async handler."""
        if not self.is_async:
            raise SetupError(f"An `async def` that uses the session {self.async_advice()}")
        factory: Any = lambda **_: session  # noqa: E731
        return self._async_session_class(sync_session_class=factory)

    def async_advice(self) -> str:
        return (
            f"needs an async engine, and {self.dialect.driver} would block the event loop. "
            f"Give the participant an AsyncEngine or a {_ASYNC_DRIVERS[self.kind]}:// URL, "
            "or use plain `def`."
        )

    def administer(self, work: Callable[[Connection], T]) -> T:
        """Run set-up work on a connection of its own, from any thread, with or without a loop.

        The engine's pool stays empty, so no connection is tied to the wrong event loop or is
        inherited by a forked worker.
        """
        if not self.is_async:
            return self._administer(work)
        with ThreadPoolExecutor(1) as thread:
            result: T = thread.submit(asyncio.run, greenlet_spawn(self._administer, work)).result()
        return result

    def _administer(self, work: Callable[[Connection], T]) -> T:
        pool = self.sync_engine.pool.recreate()
        try:
            try:
                pooled = pool.connect()
            except (self.dialect.loaded_dbapi.Error, OSError, DBAPIError) as error:
                reason = one_line(str(error).strip().partition("\n")[0], 200)
                raise SetupError(f"Cannot connect to {self}: {reason}") from None
            with Connection(self.sync_engine, pooled) as connection:
                check_not_autocommit(connection)
                return work(connection)
        finally:
            pool.dispose()

    def __str__(self) -> str:
        # A password can also stand in the query.
        return self.sync_engine.url.set(query={}).render_as_string(hide_password=True)

    def _take_turn(self) -> Callable[[], None]:
        if not self.is_async:
            self._writer.acquire()
            return self._writer.release
        writer = self._async_writers.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        await_only(writer.acquire())
        return writer.release


class Transaction:
    __slots__ = ("_begun", "_connection", "_database", "_end_turn", "_is_retried")

    def __init__(
        self, database: Database, begun: Begun | None = None, *, is_retried: bool = False
    ) -> None:
        self._is_retried = is_retried
        self._database = database
        self._begun = begun
        self._connection: GuardedConnection | None = None
        self._end_turn: Callable[[], None] | None = None

    def __enter__(self) -> GuardedConnection:
        database = self._database
        if database.kind == "sqlite":
            self._end_turn = database._take_turn()
        try:
            connection = self._connection = GuardedConnection(
                database, self._begun, may_prepare=self._is_retried
            )
            connection.begin()
            if database.kind == "sqlite":
                begin_writing(connection)
        except BaseException:
            self.__exit__()
            raise
        return connection

    def commit(self) -> None:
        if self._connection is not None:
            self._connection.commit()

    def __exit__(self, *_: object) -> None:
        try:
            if self._connection is not None:
                self._connection.release()
        finally:
            if self._end_turn is not None:
                self._end_turn()


def begin_writing(connection: Connection) -> None:
    """Take SQLite's write lock now. By default its driver begins only at the first write."""
    driver: Any = connection.connection.driver_connection
    if not driver.in_transaction:
        connection.exec_driver_sql("BEGIN IMMEDIATE")


def _create_engine(given: str | URL, pool_size: int) -> Engine | AsyncEngine:
    try:
        url = make_url(given)
        url = url.set(drivername=_DRIVERS.get(url.drivername, url.drivername))
        url.get_dialect()
    except (ArgumentError, ValueError):
        # Not quoted, since it may hold a password.
        raise SetupError(
            "The database is not a URL that SQLAlchemy knows. Write it like sqlite:///service.db "
            "or postgresql://user@host/name."
        ) from None
    _check_url(url)
    is_sqlite = url.get_backend_name() == "sqlite"
    try:
        engine = create_engine(
            url,
            # An overflow would be closed and opened again whenever the load wavers.
            pool_size=pool_size + _SPARE_CONNECTIONS,
            max_overflow=0,
            pool_use_lifo=True,
            hide_parameters=True,
            connect_args={"timeout": _SQLITE_BUSY_SECONDS} if is_sqlite else {},
        )
    except ImportError as error:
        driver = url.get_driver_name().removesuffix("_async")
        raise SetupError(
            f"The driver for {url.drivername} is missing: "
            f"pip install '{_EXTRAS.get(driver, driver)}'."
        ) from error
    if is_sqlite:
        event.listen(engine, "connect", _use_write_ahead_log)
    return AsyncEngine(engine) if engine.dialect.is_async else engine


def _use_write_ahead_log(connection: Any, _: object) -> None:
    cursor = connection.cursor()
    deadline = time.monotonic() + _SQLITE_BUSY_SECONDS
    while True:
        try:
            cursor.execute("PRAGMA journal_mode=WAL")
            break
        except sqlite3.OperationalError as error:
            # Two processes that switch a new file at once get this at once, whatever the timeout.
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    cursor.execute("PRAGMA synchronous=FULL")
    cursor.close()


def _check_url(url: URL) -> str:
    kind = _KINDS.get(url.get_backend_name())
    if kind is None:
        raise SetupError(
            f"{url.get_backend_name()} is not supported. Use PostgreSQL, MySQL, MariaDB or SQLite."
        )
    name = url.database or ":memory:"
    if kind == "sqlite" and (":memory:" in name or url.query.get("mode") == "memory"):
        raise SetupError(
            "An in-memory SQLite database is a different one for each connection. "
            "Use a file, such as sqlite:///service.db."
        )
    return kind


def _check_engine(engine: Engine) -> str:
    kind = _check_url(engine.url)
    if isinstance(engine.pool, StaticPool | SingletonThreadPool):
        raise SetupError(
            f"A {type(engine.pool).__name__} would let steps share one database transaction. "
            "Use SQLAlchemy's default pool."
        )
    if engine.get_execution_options().get("schema_translate_map", {}).get(None):
        raise SetupError(
            "schema_translate_map cannot move the SDK's tables out of the default schema. "
            "Set the connection's search_path instead."
        )
    return kind


def check_not_autocommit(connection: Connection) -> None:
    driver: Any = connection.connection.dbapi_connection
    if connection.dialect.name == "sqlite":
        # Here isolation_level=None is common and harmless, since we send BEGIN ourselves. But with
        # this attribute of Python 3.12, the driver's commit() does nothing.
        autocommit = getattr(driver, "autocommit", None) is True
        chosen = getattr(connection.dialect, "_on_connect_isolation_level", None)
        autocommit |= "AUTOCOMMIT" in (
            chosen,
            connection.get_execution_options().get("isolation_level"),
        )
    else:
        autocommit = connection.dialect.detect_autocommit_setting(driver)
    if autocommit:
        raise SetupError(
            "The engine is in autocommit mode, so a step's writes could not commit together with "
            "its record. Give the participant an engine without isolation_level='AUTOCOMMIT'."
        )
