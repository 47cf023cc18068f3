"""Under load, a step's commit and the next step's claim travel in one message, on psycopg.

Each step still has a database transaction of its own, in two round trips instead of three. The
price: should the next key be held, as by a command from before a takeover, this answer waits too.
"""

import time
from collections.abc import Callable
from typing import Self

from sqlalchemy.exc import DBAPIError

from amends.participant.database import Transaction
from amends.participant.handling import Handling
from amends.participant.job import Job
from amends.participant.transaction import Begun, GuardedConnection

# Then the connection goes back to the pool, which may wish to replace it.
_LONGEST_SECONDS = 1.0


class Chain:
    """The `Scope` of each of one worker's jobs in turn."""

    _transaction: Transaction
    _connection: GuardedConnection

    def __init__(self, handling: Handling, take_job: Callable[[], Job | None]) -> None:
        self._handling = handling
        self._take_job = take_job
        self._next_job: Job | None = None
        self._begun: Begun | None = None
        self._is_chained = False
        self._ends_at = 0.0

    def itself(self) -> Self:
        return self

    def next_job(self) -> Job | None:
        """The job that the last commit took from the queue. Call it after each job."""
        job, self._next_job = self._next_job, None
        if job is None and self._begun is not None:
            # It was claimed for a job that then did not run.
            with self:
                pass
        return job

    def __enter__(self) -> GuardedConnection:
        begun, self._begun = self._begun, None
        self._is_chained = begun is not None
        if begun is None:
            self._ends_at = time.monotonic() + _LONGEST_SECONDS
        self._transaction = Transaction(self._handling.database, begun, is_retried=True)
        self._connection = self._transaction.__enter__()
        return self._connection

    def commit(self) -> None:
        job = self._take_next()
        if not (job and (text := self._handling.first_text(job))):
            self._transaction.commit()
            return
        try:
            self._begun = self._connection.commit_and_begin(text)
        except DBAPIError as error:
            # Either job's statement may have failed, so the commit is in doubt. As after a lost
            # connection, the job runs again, by itself, and answers what its record says.
            self._connection.invalidate()
            error.connection_invalidated = True
            raise

    def __exit__(self, *_: object) -> None:
        self._transaction.__exit__()

    def _take_next(self) -> Job | None:
        handling = self._handling
        if (
            self._next_job is None
            and self._connection.is_direct_and_healthy()
            and time.monotonic() < self._ends_at
            and (self._is_chained or handling.database.can_spare(handling.settings.workers))
        ):
            self._next_job = self._take_job()
            return self._next_job
        return None
