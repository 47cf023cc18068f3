"""Runs rows in alternating rounds, and keeps only the deployments that they need."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from benchmarks.database import Server
from benchmarks.profiling import profile
from benchmarks.programs.load import Job
from benchmarks.results import Result, Results, Row, Run, Share
from benchmarks.systems.deployment import Deployment, Setup

D = TypeVar("D", bound=Deployment)

_WARM_UP_SECONDS = 0.4


@dataclass(frozen=True)
class Options:
    rounds: int = 3
    scale: float = 1
    peers: bool = True
    reuse_search: bool = False
    profile: tuple[str, ...] = ()
    # Where profiles are written.
    folder: Path = field(default_factory=Path)


class Entrant(NamedTuple):
    """What one row measures."""

    label: str
    setup: Setup[Deployment]
    job: Job

    def describe(self) -> str:
        job = self.job
        load = f"{job.rate:.0f} a second" if job.rate else f"{job.concurrency} at a time"
        return "; ".join(filter(None, [self.setup.describe(), load]))


class Bench:
    def __init__(
        self, postgres: Server, options: Options, results: Results, selected: list[str]
    ) -> None:
        self.postgres = postgres
        self.options = options
        self.results = results
        self.selected = selected
        self.searched = set(results.search) if options.reuse_search else set()
        self._deployments: dict[Setup[Deployment], Deployment] = {}
        self._workload = ""
        self._shares: list[Share] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.keep_only([])

    def perform(self, name: str, measure: Callable[["Bench"], Result]) -> Result:
        self._workload, self._shares = name, []
        try:
            result = measure(self)
        except BaseException:
            # Their databases can no longer be accounted for.
            self.keep_only([])
            raise
        result.profile = self._shares
        return result

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.options.scale))

    def compare(self, *entrants: Entrant) -> list[Row]:
        rows = self.alternate(entrants)
        if self.options.profile:
            self._profile(entrants[0])
        return rows

    def alternate(self, entrants: Sequence[Entrant]) -> list[Row]:
        """Each round runs every entrant once, and begins with the next one."""
        self.keep_only(entrant.setup for entrant in entrants)
        for entrant in entrants:
            self.warm_up(entrant.setup, entrant.job)
        rows = [Row(label=entrant.label, settings=entrant.describe()) for entrant in entrants]
        for first in range(self.options.rounds):
            for turn in range(first, first + len(entrants)):
                index = turn % len(entrants)
                rows[index].runs.append(self.run(entrants[index]))
        return rows

    def run(self, entrant: Entrant) -> Run:
        run = self.deploy(entrant.setup).run(self._at_scale(entrant.job))
        print(
            f"  {entrant.label} ({entrant.describe()}): {run.per_second:,.0f}/s, "
            f"p50 {run.p50_ms} ms, p99 {run.p99_ms} ms, {run.total_cpu_us:,.0f} us of CPU",
            file=sys.stderr,
        )
        return run

    def warm_up(self, setup: Setup[Deployment], job: Job) -> None:
        """Fill the pools and the caches of statements, in a run that is audited but not timed."""
        job = replace(job, seconds=_WARM_UP_SECONDS, slow_every=0)
        self.deploy(setup).run(self._at_scale(job))

    def deploy(self, setup: Setup[D]) -> D:
        if setup not in self._deployments:
            # Listed before it starts, so that one which fails half-way is closed too.
            self._deployments[setup] = setup.deployment(self.postgres)
            self._deployments[setup].start()
        return self._deployments[setup]  # type: ignore[return-value]

    def keep_only(self, setups: Iterable[Setup[Deployment]]) -> None:
        for setup in self._deployments.keys() - set(setups):
            self._deployments.pop(setup).close()

    def _at_scale(self, job: Job) -> Job:
        return replace(job, seconds=job.seconds * self.options.scale)

    def _profile(self, entrant: Entrant) -> None:
        deployment = self.deploy(entrant.setup)
        wanted = self.options.profile
        roles = [role for role in deployment.processes if "all" in wanted or role in wanted]
        stem = self.options.folder / self._workload
        job = self._at_scale(replace(entrant.job, seconds=max(entrant.job.seconds, 8)))
        self._shares = profile(deployment, job, roles, stem)
