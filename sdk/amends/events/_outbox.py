"""The outbox: starts and events, written in the service's own transaction."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

from sqlalchemy import Connection, func, select
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.util import greenlet_spawn

from amends._shared.codec import encode
from amends._shared.limits import MAX_PLAN_BYTES
from amends._shared.telemetry import trace_fields
from amends.client._durations import seconds_of
from amends.client._plans import Plan, plan_message
from amends.events._event import Event, check_id, check_service, check_type
from amends.events._ids import made_ms, new_id, now_ms
from amends.events._queue import AT_ONCE, new_row
from amends.events._spans import trace_creation
from amends.events._tables import EVENTS, SCHEMA, STARTS, outbox
from amends.events._version_file import VersionFiles
from amends.participant.database import Database, DatabaseLike, begin_writing, check_not_autocommit
from amends.participant.errors import SetupError
from amends.v1 import transaction_pb2 as pb
from amends.v1.coordinator_pb2 import StartRequest

T = TypeVar("T")
SyncSession = Session | scoped_session[Any] | Connection
AnyAsyncSession = AsyncSession | async_scoped_session[Any] | AsyncConnection

_INSERT = outbox.insert()
_NO_OUTPUTS = pb.View(max_output_bytes=0)


@dataclass(frozen=True)
class Backlog:
    """What is not delivered yet. `oldest` is the age of the oldest row that is not parked."""

    waiting: int
    parked: int
    oldest: timedelta


@dataclass(frozen=True)
class Parked:
    """A start that is not sent again until an operator says so."""

    id: str
    error: str


class Outbox:
    """A service's outbox. Writing to it needs no network: a `Relay` delivers what commits.

    `service` names the rows, and is the source of the events. `retention` is how long the
    service remembers an event, to know a repeat of it and to order the later ones.
    """

    def __init__(
        self,
        service: str,
        database: DatabaseLike | None = None,
        *,
        retention: timedelta = timedelta(days=14),
    ) -> None:
        check_service(service)
        positive_ms(retention, "retention")
        self.service = service
        self._files = VersionFiles(service, retention)
        self._bound = None if database is None else Database(database)
        # How to tell this process's relays of a new row, by lane.
        self._nudges: list[Mapping[str, Callable[[], None]]] = []

    def bind(self, database: DatabaseLike) -> Self:
        """Give the database later than the name."""
        if self._nudges:
            raise SetupError(f"The outbox {self.service!r} has a running relay. Stop it first.")
        self._bound = Database(database)
        return self

    def create_tables(self) -> None:
        """Create or upgrade the tables, the inbox's too. Safe at every start of every replica."""
        SCHEMA.upgrade(self._database)

    def start(self, plan: Plan | pb.Plan, *, id: str, session: SyncSession) -> None:
        """Start the plan if, and only if, the session's transaction commits."""
        check_id(id, "id")
        traceparent, tracestate = trace_fields()
        request = StartRequest(
            id=id,
            plan=plan_message(plan),
            traceparent=traceparent,
            tracestate=tracestate,
            view=_NO_OUTPUTS,
        )
        if request.plan.ByteSize() > MAX_PLAN_BYTES:
            raise ValueError(
                f"The plan {request.plan.name!r:.80} is larger than 16 MiB. "
                "Keep large data elsewhere, and pass a reference to it."
            )
        connection = self._join(session, "start")
        self._add(connection, STARTS, new_id(), id, {}, request.SerializeToString())

    def publish(
        self, type: str, payload: object = None, *, session: SyncSession, saga: str | None = None
    ) -> str:
        """Publish an event if, and only if, the session's transaction commits. Returns its id.

        It is applied after every event of the same `saga` that this service has published or
        handled, and after all that came before those.
        """
        check_type(type)
        if saga is not None:
            check_id(saga, "saga")
        encoded = encode(payload)
        connection = self._join(session, "publish")
        after = {} if saga is None else self._files.lock(connection, self._database.kind, saga)
        id = new_id(max(after.values(), default=""))
        event = Event(id, type, self.service, saga, after, encoded, *trace_creation(type, id, saga))
        message = event.to_message()
        if saga is not None:
            self._files.write(connection, saga, after, {event.kind: id})
        self._add(connection, EVENTS, id, type, message.headers, message.body)
        return id

    async def start_async(self, plan: Plan | pb.Plan, *, id: str, session: AnyAsyncSession) -> None:
        """`start`, for an async session."""
        await greenlet_spawn(self.start, plan, id=id, session=_sync_side(session, "start"))

    async def publish_async(
        self,
        type: str,
        payload: object = None,
        *,
        session: AnyAsyncSession,
        saga: str | None = None,
    ) -> str:
        """`publish`, for an async session."""
        inner = _sync_side(session, "publish")
        return await greenlet_spawn(self.publish, type, payload, session=inner, saga=saga)

    def backlog(self) -> Backlog:
        """For monitoring. Like the three methods below, it blocks."""
        is_waiting = outbox.c.due_ms.is_not(None)
        oldest_id = func.min(outbox.c.id)
        query = select(is_waiting, func.count(), oldest_id).where(outbox.c.service == self.service)
        groups = self._operate(lambda db: db.execute(query.group_by(is_waiting)).all())
        found = {bool(waits): (count, id) for waits, count, id in groups}
        waiting, oldest = found.get(True, (0, ""))
        age_ms = max(now_ms() - made_ms(oldest), 0) if oldest else 0
        return Backlog(waiting, found.get(False, (0, ""))[0], timedelta(milliseconds=age_ms))

    def parked(self, limit: int = 100) -> list[Parked]:
        """The starts that the coordinator turned down, or that grew too old; oldest first."""
        query = select(outbox.c.subject, outbox.c.error).where(*self._parked_rows())
        rows = self._operate(lambda db: db.execute(query.order_by(outbox.c.id).limit(limit)).all())
        return [Parked(id, error) for id, error in rows]

    def retry(self, id: str) -> None:
        """Send the parked start of that transaction again, as if it were new."""
        self._unpark(id, lambda: outbox.update().values(id=new_id(), due_ms=AT_ONCE, failures=0))
        self._nudge(STARTS)

    def discard(self, id: str) -> None:
        """Delete the parked start of that transaction."""
        self._unpark(id, outbox.delete)

    @property
    def _database(self) -> Database:
        if self._bound is None:
            raise SetupError(f"The outbox {self.service!r} has no database. Call bind() first.")
        return self._bound

    def _join(self, session: SyncSession, method: str) -> Connection:
        if isinstance(session, Connection):
            connection = session
        elif isinstance(session, Session | scoped_session):
            connection = session.connection()
        elif isinstance(session, AsyncSession | async_scoped_session | AsyncConnection):
            raise TypeError(f"The session is async. Write: await {method}_async(...).")
        else:
            raise TypeError(
                "session= takes the Session or the Connection that holds your transaction, "
                f"not {type(session).__name__}."
            )
        try:
            check_not_autocommit(connection)
        except SetupError:
            raise SetupError(
                "The session is in autocommit mode, so the outbox could not commit together with "
                "your own writes. Use one without isolation_level='AUTOCOMMIT'."
            ) from None
        if self._database.kind == "sqlite":
            if not connection.in_transaction():
                connection.begin()
            begin_writing(connection)
        return connection

    def _add(
        self,
        connection: Connection,
        lane: str,
        id: str,
        subject: str,
        headers: Mapping[str, str],
        body: bytes,
    ) -> None:
        connection.execute(_INSERT, new_row(self.service, lane, id, subject, headers, body))
        self._nudge(lane)

    def _nudge(self, lane: str) -> None:
        for nudges in tuple(self._nudges):
            if nudge := nudges.get(lane):
                nudge()

    def _parked_rows(self) -> tuple[Any, ...]:
        return outbox.c.service == self.service, outbox.c.lane == STARTS, outbox.c.due_ms.is_(None)

    def _unpark(self, id: str, statement: Callable[[], Any]) -> None:
        def change(connection: Connection) -> int:
            query = select(outbox.c.id).where(*self._parked_rows(), outbox.c.subject == id)
            rows = connection.scalars(query).all()
            for row in rows:
                connection.execute(statement().where(*self._parked_rows(), outbox.c.id == row))
            connection.commit()
            return len(rows)

        if not self._operate(change):
            raise LookupError(f"No start with the id {id!r:.300} is parked. See parked().")

    def _operate(self, work: Callable[[Connection], T]) -> T:
        if self._database.is_async:
            return self._database.administer(work)
        with self._database.sync_engine.connect() as connection:
            return work(connection)


def positive_ms(duration: timedelta, option: str) -> int:
    milliseconds = round(seconds_of(duration, option) * 1000)
    if milliseconds <= 0:
        raise ValueError(f"{option}= must be at least a millisecond.")
    return milliseconds


def _sync_side(session: AnyAsyncSession, method: str) -> SyncSession:
    if isinstance(session, async_scoped_session):
        session = session()
    if isinstance(session, AsyncSession):
        return session.sync_session
    if isinstance(session, AsyncConnection) and session.sync_connection is not None:
        return session.sync_connection
    raise TypeError(
        f"{method}_async() takes an AsyncSession or an open AsyncConnection, not "
        f"{type(session).__name__}. With a sync one, call {method}()."
    )
