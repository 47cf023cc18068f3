"""The load generator of every caller. It reads jobs from stdin and writes tallies to stdout."""

import asyncio
import json
import random
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

NAP_SECONDS = 0.05
SLOW_SECONDS = 2
CONTENDED_LOCKS = 8
# Odd, and near 2**32 over the golden ratio, so that its multiples spread evenly.
SCATTER = 2_654_435_761


@dataclass(frozen=True)
class Job:
    """What to run. The defaults are three steps in sequence, with every tenth saga refused."""

    action: str = "update"
    # How the caller builds and sends a saga. The peers know only "sequence".
    shape: str = "sequence"
    steps: int = 3
    payload_bytes: int = 0
    refuse_every: int = 10
    slow_every: int = 0
    concurrency: int = 1
    # Sagas offered a second, however slow the answers. Without it, each answer starts the next.
    rate: float = 0
    seconds: float = 1
    # Stop at this many sagas, if that comes first.
    limit: int = sys.maxsize
    first: int = 0

    def refuses(self, saga: int) -> bool:
        return _is_every(self.refuse_every, saga)

    def is_slow(self, saga: int) -> bool:
        return _is_every(self.slow_every, saga + 1)


def _is_every(period: int, saga: int) -> bool:
    return period > 0 and saga % period == period - 1


def saga_id(saga: int) -> str:
    """Scattered over an index, as random ids are."""
    return f"{saga * SCATTER % 2**32:08x}-saga-{saga}"


class Outcome(NamedTuple):
    committed: bool
    # When it went into an outbox, by the wall clock. Its outcome is then for the audit to check.
    queued: float | None = None


@dataclass
class Tally:
    """The sagas from `first` on that were started. A job ends when all of them have answered."""

    first: int
    began: float
    ended: float = 0
    count: int = 0
    aborted: list[int] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)
    queued: dict[str, float] = field(default_factory=dict)

    @property
    def sagas(self) -> range:
        return range(self.first, self.first + self.count)


class Schedule:
    """Hands out sagas with the time at which each is due.

    Latency counts from that time and not from the send. So at a fixed rate, a stall shows in
    every saga that it holds up, even when it holds up the caller too.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._arrivals = random.Random(0)
        self._lock = threading.Lock()
        self._due = time.monotonic()
        self.tally = Tally(job.first, began=self._due)

    def take(self) -> tuple[int, float] | None:
        job, tally = self._job, self.tally
        with self._lock:
            if job.rate:
                self._due += self._arrivals.expovariate(job.rate)
            else:
                self._due = time.monotonic()
            if tally.count and (self._due - tally.began > job.seconds or tally.count >= job.limit):
                return None
            tally.count += 1
            return job.first + tally.count - 1, self._due

    def finish(self, saga: int, due: float, outcome: Outcome) -> None:
        self.tally.ended = time.monotonic()
        if not outcome.committed:
            self.tally.aborted.append(saga)
        if outcome.queued:
            self.tally.queued[saga_id(saga)] = outcome.queued
        elif not self._job.is_slow(saga):
            self.tally.latencies.append(self.tally.ended - due)


async def drive_tasks(job: Job, run: Callable[[Job, int], Awaitable[Outcome]]) -> Tally:
    schedule = Schedule(job)

    async def work() -> None:
        for saga, due in iter(schedule.take, None):
            # uvloop rounds timers to a millisecond, and a saga must never start early.
            while (wait := due - time.monotonic()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(max(wait, 0.001))
            schedule.finish(saga, due, await run(job, saga))

    await asyncio.gather(*(work() for _ in range(job.concurrency)))
    return schedule.tally


def drive_threads(job: Job, run: Callable[[Job, int], Outcome]) -> Tally:
    schedule = Schedule(job)

    def work(_: int) -> None:
        for saga, due in iter(schedule.take, None):
            if (wait := due - time.monotonic()) > 0:
                time.sleep(wait)
            schedule.finish(saga, due, run(job, saga))

    with ThreadPoolExecutor(job.concurrency) as pool:
        list(pool.map(work, range(job.concurrency)))
    return schedule.tally


def jobs() -> Iterator[Job]:
    """Say that the caller is ready, then give each job as it comes."""
    print("ready", flush=True)
    for line in sys.stdin:
        yield Job(**json.loads(line))


def answer(tally: Tally) -> None:
    print(json.dumps(asdict(tally)), flush=True)
