"""The parts of a command that both kinds of action share: the claim, the call and the outcome."""

import inspect
import random
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from amends._shared.codec import encode
from amends._shared.limits import MAX_NAME_CHARS, MAX_PAYLOAD_BYTES, MAX_PROGRESS_BYTES
from amends._shared.payloads import payload_bytes
from amends._shared.text import one_line, suggest
from amends.participant import record as records
from amends.participant.actions import Action, Handler
from amends.participant.context import AsyncContext, BaseContext, Context
from amends.participant.database import Database
from amends.participant.errors import CommandError, is_transient
from amends.participant.guard import Verdict, guard
from amends.participant.job import Job
from amends.participant.outcomes import Done, Pending, Refuse
from amends.participant.record import TOMBSTONE, Phase, Record
from amends.participant.replies import Response, reply
from amends.participant.settings import Settings
from amends.participant.statements import Text
from amends.participant.store import DONE, DONE_WANTING_CONFIRM, Slot, Store
from amends.participant.threads import Scheduler
from amends.participant.transaction import GuardedConnection, Loan, Scope
from amends.v1 import participant_pb2 as pb
from amends.v1.transaction_pb2 import STEP_KIND_PIVOT

T = TypeVar("T")
# The record to store, and the answer to give once it is committed.
Outcome = tuple[Record, Response]

# On SQLite, a handler that last took longer runs alone, so that it holds up nobody's commit.
QUICK_SECONDS = 0.02
_TRIES = 6
_REPLAYS = {Verdict.DONE, Verdict.REFUSED, Verdict.CONFIRMED, Verdict.UNDONE}


class Call:
    """A handler that is ready to run. Making one has no effect, and raises if it could not run."""

    __slots__ = ("action", "arguments", "context", "handler", "job", "record")

    def __init__(self, job: Job, action: Action[..., Any], record: Record, loan: Loan | None):
        self.job = job
        self.action = action
        self.record = record
        self.handler: Handler | None = action.handler_for(job.phase, job.command)
        is_async = self.handler is not None and self.handler.is_async
        self.context: BaseContext = (AsyncContext if is_async else Context)(job, record, loan)
        output = None
        if record.answer and (done := pb.Done.FromString(record.answer)).HasField("output"):
            output = done.output
        self.arguments = self.handler.arguments(job.command.payload, output) if self.handler else []

    def record_with_locks(self) -> Record:
        taken = self.context._locks
        return self.record._replace(locks=self.record.locks + taken) if taken else self.record

    def outcome(self, result: object) -> Outcome:
        """For a handler that returned."""
        phase, record = self.job.phase, self.record_with_locks()
        if result is not None:
            self._check_result(result)
        if self.context._unawaited_locks:
            raise CommandError("bad_lock", "In an async handler, write `await ctx.lock(...)`.")
        if phase is Phase.COMPENSATE:
            return records.compensated(record), reply(Verdict.UNDONE, phase, None)
        if phase is Phase.CONFIRM:
            return records.confirmed(record), reply(Verdict.CONFIRMED, phase, None)
        if isinstance(result, Pending):
            return _pending(record, result)

        response = pb.ExecuteResponse()
        done = response.done
        done.wants_confirm = bool(record.locks) or Phase.CONFIRM in self.action.handlers
        if isinstance(result, Done):
            done.label, result = result.label, result.output
        if result is not None:
            output = encode(result)
            if (size := payload_bytes(output)) <= MAX_PAYLOAD_BYTES:
                done.output.CopyFrom(output)
            elif self.action.is_external:
                done.output_dropped = True
            else:
                raise _too_large("output", size, MAX_PAYLOAD_BYTES, permanent=True)
        return records.done(record, done.SerializeToString()), response

    def refusal(self, refuse: Refuse) -> Outcome:
        """For a handler that refused. Raises where that does not count (P3)."""
        cause = refuse.__cause__ or refuse.__context__
        if cause is not None and is_transient(cause):
            # A broad `except` caught a deadlock or a lost connection. That is no business "no".
            raise cause
        kind = self.job.command.kind
        if problem := records.refusal_problem(self.record, self.job.phase, kind, refuse.no_effect):
            raise CommandError("cannot_refuse", f"{problem} It said: {refuse.reason}")
        refused = pb.Refused(
            code=one_line(refuse.code, MAX_NAME_CHARS), reason=one_line(refuse.reason)
        )
        record = records.refused(self.record, kind, refused.SerializeToString())
        return record, pb.ExecuteResponse(refused=refused)

    def _check_result(self, result: object) -> None:
        kind = result if isinstance(result, type) else type(result)
        if issubclass(kind, BaseException):
            problem = f"returned {kind.__name__}. Raise it instead"
        elif inspect.iscoroutine(result):
            result.close()
            problem = "returned a coroutine. Await it, and make the handler an `async def`"
        elif kind is Pending and self.job.phase is not Phase.EXECUTE:
            problem = "returned Pending, which only a step may. Raise RetryLater instead"
        else:
            return
        raise CommandError("bad_result", f"The {self.job.phase} handler {problem}.")


def _pending(record: Record, result: Pending) -> Outcome:
    progress = encode(result.progress)
    if (size := payload_bytes(progress)) > MAX_PROGRESS_BYTES:
        raise _too_large("progress", size, MAX_PROGRESS_BYTES, permanent=False)
    pending = pb.Pending(progress=progress)
    if result.check_after is not None:
        pending.check_after.FromTimedelta(result.check_after)
    return records.pending(record, progress.SerializeToString()), pb.ExecuteResponse(
        pending=pending
    )


def _too_large(what: str, size: int, limit: int, *, permanent: bool) -> CommandError:
    return CommandError(
        f"{what}_too_large",
        f"The handler's {what} is {size:,} bytes, and the limit is {limit:,}. "
        "Store the data, and return a reference to it.",
        permanent=permanent,
    )


class Handling:
    def __init__(
        self, settings: Settings, actions: Mapping[str, Action[..., Any]], database: Database
    ) -> None:
        self.settings = settings
        self.actions = actions
        self.database = database
        self.store = Store(database)
        self.scheduler = Scheduler(is_async=database.is_async)

    def claim(self, connection: GuardedConnection, job: Job, likely: Record) -> Slot:
        """Hold the job's key (P2). `likely` is what a new `Execute` will probably store."""
        key = job.command.key
        if job.phase is Phase.EXECUTE:
            slot = self.store.claim(connection, key, likely, is_new=True)
        elif job.phase is Phase.COMPENSATE:
            slot = self.store.claim(connection, key, TOMBSTONE, is_new=False)
        else:
            slot = self.store.find(connection, key)
        job.check_expiry(self.settings.now_ms())
        return slot

    def first_text(self, job: Job) -> Text | None:
        """What `claim` will send first, if that can share a message and is unlikely to wait."""
        command = job.command
        if job.phase is not Phase.EXECUTE:
            return self.store.finding_text(command.key)
        if command.HasField("waited"):
            # A repeat may well meet an earlier command that still holds the key.
            return None
        return self.store.claiming_text(command.key, self.likely_done(job, job.inputs()))

    def likely_done(self, job: Job, inputs: bytes | None) -> Record:
        confirms = job.action is not None and Phase.CONFIRM in job.action.handlers
        likely = DONE_WANTING_CONFIRM if confirms else DONE
        return likely if inputs is None else likely._replace(inputs=inputs)

    def verdict(self, job: Job, record: Record | None) -> Verdict:
        is_pivot = job.command.kind == STEP_KIND_PIVOT
        return guard(record, job.phase, pivot=is_pivot, now_ms=self.settings.now_ms())

    def answer_without_handler(self, scope: Scope, slot: Slot, job: Job) -> Response | None:
        """The guard's answer, or None where the handler must run."""
        verdict = self.verdict(job, slot.record)
        if verdict is Verdict.RUN:
            return None
        if verdict is Verdict.BURY:
            slot.commit(TOMBSTONE, scope)
        job.replayed = verdict in _REPLAYS
        return reply(verdict, job.phase, slot.record)

    def action_of(self, job: Job) -> Action[..., Any]:
        if job.action is None:
            name = one_line(job.command.action, MAX_NAME_CHARS)
            raise CommandError(
                "unknown_action",
                f"The participant {self.settings.name!r} has no action {name!r}. "
                f"{suggest(name, self.actions)}",
            )
        return job.action

    def invoke(self, call: Call) -> object:
        handler = call.handler
        if handler is None:
            return None
        started = time.monotonic()
        try:
            if handler.is_async:
                return self.scheduler.call_async(handler.function, call.context, *call.arguments)
            if call.action.is_external:
                return self.scheduler.call_blocking(handler.function, call.context, *call.arguments)
            return handler.function(call.context, *call.arguments)
        finally:
            handler.is_quick = time.monotonic() - started < QUICK_SECONDS

    def after_handler(self, call: Call) -> None:
        if self.settings.after_handler is not None and call.handler is not None:
            self.settings.after_handler(call.job.phase, call.job.command)

    def retrying(self, work: Callable[..., T], *args: Any) -> T:
        """Repeat a database transaction that lost a race or its connection."""
        for tried in range(_TRIES - 1):
            try:
                return work(*args)
            except Exception as error:
                if not is_transient(error):
                    raise
            self.scheduler.sleep(random.uniform(0, 0.002 * 3**tried))
        return work(*args)
