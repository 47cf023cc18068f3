"""Turns jobs into answers. Blocking, and it never raises for a command's failure."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from opentelemetry import context as otel_context
from opentelemetry import trace

from amends._shared.limits import MAX_ID_CHARS, MAX_KEY_CHARS, MAX_NAME_CHARS
from amends._shared.text import one_line
from amends.participant.chain import Chain
from amends.participant.errors import CommandError, Crash, describe, stack
from amends.participant.external import ExternalRunner
from amends.participant.handling import QUICK_SECONDS, Handling
from amends.participant.job import Job
from amends.participant.outcomes import LockTaken, RetryLater
from amends.participant.replies import Response, respond
from amends.participant.transaction import Savepoint
from amends.participant.transactional import run_transactional
from amends.v1 import participant_pb2 as pb

_log = logging.getLogger("amends.participant")


class Runner:
    def __init__(self, handling: Handling) -> None:
        self._handling = handling
        self._external = ExternalRunner(handling)
        self._shares = handling.database.kind == "sqlite"

    def run(self, job: Job, chain: Chain | None = None) -> Response:
        """In database transactions of its own."""
        try:
            return self._traced(job, self._run_alone, chain)
        except BaseException as error:
            return self.failure(job, error)

    def may_share(self, job: Job) -> bool:
        handler = job.action.handlers.get(job.phase) if job.action else None
        return self._shares and (handler is None or handler.is_quick)

    def run_together(self, jobs: Sequence[Job]) -> list[Response]:
        """Transactional jobs in one SQLite transaction, with a savepoint each and one commit.

        It may stop early: the answers are those of the first jobs.
        """
        responses: list[Response] = []
        try:
            scope = self._handling.database.transaction()
            with scope as connection:
                savepoint = Savepoint(connection)
                begin = savepoint.itself
                deadline = time.monotonic() + QUICK_SECONDS
                for job in jobs:
                    try:
                        response = self._traced(job, run_transactional, self._handling, begin)
                    except BaseException as error:
                        savepoint.check()
                        response = self.failure(job, error)
                    savepoint.check()
                    responses.append(response)
                    if time.monotonic() > deadline:
                        break
                scope.commit()
        except Exception:
            # The answers so far are void. Each job finds out alone what the record says.
            return [self.run(job) for job in jobs[: len(responses) + 1]]
        return responses

    def forget(self, keys: Iterable[str]) -> None:
        def delete() -> None:
            scope = self._handling.database.transaction()
            with scope as connection:
                self._handling.store.forget(connection, keys)
                scope.commit()

        self._handling.retrying(delete)

    def failure(self, job: Job, error: BaseException) -> Response:
        settings = self._handling.settings
        if isinstance(error, RetryLater):
            later = pb.RetryLater(reason=one_line(error.reason))
            if error.delay is not None:
                later.delay.FromTimedelta(error.delay)
            if isinstance(error, LockTaken):
                later.behind = error.holder
            return respond(job.phase, retry_later=later)
        if isinstance(error, Crash):
            return respond(job.phase, error=pb.Error(code="crashed", message="A simulated crash."))
        is_ours = threading.current_thread() is not threading.main_thread()
        if isinstance(error, KeyboardInterrupt) and not is_ours:
            raise error
        described = describe(error, reveal=settings.reveal_errors)
        command = job.command
        _log.error(
            "%s %s.%s failed (transaction %s, key %s): %s: %s%s",
            job.phase,
            settings.name,
            one_line(command.action, MAX_NAME_CHARS),
            one_line(command.transaction_id, MAX_ID_CHARS),
            one_line(command.key, MAX_KEY_CHARS),
            described.code,
            described.message,
            "" if isinstance(error, CommandError) else f"\n{stack(error).rstrip()}",
        )
        if settings.on_error is not None:
            settings.on_error(error)
        return respond(job.phase, error=described)

    def _traced(self, job: Job, run: Callable[..., Response], *args: object) -> Response:
        if job.span is None:
            return run(job, *args)
        token = otel_context.attach(trace.set_span_in_context(job.span, otel_context.Context()))
        try:
            return run(job, *args)
        finally:
            otel_context.detach(token)

    def _run_alone(self, job: Job, chain: Chain | None) -> Response:
        handling = self._handling
        if job.action is not None and job.action.is_external:
            return self._external.run(job)
        begin = chain.itself if chain else partial(handling.database.transaction, is_retried=True)
        return handling.retrying(run_transactional, job, handling, begin)
