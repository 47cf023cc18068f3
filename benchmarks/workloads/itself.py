"""Amends against itself: what must not make it slow."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from benchmarks.bench import Bench, Entrant
from benchmarks.processes import BenchmarkError
from benchmarks.programs.load import NAP_SECONDS, SLOW_SECONDS, Job
from benchmarks.results import Metric, Result, Row, Target
from benchmarks.systems.amends import Amends
from benchmarks.systems.large_logs import Retaining

SDK = Amends()
PLAIN = Amends(participant="plain")
UPDATE = Job(concurrency=128, seconds=2)
EMPTY = Job(action="empty", concurrency=512, seconds=2)
ALONE = Job(action="empty", refuse_every=0, seconds=0.6)

_COMMIT_DELAY_MS = 10
_RETAINED = 1_000_000
# What "linear", "does not move" and "flat" allow for noise.
_LINEAR = 1.25
_UNMOVED = 1.25
_FLAT = 0.1


def _ratio(row: Row, base: Row, metric: Metric = "per_second") -> float:
    return row.median(metric) / base.median(metric)


def _keeps(what: str, value: float, bound: float) -> Target:
    return Target(what=what, value=value, must_be="at least", bound=bound)


def traced(bench: Bench) -> Result:
    setup = Amends(traced=True)
    bench.keep_only([setup, SDK])
    deployment = bench.deploy(setup)
    # So few that no exporter's queue can overflow, with the same share of refusals.
    deployment.run(replace(UPDATE, concurrency=1, limit=UPDATE.refuse_every, seconds=60))
    expected = deployment.spans_per_saga()
    on, off = bench.compare(
        Entrant("every trace exported", setup, UPDATE), Entrant("untraced", SDK, UPDATE)
    )
    arrived = deployment.spans_per_saga()
    return Result(
        title="Tracing",
        rows=[on, off],
        targets=[
            _keeps("throughput, against untraced", _ratio(on, off), 0.8),
            _keeps("spans that arrived, against a light load", arrived / expected, 0.99),
        ],
        notes=[f"{arrived:.1f} spans arrived for each saga."],
    )


def slow_disk(bench: Bench) -> Result:
    delayed = replace(PLAIN, commit_delay_ms=_COMMIT_DELAY_MS)
    crowd = replace(EMPTY, concurrency=2048)
    label = f"{_COMMIT_DELAY_MS} ms added to each commit"
    bench.keep_only([delayed, PLAIN])
    alone = bench.run(Entrant(label, delayed, replace(ALONE, limit=11, seconds=600)))
    # A saga waits for two saves: its start and its end.
    if (alone.p50_ms or 0) < 2 * _COMMIT_DELAY_MS:
        raise BenchmarkError(f"One saga took {alone.p50_ms} ms, so its commits were not delayed.")
    rows = bench.compare(
        *(Entrant(label, delayed, job) for job in (EMPTY, crowd)),
        *(Entrant("no delay", PLAIN, job) for job in (EMPTY, crowd)),
    )
    slow, usual = (max(row.median("per_second") for row in pair) for pair in (rows[:2], rows[2:]))
    targets = [_keeps("best throughput, against the best with no delay", slow / usual, 0.7)]
    return Result(title="A slow disk", rows=rows, targets=targets)


def large_log(bench: Bench) -> Result:
    count = bench.scaled(_RETAINED)
    setup = Retaining(count)
    large, small = bench.compare(
        Entrant(f"{count:,} finished, clean-up running", setup, EMPTY),
        Entrant("an empty log", Retaining(0), EMPTY),
    )
    deleted = bench.deploy(setup).deleted_by_run[1 : 1 + len(large.runs)]
    added = sum(run.sagas for run in large.runs)
    return Result(
        title="A large log",
        rows=[large, small],
        targets=[_keeps("throughput, against an empty log", _ratio(large, small), 0.9)],
        notes=[f"Clean-up deleted {sum(deleted):,} while {added:,} were added."],
    )


def _linear(title: str, unit: str, sizes: list[int], rows: list[Row]) -> Result:
    """The two largest sizes are compared, since fixed costs hide the growth in smaller ones."""
    costs = [row.median("total_cpu_us") / size for size, row in zip(sizes, rows, strict=True)]
    what = f"CPU a {unit} at {sizes[-1]:,} {unit}s, against {sizes[-2]:,}"
    target = Target(what=what, value=costs[-1] / costs[-2], must_be="at most", bound=_LINEAR)
    return Result(title=title, metric="total_cpu_us", rows=rows, targets=[target])


def long_plans(shape: str, bench: Bench) -> Result:
    sizes = [10, 100, 1000]
    jobs = [replace(ALONE, shape=shape, steps=size) for size in sizes]
    rows = bench.compare(*(Entrant(f"{job.steps:,} steps", PLAIN, job) for job in jobs))
    return _linear(f"Long plans, in {shape}", "step", sizes, rows)


def payloads(bench: Bench) -> Result:
    sizes = [100, 10 * 2**10, 2**18, 2**20]
    jobs = [replace(ALONE, payload_bytes=size) for size in sizes]
    rows = bench.compare(*(Entrant(f"{job.payload_bytes:,} B a step", SDK, job) for job in jobs))
    return _linear("Large payloads", "byte", sizes, rows)


def ten_at_once(bench: Bench) -> Result:
    job = replace(ALONE, shape="parallel", steps=10)
    rows = bench.compare(
        Entrant("transactional `def` handlers", SDK, replace(job, action="nap")),
        Entrant("external `async def` handlers", SDK, replace(job, action="external-nap")),
    )
    return Result(
        title=f"Ten independent steps of {NAP_SECONDS * 1000:.0f} ms",
        metric="p50_ms",
        rows=rows,
        targets=[
            Target(
                what=row.label, value=row.median("p50_ms"), must_be="at most", bound=75, unit=" ms"
            )
            for row in rows
        ],
    )


def slow_handler(bench: Bench) -> Result:
    job = Job(action="empty", concurrency=128, rate=100, seconds=3)
    mixed, fast = bench.compare(
        Entrant(
            f"the others, with one in 100 taking {SLOW_SECONDS} s",
            SDK,
            replace(job, slow_every=100),
        ),
        Entrant("all fast", SDK, job),
    )
    moved = _ratio(mixed, fast, "p99_ms")
    target = Target(what="the others' p99", value=moved, must_be="at most", bound=_UNMOVED)
    return Result(title="A slow handler", metric="p99_ms", rows=[mixed, fast], targets=[target])


@dataclass(frozen=True)
class Fresh(Amends):
    """The same set-up, in a deployment of its own."""


def ten_minutes(bench: Bench) -> Result:
    bench.keep_only([])
    bench.warm_up(SDK, UPDATE)
    minute = Entrant("a minute", SDK, replace(UPDATE, seconds=60))
    runs = [bench.run(minute) for _ in range(10)]
    rows = [
        Row(
            label=f"{run.seconds:.0f} s, part {index} of {len(runs)}",
            settings=", ".join(f"{role} {mib:.0f} MiB" for role, mib in run.resident_mib.items()),
            runs=[run],
        )
        for index, run in enumerate(runs, 1)
    ]
    early, late = (
        statistics.median(run.per_second for run in part) for part in (runs[:3], runs[-3:])
    )
    targets = [
        _keeps("throughput in the last three parts, against the first", late / early, 1 - _FLAT)
    ]
    targets += [
        Target(
            what=f"the {role}'s memory at the end, against the second part",
            value=runs[-1].resident_mib[role] / runs[1].resident_mib[role],
            must_be="at most",
            bound=1 + _FLAT,
        )
        for role in ("coordinator", "participant")
    ]
    # The machine's own speed may drift over ten minutes. In these rounds it is the same for both.
    aged, fresh = bench.compare(
        Entrant("after those ten", SDK, UPDATE), Entrant("newly started", Fresh(), UPDATE)
    )
    share = aged.median("per_second") / fresh.median("per_second")
    targets.append(_keeps("throughput afterwards, against new processes", share, 1 - _FLAT))
    return Result(title="Long load", rows=[*rows, aged, fresh], targets=targets)


WORKLOADS: dict[str, Callable[[Bench], Result]] = {
    "traced": traced,
    "payloads": payloads,
    "ten-at-once": ten_at_once,
    "slow-handler": slow_handler,
    "long-sequence": partial(long_plans, "sequence"),
    "long-parallel": partial(long_plans, "parallel"),
    "slow-disk": slow_disk,
    "large-log": large_log,
}
