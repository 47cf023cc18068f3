"""What an inbox does in the database: store events, then apply each once and in order.

An event is stored before it is acknowledged, and applied afterwards. So one that fails, or that
comes early, holds nothing up at the broker. Locks are taken in one order: the saga's version file,
then the event's row.
"""

import asyncio
import inspect
import logging
from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, select
from sqlalchemy.util import await_only

from amends.events._broker import Message
from amends.events._event import ERROR_HEADER, Event, Malformed, own_headers, valid_id
from amends.events._ids import made_ms, new_id, now_ms
from amends.events._inbox import EventContext, Inbox
from amends.events._queue import AT_ONCE, Queue, Row, failed, insert_or_lock, is_in_lane, new_row
from amends.events._spans import processing
from amends.events._tables import APPLIED, DEAD_LETTERS, WAITING
from amends.events._tables import inbox as table
from amends.participant.errors import CommandError, describe, is_transient, stack
from amends.participant.transaction import GuardedConnection

logger = logging.getLogger("amends.events")

# A deadlock or a dropped connection is not the event's fault, so it is repeated at no cost.
_FREE_REPEATS = 3


class Applier:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._outbox = inbox.outbox
        self._service = inbox.outbox.service
        self._files = inbox.outbox._files
        self._database = inbox.outbox._database
        self.queue = Queue(self._database, table, self._service, WAITING)

        self._insert = insert_or_lock(table, self._database.kind)
        mine = table.c.service == self._service
        among = table.c.id.in_(bindparam("ids", expanding=True))
        self._applied = select(table.c.id).where(mine, among, is_in_lane(table, APPLIED))
        # Not by service, which would offer the database a worse index. `postpone` tests that.
        self._held_for = select(table.c.id).where(table.c.waits_for == bindparam("id"))
        self._received = select(table.c.received_ms).where(mine, table.c.id == bindparam("id"))

    def store(self, messages: Sequence[Message]) -> None:
        """Keep the events that are new. The row of an applied one is still there to say so."""
        rows = {}
        for message in messages:
            id = valid_id(message) or new_id()
            headers = own_headers(message)
            row = new_row(self._service, WAITING, id, message.topic, headers, message.body)
            rows[id] = {**row, "received_ms": now_ms()}
        with self._database.transaction() as connection:
            connection.execute(self._insert, [rows[id] for id in sorted(rows)])
            connection.commit()

    def release(self, ids: Sequence[str]) -> None:
        with self._database.transaction() as connection:
            self.queue.postpone(connection, ids, AT_ONCE)
            connection.commit()

    def give_up(self, row: Row, reason: str) -> None:
        with self._database.transaction() as connection:
            if self.queue.lock(connection, row.id):
                self._bury(connection, row, reason)

    def apply(self, event: Event) -> None:
        """Apply the event, hold it for an earlier one, or record its failure."""
        is_recent = now_ms() < made_ms(event.id) + self._inbox._max_wait_ms
        if is_recent and event.type not in self._inbox._handlers:
            # A newer replica stored it, and will take it when its lease ends.
            return None
        for repeats_left in reversed(range(_FREE_REPEATS + 1)):
            try:
                return self._try(event)
            # A handler may await a task that was cancelled, or call a library that exits.
            except (Exception, asyncio.CancelledError, SystemExit) as error:
                if not (repeats_left and is_transient(error)):
                    return self._record_failure(event, error)
        return None

    def _try(self, event: Event) -> None:
        with self._database.transaction() as connection:
            saga = event.saga
            known = {} if saga is None else self._files.lock(connection, self._database.kind, saga)
            row = self.queue.lock(connection, event.id)
            if row is None:
                return  # Another relay has settled it.
            if self._files.is_too_old(event.id):
                reason = "The event is older than the retention, so it may have been applied."
                self._bury(connection, row, reason)
            elif saga is not None and (missing := self._missing(connection, event)):
                self._hold(connection, row, *missing)
            else:
                if saga is not None:
                    self._files.write(connection, saga, known, event.after, {event.kind: event.id})
                self._run(connection, event, row.failures + 1)

    def _missing(self, connection: Connection, event: Event) -> tuple[str, str] | None:
        """The id and kind of the latest earlier event that this inbox has yet to apply."""
        earlier = {
            id: kind
            for kind, id in event.after.items()
            if kind.partition("/")[2] in self._inbox._handlers and not self._files.is_too_old(id)
        }
        if earlier:
            for id in connection.scalars(self._applied, {"ids": list(earlier)}).all():
                del earlier[id]
        return max(earlier.items(), default=None)

    def _hold(self, connection: Connection, row: Row, missing: str, kind: str) -> None:
        received_ms = connection.execute(self._received, {"id": row.id}).scalar_one()
        until_ms = received_ms + self._inbox._max_wait_ms
        if now_ms() >= until_ms:
            self._bury(connection, row, f"The earlier event {kind} {missing} was not applied.")
            return
        self.queue.change(
            connection, [{"this_id": row.id, "due_ms": until_ms, "waits_for": missing}]
        )
        connection.commit()

    def _run(self, connection: GuardedConnection, event: Event, attempt: int) -> None:
        with processing(event, self._service, attempt):
            self._call_handler(connection, event, attempt)
            # Only after the handler: where a database commits behind our back, as MySQL does at
            # any DDL, the event must not read as applied.
            applied = {"lane": APPLIED, "due_ms": self._files.forget_ms(event.id), "size": 0}
            cleared = dict.fromkeys(("headers", "body", "error", "waits_for"))
            self.queue.change(connection, [{"this_id": event.id, **applied, **cleared}])
            if event.saga is not None:
                held = connection.scalars(self._held_for, {"id": event.id}).all()
                self.queue.postpone(connection, held, AT_ONCE)
            connection.commit()

    def _call_handler(self, connection: GuardedConnection, event: Event, attempt: int) -> None:
        handler = self._inbox._handlers.get(event.type)
        if handler is None:
            raise CommandError("no_handler", "This replica has no handler for the event's type.")
        payload = handler.decode(event.payload)
        connection.lend()
        session = self._database.session(connection)
        try:
            given = self._database.async_session(session) if handler.is_async else session
            context = EventContext(
                given, event.id, event.type, event.source, event.saga, attempt, self._outbox
            )
            result = handler.function(context, payload)
            if handler.is_async:
                result = await_only(result)
            if inspect.iscoroutine(result):
                result.close()
                raise CommandError(
                    "not_awaited", "The handler returned a coroutine that nothing awaits."
                )
            session.flush_all()
            connection.take_back()
        finally:
            session.discard()

    def _record_failure(self, event: Event, error: BaseException) -> None:
        described = describe(error)
        reason = f"{described.code}: {described.message}"
        logger.warning(
            "%s failed to apply %s %s. %s\n%s",
            *(self._service, event.type, event.id, reason, stack(error).rstrip()),
        )
        with self._database.transaction() as connection:
            row = self.queue.lock(connection, event.id)
            if row is None:
                return
            if row.failures + 1 >= self._inbox._max_attempts:
                self._bury(connection, row, reason)
                return
            self.queue.change(connection, [failed(row, reason)])
            connection.commit()

    def _bury(self, connection: Connection, row: Row, reason: str) -> None:
        """Move the event to the outbox as a dead letter. With no row left, it can be replayed."""
        message = row.message()
        headers = {**message.headers, ERROR_HEADER: reason}
        self.queue.delete(connection, [row.id])
        self._outbox._add(connection, DEAD_LETTERS, new_id(), row.subject, headers, message.body)
        connection.commit()
        logger.error("%s gave up on %s %s. %s", self._service, row.subject, row.id, reason)


def read_event(row: Row) -> Event | Malformed:
    try:
        return Event.from_message(row.message())
    except Malformed as error:
        return error
