"""Runs an external action: at least once, under a lease, with no database transaction open (P1)."""

import logging
from collections.abc import Callable
from typing import TypeVar

from amends.participant import record as records
from amends.participant.errors import CommandError, Crash, describe
from amends.participant.guard import Verdict
from amends.participant.handling import Call, Handling, Outcome
from amends.participant.job import Job
from amends.participant.leases import Leases
from amends.participant.outcomes import Refuse
from amends.participant.record import Ending, Record, State
from amends.participant.replies import Response, reply
from amends.participant.store import new_attempt_id
from amends.participant.transaction import Loan
from amends.v1 import participant_pb2 as pb

T = TypeVar("T")

_log = logging.getLogger("amends.participant")
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 5.0
_SUCCEEDED = (State.DONE, State.CONFIRMED, State.COMPENSATED)


class ExternalRunner:
    def __init__(self, handling: Handling) -> None:
        self._handling = handling
        self._leases = Leases(handling)

    def run(self, job: Job) -> Response:
        handling = self._handling
        attempt = new_attempt_id()
        call = handling.retrying(self._begin, job, attempt)
        if not isinstance(call, Call):
            return call

        failure: BaseException | None = None
        with self._leases.renewed(job.command.key, attempt):
            try:
                try:
                    outcome = call.outcome(handling.invoke(call))
                except Refuse as refuse:
                    outcome = call.refusal(refuse)
                handling.after_handler(call)
                # A function that has run once may not bear it again: an ORM object that was
                # flushed and rolled back is not inserted a second time.
                if call.context._on_done:
                    ending, record = self._end(call, attempt, outcome)
                else:
                    ending, record = handling.retrying(self._end, call, attempt, outcome)
                if ending is Ending.STORE:
                    return outcome[1]
            except Crash:
                raise
            except BaseException as error:
                failure = error
            if failure is not None:
                # Only the record can tell whether this attempt came too late for the undo.
                ending, record = self._insist(
                    job, "end an attempt", lambda: self._end(call, attempt, None)
                )
        if ending is Ending.UNDO_AGAIN:
            self._insist(job, "repeat the undo after a late attempt", lambda: self._undo_again(job))
        elif ending is Ending.STORE and failure is not None:
            raise failure
        return reply(handling.verdict(job, record), job.phase, record)

    def _begin(self, job: Job, attempt: str) -> Call | Response:
        handling = self._handling
        inputs = job.inputs()
        until_ms = self._leases.until_ms()
        likely = records.leased(records.begun(None, job.phase, inputs), attempt, until_ms)
        scope = handling.database.transaction(is_retried=True)
        with scope as connection:
            slot = handling.claim(connection, job, likely)
            if (response := handling.answer_without_handler(scope, slot, job)) is not None:
                return response
            record = records.begun(slot.record, job.phase, inputs)
            call = Call(job, handling.action_of(job), record, None)
            if call.handler is None:
                record, response = call.outcome(None)
                slot.commit(record, scope)
                return response
            # The wait for a connection or for the key may have used up much of the lease.
            if (fresh_ms := self._leases.until_ms()) - until_ms > 100:
                until_ms = fresh_ms
            slot.commit(records.leased(record, attempt, until_ms), scope)
        return call

    def _end(
        self, call: Call, attempt: str, outcome: Outcome | None
    ) -> tuple[Ending, Record | None]:
        """Store the outcome, or with none the interruption, if the attempt is still current."""
        database = self._handling.database
        scope = database.transaction(is_retried=not call.context._on_done)
        with scope as connection:
            slot = self._handling.store.find(connection, call.job.command.key)
            found = slot.record
            ending = records.ending(found, call.job.phase, attempt)
            if found is None or ending is Ending.DISCARD:
                return ending, found
            if ending is Ending.UNDO_AGAIN:
                record = records.reopened(found)
            elif outcome is None:
                record = records.interrupted(found)
            else:
                # An undo that is repeated for a late attempt has made its local writes already.
                if outcome[0].state in _SUCCEEDED and not found.undone:
                    with Loan(database, connection) as loan:
                        call.context._write_on_done(loan)
                        loan.finish()
                record = outcome[0]
            slot.commit(record, scope)
        return ending, record

    def _undo_again(self, late: Job) -> None:
        """The coordinator has had its answer, so no command will come for this."""
        request = pb.CompensateRequest(command=late.command)
        request.command.ClearField("expire_time")
        job = Job(request)
        job.action = late.action
        with self._handling.database.transaction() as connection:
            record = self._handling.store.find(connection, job.command.key).record
        if record is None or self._handling.verdict(job, record) is Verdict.UNDONE:
            return
        if self.run(job).WhichOneof("outcome") == "retry_later":
            raise CommandError("undo_running", "Another attempt at the undo is running.")

    def _insist(self, job: Job, what: str, work: Callable[[], T]) -> T:
        """Try until it succeeds, or the participant closes."""
        scheduler = self._handling.scheduler
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                return work()
            except (Crash, KeyboardInterrupt):
                raise
            # An async undo may fail with CancelledError, which is no Exception.
            except BaseException as error:
                is_last = scheduler.closing.is_set()
                _log.log(
                    logging.ERROR if is_last else logging.WARNING,
                    "Could not %s for the key %s, and %s: %s",
                    what,
                    job.command.key,
                    "the participant is closing" if is_last else "will try again",
                    describe(error, reveal=self._handling.settings.reveal_errors).message,
                )
                if is_last:
                    raise
            scheduler.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
