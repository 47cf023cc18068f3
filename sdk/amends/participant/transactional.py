"""Runs a transactional action: its writes and its record commit together, exactly once."""

from collections.abc import Callable

from amends.participant import record as records
from amends.participant.handling import Call, Handling, Outcome
from amends.participant.job import Job
from amends.participant.outcomes import Refuse
from amends.participant.record import Record, State
from amends.participant.replies import Response, reply
from amends.participant.transaction import Loan, Scope


def run_transactional(job: Job, handling: Handling, begin: Callable[[], Scope]) -> Response:
    inputs = job.inputs()
    scope = begin()
    with scope as connection:
        slot = handling.claim(connection, job, handling.likely_done(job, inputs))
        if (response := handling.answer_without_handler(scope, slot, job)) is not None:
            return response
        found = slot.record
        with Loan(handling.database, connection) as loan:
            call = Call(job, handling.action_of(job), records.begun(found, job.phase, inputs), loan)
            try:
                record, response = call.outcome(handling.invoke(call))
                keeps_writes = True
            except Refuse as refuse:
                record, response = call.refusal(refuse)
                keeps_writes = records.refusal_keeps_writes(call.record, job.command.kind)
                if keeps_writes:
                    # So that the refusal frees the locks of this run too.
                    loan.finish()
                    slot.write(call.record_with_locks())
                # A handler that never used the database has no writes to roll back.
                keeps_writes |= loan.is_unused
            if keeps_writes:
                if record.state not in (State.PENDING, State.REFUSED):
                    call.context._write_on_done(loan)
                loan.finish()
        handling.after_handler(call)
        if keeps_writes:
            slot.commit(record, scope)
            return response
    return _store_refusal(handling, job, begin(), found, (record, response))


def _store_refusal(
    handling: Handling, job: Job, scope: Scope, found: Record | None, outcome: Outcome
) -> Response:
    """In a transaction of its own, which spares every step that succeeds a savepoint.

    The key was free in between. So the refusal counts only if the record is still the one that
    the handler saw, and otherwise the answer is the newer record's (P2).
    """
    record, response = outcome
    with scope as connection:
        slot = handling.claim(connection, job, record)
        if slot.record != found:
            return reply(handling.verdict(job, slot.record), job.phase, slot.record)
        slot.commit(record, scope)
    return response
