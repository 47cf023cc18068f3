"""Amends on a log that was filled beforehand. Steps are empty, so the log's cost shows."""

import os
import signal
import time
from dataclasses import dataclass
from datetime import timedelta

import sqlalchemy as sa

from amends import Client
from amends.v1.transaction_pb2 import STATE_ABORTED, STATE_COMMITTED
from amends_coordinator.core.uids import uid_floor
from amends_coordinator.store.tables import nodes, transactions
from benchmarks.audit import AuditError
from benchmarks.database import Server
from benchmarks.filling import fill
from benchmarks.processes import HOST, BenchmarkError, wait_until
from benchmarks.programs.amends_caller import plan_of
from benchmarks.programs.load import Job, Tally
from benchmarks.results import Run
from benchmarks.systems.amends import Amends, AmendsDeployment
from benchmarks.systems.deployment import Meter

_PLAIN = Amends(participant="plain")
_JOB = Job(action="empty")
_ORIGINALS = [f"original-{saga}" for saga in range(_JOB.refuse_every)]
# Past the default retention.
_EXPIRED_AGE = timedelta(days=8)
# More than clean-up can delete.
_EXPIRED_PER_SECOND = 10_000

_t = transactions.c


@dataclass(frozen=True)
class Retaining:
    count: int

    def deployment(self, postgres: Server) -> "RetainingDeployment":
        return RetainingDeployment(postgres, self.count)

    def describe(self) -> str:
        return _PLAIN.describe()


@dataclass(frozen=True)
class Interrupted:
    count: int

    def deployment(self, postgres: Server) -> "InterruptedDeployment":
        return InterruptedDeployment(postgres, self.count)

    def describe(self) -> str:
        return _PLAIN.describe()


class _Filled(AmendsDeployment):
    def __init__(self, postgres: Server, count: int) -> None:
        super().__init__(postgres, _PLAIN)
        self.count = count

    def start_originals(self, *, wait: bool) -> None:
        with Client(f"{HOST}:{self.node_ports[0]}") as client:
            for saga, id in enumerate(_ORIGINALS):
                plan = plan_of(_JOB, saga, list(self.participant_ports))
                (client.run if wait else client.start)(plan, id=id)

    def copy_originals(self) -> None:
        fill(self.log, _ORIGINALS, self.count)
        # A log that grew over days would have had both, and they must not fall into a run.
        with self.log.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql("VACUUM ANALYZE")
            connection.exec_driver_sql("CHECKPOINT")

    def count_where(self, condition: sa.ColumnElement[bool]) -> int:
        with self.log.connect() as connection:
            return connection.execute(sa.select(sa.func.count()).where(condition)).scalar_one()

    def delete_where(self, condition: sa.ColumnElement[bool]) -> None:
        with self.log.begin() as connection:
            connection.execute(transactions.delete().where(condition))


class RetainingDeployment(_Filled):
    """Clean-up has work during each of its runs, and none during another deployment's."""

    def start(self) -> None:
        super().start()
        self.start_originals(wait=True)
        if self.count:
            self.copy_originals()
        self.count_from_now()
        self.deleted_by_run: list[int] = []

    def run(self, job: Job) -> Run:
        if not self.count:
            return super().run(job)
        # By uid, since clean-up changes `retained_ms` where it only puts a deletion off.
        day_ago = uid_floor(int((time.time() - 86_400) * 1000))
        expired = _t.state.in_([STATE_COMMITTED, STATE_ABORTED]) & (_t.uid < day_ago)
        backlog = round((job.seconds + 1) * _EXPIRED_PER_SECOND)
        fill(self.log, _ORIGINALS, backlog, age=_EXPIRED_AGE, first=self.count)
        wait_until(lambda: self.count_where(expired) < backlog, "clean-up to begin", pause=0.05)
        before = self.count_where(expired)
        run = super().run(job)
        if not (left := self.count_where(expired)):
            raise BenchmarkError("Clean-up ran out of work before the run had ended.")
        self.deleted_by_run.append(before - left)
        self.delete_where(expired)
        return run


class InterruptedDeployment(_Filled):
    """A coordinator was killed with every saga's first command under way. Its lease has lapsed."""

    def start(self) -> None:
        super().start()
        self.run(_JOB)
        (participant,) = self.processes["participant"]
        os.kill(participant.pid, signal.SIGSTOP)
        self.start_originals(wait=False)
        self.processes["coordinator"].pop().kill()
        os.kill(participant.pid, signal.SIGCONT)
        self.copy_originals()
        self.delete_where(_t.id.in_(_ORIGINALS))
        with self.log.begin() as connection:
            connection.execute(nodes.delete())

    def recover(self) -> Run:
        meter = Meter(self)
        began = time.monotonic()
        self.start_coordinators()
        unfinished = sa.select(_t.id).where(_t.due_ms.is_not(None)).limit(1)

        def has_finished() -> bool:
            self.processes["coordinator"][0].check()
            with self.log.connect() as connection:
                return not connection.execute(unfinished).first()

        wait_until(has_finished, "recovery", seconds=60 + self.count / 100, pause=0.2)
        aborted = [saga for saga in range(self.count) if _JOB.refuses(saga)]
        run = meter.read([Tally(0, began, count=self.count, aborted=aborted)], time.monotonic())
        expected = (self.count - len(aborted), len(aborted))
        if (found := self.count_outcomes(_t.id.contains("-copy-"))) != expected:
            raise AuditError(f"Recovery committed and aborted {found} sagas, not {expected}.")
        return run
