"""What all systems share: starting processes, and running one measured, audited job."""

import json
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from sqlalchemy import Engine, create_engine, text

from benchmarks.audit import Ledger, create_accounts
from benchmarks.database import Server
from benchmarks.processes import Process, cpu_seconds, machine_cpu_seconds, resident_bytes
from benchmarks.programs.load import Job, Tally
from benchmarks.results import Run, percentile

# Each caller's share of each job has its own range of saga numbers.
_NUMBERS_PER_CALLER = 10**8
# A job that overruns by this much is lost, and its callers are killed.
_GRACE_SECONDS = 120


class Deployment(ABC):
    """One system's processes, with new databases."""

    def __init__(self, postgres: Server) -> None:
        self.postgres = postgres
        self.ledger = Ledger()
        self.processes: dict[str, list[Process]] = {}
        self.callers: list[Process] = []
        self._next_number = 0
        self._unaudited: list[tuple[Job, Tally]] = []
        self._cleanup = ExitStack()
        self.folder = Path(
            self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="amends-bench-"))
        )

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def count_finished(self) -> int:
        """By the system's own log."""

    def close(self) -> None:
        self._cleanup.close()

    def new_database(self, name: str, *, sqlite: bool = False) -> Engine:
        if sqlite:
            url = f"sqlite:///{self.folder / name}.db"
        else:
            url = self._cleanup.enter_context(self.postgres.new_database())
        engine = create_engine(url)
        self._cleanup.callback(engine.dispose)
        return engine

    def create_business(self, *, sqlite: bool = False) -> None:
        self.business = self.new_database("business", sqlite=sqlite)
        create_accounts(self.business)

    def spawn(
        self,
        role: str,
        command: Sequence[object],
        env: Mapping[str, str] | None = None,
        *,
        talks: bool = False,
    ) -> Process:
        process = Process(command, self.folder / f"{role}.log", env or {}, talks=talks)
        self._cleanup.callback(process.kill)
        self.processes.setdefault(role, []).append(process)
        return process

    def run(self, job: Job) -> Run:
        meter = Meter(self)
        tallies = self.send(job)
        run = meter.read(tallies, self.settle(job, tallies))
        self.audit()
        return run

    def send(self, job: Job) -> list[Tally]:
        """Share a job between the callers, and wait for their tallies."""
        callers = self.callers[: job.concurrency]
        for caller in callers:
            share = replace(
                job,
                concurrency=job.concurrency // len(callers),
                rate=job.rate / len(callers),
                limit=job.limit // len(callers),
                first=self._next_number,
            )
            self._next_number += _NUMBERS_PER_CALLER
            caller.send(json.dumps(asdict(share)))
        with self._time_limit(job.seconds + _GRACE_SECONDS):
            tallies = [Tally(**json.loads(caller.receive())) for caller in callers]
        self._unaudited += [(job, tally) for tally in tallies]
        return tallies

    def settle(self, job: Job, tallies: list[Tally]) -> float:
        """When the last saga finished."""
        return max(tally.ended for tally in tallies)

    def audit(self) -> None:
        while self._unaudited:
            self.ledger.add(*self._unaudited.pop())
        self.ledger.check_accounts(self.business)
        self.ledger.check_log(self.count_finished())

    @contextmanager
    def _time_limit(self, seconds: float) -> Iterator[None]:
        def give_up() -> None:
            for caller in self.callers:
                caller.abandon(f"It had no answer for all its sagas after {seconds:g} s.")

        timer = threading.Timer(seconds, give_up)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()


D_co = TypeVar("D_co", bound=Deployment, covariant=True)


class Setup(Protocol[D_co]):
    """A system with its settings. Equal ones share a deployment."""

    def deployment(self, postgres: Server) -> D_co: ...

    def describe(self) -> str: ...


class Meter:
    """The cost of a deployment's processes from now on."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._before = self._cpu()
        self._machine_before = machine_cpu_seconds()
        self._began = time.monotonic()

    def read(self, tallies: list[Tally], ended: float, began: float | None = None) -> Run:
        machine = machine_cpu_seconds() - self._machine_before
        elapsed = time.monotonic() - self._began
        cpu = {role: used - self._before.get(role, 0) for role, used in self._cpu().items()}
        sagas = sum(tally.count for tally in tallies)
        latencies = sorted(latency for tally in tallies for latency in tally.latencies)
        return Run(
            sagas=sagas,
            aborted=sum(len(tally.aborted) for tally in tallies),
            seconds=round(ended - (began or min(tally.began for tally in tallies)), 4),
            p50_ms=round(percentile(latencies, 50) * 1000, 3) if latencies else None,
            p99_ms=round(percentile(latencies, 99) * 1000, 3) if latencies else None,
            cpu_us={role: round(used / sagas * 1e6, 1) for role, used in cpu.items()},
            resident_mib={
                role: round(sum(resident_bytes(process.pid) for process in processes) / 2**20, 1)
                for role, processes in self._deployment.processes.items()
            },
            other_cores=round(max(0, machine - sum(cpu.values())) / elapsed, 2),
        )

    def _cpu(self) -> dict[str, float]:
        own = {
            role: sum(cpu_seconds(process.pid) for process in processes)
            for role, processes in self._deployment.processes.items()
        }
        return {**own, "PostgreSQL": cpu_seconds(self._deployment.postgres.pid)}


def scalar(engine: Engine, query: str) -> Any:
    with engine.connect() as connection:
        return connection.scalar(text(query))
