"""What a handler is given."""

import inspect
import random
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar, overload

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only, greenlet_spawn

from amends._shared.codec import decode
from amends._shared.text import one_line, suggest
from amends.participant import locks
from amends.participant.errors import CommandError
from amends.participant.outcomes import LockTaken, Refuse, check_duration
from amends.participant.record import Phase, Record, may_give_up_on_lock
from amends.v1.participant_pb2 import ExecuteRequest
from amends.v1.transaction_pb2 import Payload

if TYPE_CHECKING:
    from amends.participant.job import Job
    from amends.participant.transaction import Loan

T = TypeVar("T")
D = TypeVar("D")

_REQUIRED: Any = object()
_LOCK_WAIT = timedelta(seconds=5)
_LOCK_POLL_SECONDS = (0.01, 1.0)


class BaseContext:
    """What sync and async handlers have in common."""

    _locks: tuple[str, ...] = ()
    _on_done: tuple[Callable[[Any], object], ...] = ()
    _unawaited_locks = 0

    def __init__(self, job: "Job", record: Record, loan: "Loan | None") -> None:
        self._job = job
        self._record = record
        # None in an external action.
        self._loan = loan

    @property
    def key(self) -> str:
        """The step's idempotency key: the same in every attempt, and in the undo and confirm."""
        return self._job.command.key

    @property
    def transaction_id(self) -> str:
        """The caller's id for the transaction. It can be used again later, so it is not a key."""
        return self._job.command.transaction_id

    @property
    def step(self) -> str:
        """The step's name in the plan."""
        return self._job.command.step

    @property
    def abort_requested(self) -> bool:
        """The transaction wishes to abort: a pivot should withdraw and refuse, if it still can."""
        request = self._job.request
        return isinstance(request, ExecuteRequest) and request.abort_requested

    @property
    def interrupted(self) -> bool:
        """An earlier attempt ended with no answer, so it may have had its effect."""
        return self._record.interrupted

    @property
    def was_done(self) -> bool:
        """In an undo: the step was stored as done, so its `on_done` writes were committed."""
        return self._record.answer is not None

    @property
    def progress(self) -> Any:
        """What the last `Pending` carried, in JSON's own types. None on the first run."""
        return self.progress_as(Any)

    def progress_as(self, type: type[T]) -> T | None:
        """`progress`, read as that type."""
        stored = self._record.progress
        return decode(Payload.FromString(stored), type) if stored else None

    @overload
    def input(self, name: str, type: type[T]) -> T: ...
    @overload
    def input(self, name: str, type: type[T], *, default: D) -> T | D: ...
    @overload
    def input(self, name: str, type: Any = ..., *, default: Any = ...) -> Any: ...
    def input(self, name: str, type: Any = Any, *, default: Any = _REQUIRED) -> Any:
        """The output of an earlier step, which the plan names in this step's `uses`."""
        request = self._job.request
        if not isinstance(request, ExecuteRequest):
            request = ExecuteRequest.FromString(self._record.inputs or b"")
        if name in request.inputs:
            return decode(request.inputs[name], type)
        if default is not _REQUIRED:
            return default
        raise CommandError(
            "missing_input",
            f"The step has no input {name!r}. {suggest(name, request.inputs)} Name it in the "
            "plan's uses={...}; or pass default=, if its step may be skipped or give no output.",
        )

    def on_done(self, function: Callable[[Any], object]) -> None:
        """Have `function(session)` write to the database, once, together with the record.

        It runs only if this attempt's success is stored. An `async def` gets an `AsyncSession`.
        """
        if not callable(function):
            raise CommandError("bad_on_done", "Pass ctx.on_done a function that takes a session.")
        self._on_done += (function,)

    def _write_on_done(self, loan: "Loan") -> None:
        for function in self._on_done:
            if inspect.iscoroutinefunction(function):
                await_only(function(loan.async_session()))
            elif inspect.iscoroutine(result := function(loan.session())):
                result.close()
                raise CommandError(
                    "bad_on_done",
                    "A function given to ctx.on_done returned a coroutine. Pass an `async def`.",
                )

    def _own_loan(self, what: str, instead: str) -> "Loan":
        if self._loan is None:
            raise CommandError(
                "no_session",
                f"An external action holds no database transaction, so it has no {what}. {instead}",
            )
        return self._loan

    def _session_loan(self) -> "Loan":
        return self._own_loan("ctx.session", "Write through ctx.on_done(function_of_session).")

    def _lock(self, name: str, wait: timedelta) -> None:
        loan = self._own_loan("ctx.lock", "Take the lock in a transactional step before it.")
        command = self._job.command
        locks.check_name(name)
        check_duration("wait", wait)
        if self._job.phase is not Phase.EXECUTE:
            raise CommandError("bad_lock", "An undo or a confirm frees locks, and cannot take one.")
        if name in self._locks or name in self._record.locks:
            return
        if loan.in_savepoint():
            raise CommandError(
                "bad_lock", "Call ctx.lock outside begin_nested(), which could roll the lock back."
            )
        holder = locks.take(loan.connection(), name, command.key, command.transaction_id)
        if holder is None:
            self._locks += (name,)
            return
        reason = f"{one_line(name)} is locked by another transaction."
        waited = command.waited.seconds + command.waited.nanos / 1e9
        left = wait.total_seconds() - waited
        if left <= 0 and may_give_up_on_lock(self._record, command.kind):
            raise Refuse(reason, code="locked")
        shortest, longest = _LOCK_POLL_SECONDS
        delay = min(max(waited / 2, shortest), longest) * random.uniform(0.5, 1)
        raise LockTaken(reason, timedelta(seconds=min(delay, left) if left > 0 else delay), holder)


class Context(BaseContext):
    """The first argument of a `def` handler."""

    @property
    def session(self) -> Session:
        """Its writes commit together with the step's record, or not at all."""
        return self._session_loan().session()

    def lock(self, name: str, *, wait: timedelta = _LOCK_WAIT) -> None:
        """Hold a semantic lock until the transaction commits or aborts.

        While another transaction has it, the step is rolled back and tried again. After `wait`
        it is refused with the code "locked".
        """
        self._lock(name, wait)


class AsyncContext(BaseContext):
    """The first argument of an `async def` handler."""

    @property
    def session(self) -> AsyncSession:
        """Its writes commit together with the step's record, or not at all."""
        return self._session_loan().async_session()

    def lock(self, name: str, *, wait: timedelta = _LOCK_WAIT) -> Awaitable[None]:
        """`Context.lock`, to be awaited."""
        self._unawaited_locks += 1
        return _Lock(self, name, wait)


class _Lock:
    """Not a coroutine, so that a forgotten `await` fails the step instead of only warning."""

    def __init__(self, context: AsyncContext, name: str, wait: timedelta) -> None:
        self._context = context
        self._arguments = (name, wait)

    def __await__(self) -> Any:
        self._context._unawaited_locks -= 1
        return greenlet_spawn(self._context._lock, *self._arguments).__await__()
