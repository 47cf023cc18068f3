"""`ctx.session`: an ORM session that cannot end the step's database transaction (P4)."""

from collections.abc import Callable
from typing import Any, NoReturn

from sqlalchemy import Connection, TextClause
from sqlalchemy.orm import Session

from amends.participant.errors import CommandError


def session_ended() -> NoReturn:
    raise CommandError(
        "session_ended", "ctx.session was used after its handler had ended. Open one of your own."
    )


class GuardedSession(Session):
    """Its writes commit with the record, or not at all."""

    # Gives the connection at each use, and raises once the handler has ended.
    borrow: Callable[[], Connection]

    def commit(self) -> None:
        self.flush()

    def close(self) -> None:
        """Does nothing: closing would drop the objects that are not flushed yet."""

    def reset(self) -> None:
        """Does nothing, like `close`."""

    def get_bind(self, *args: Any, **options: Any) -> Any:
        return self.borrow()

    def flush_all(self) -> None:
        self.flush()
        # Closing the session would roll back a savepoint that the handler left open.
        while (savepoint := self.get_nested_transaction()) is not None:
            savepoint.commit()

    def discard(self) -> None:
        if super().in_transaction():
            super().close()
        # This also ends a reference cycle, which would leave each step's objects to the collector.
        self.borrow = session_ended


def _joined_first(method: Callable[..., Any]) -> Any:
    def joined(session: "PlainSession", *args: Any, **options: Any) -> Any:
        is_behind, session._is_behind = session._is_behind, False
        # After a failed flush it has joined already, and awaits its rollback.
        if is_behind and session.is_active:
            session.connection()
        return method(session, *args, **options)

    return joined


class PlainSession(GuardedSession):
    """Where the service gave no sessionmaker. Plain SQL goes past the ORM while that is idle.

    Beginning and closing a session cost half as much as a statement.
    """

    # The connection has run a statement, and the session has not begun.
    _is_behind = False

    def execute(self, statement: Any, params: Any = None, **options: Any) -> Any:
        if options or self._needs_orm(statement):
            return super().execute(statement, params, **options)
        self._is_behind = True
        return self.borrow().execute(statement, params or {})

    # Whatever shows or ends the session's transaction must take those statements in.
    begin = _joined_first(Session.begin)
    get_transaction = _joined_first(Session.get_transaction)
    in_transaction = _joined_first(Session.in_transaction)
    invalidate = _joined_first(Session.invalidate)
    rollback = _joined_first(Session.rollback)

    def discard(self) -> None:
        self._is_behind = False
        super().discard()

    def _needs_orm(self, statement: object) -> bool:
        if not isinstance(statement, TextClause) or super().in_transaction():
            return True
        # Made on first use, which a listener of this very session has caused.
        events = vars(self).get("dispatch") or _COMMON_EVENTS
        return bool(
            events.do_orm_execute
            or events.after_begin
            or events.after_transaction_create
            or events.after_transaction_end
        )


# It shows the listeners of the classes, whenever they are added.
_COMMON_EVENTS = PlainSession().dispatch
