"""The results file."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

Metric = Literal["per_second", "p50_ms", "p99_ms", "total_cpu_us", "seconds"]


class Run(BaseModel):
    """One audited run. It lasts from the first start until the last saga has finished."""

    # Zero where something other than sagas was timed.
    sagas: int = 0
    aborted: int = 0
    seconds: float
    p50_ms: float | None = None
    p99_ms: float | None = None
    # For one saga, by process.
    cpu_us: dict[str, float] = {}
    resident_mib: dict[str, float] = {}
    # The cores that everything else on the machine kept busy meanwhile, the kernel included.
    other_cores: float = 0

    @property
    def per_second(self) -> float:
        return self.sagas / self.seconds

    @property
    def total_cpu_us(self) -> float:
        return sum(self.cpu_us.values())


class Row(BaseModel):
    label: str
    settings: str = ""
    runs: list[Run] = []

    def values(self, metric: Metric) -> list[float]:
        return [value for run in self.runs if (value := getattr(run, metric))]

    def median(self, metric: Metric) -> float:
        return statistics.median(self.values(metric))

    def cpu_us(self) -> dict[str, float]:
        names = self.runs[0].cpu_us if self.runs else {}
        return {name: statistics.median(run.cpu_us[name] for run in self.runs) for name in names}

    def other_cores(self) -> float:
        return statistics.median(run.other_cores for run in self.runs)


class Target(BaseModel):
    what: str
    value: float
    must_be: Literal["at least", "at most"]
    bound: float
    unit: str = "x"

    @property
    def holds(self) -> bool:
        return self.value >= self.bound if self.must_be == "at least" else self.value <= self.bound


class Share(BaseModel):
    """A part of one saga's CPU time."""

    process: str
    by: str
    place: str
    cpu_us: float


class Result(BaseModel):
    group: str = ""
    title: str = ""
    # The figure that the rows are compared by.
    metric: Metric = "per_second"
    rows: list[Row] = []
    targets: list[Target] = []
    notes: list[str] = []
    profile: list[Share] = []
    error: str = ""
    command: str = ""
    commit: str = ""


class Trial(BaseModel):
    """One trial of the search for a system's best settings."""

    setup: str
    concurrency: int
    per_second: float
    p50_ms: float
    # The median of several rounds, among the best of the single trials.
    is_final: bool = False


class Results(BaseModel):
    environment: dict[str, str] = {}
    # Every trial, by "<system>: <goal>".
    search: dict[str, list[Trial]] = {}
    workloads: dict[str, Result] = {}

    @classmethod
    def load(cls, path: Path) -> "Results":
        return cls.model_validate_json(path.read_bytes())

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".part")
        draft.write_text(self.model_dump_json(indent=1, exclude_defaults=True) + "\n")
        draft.replace(path)


def percentile(ordered: Sequence[float], percent: int) -> float:
    """By nearest rank."""
    return ordered[-(-len(ordered) * percent // 100) - 1]
