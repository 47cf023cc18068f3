"""Amends against the best peer on each row."""

from dataclasses import replace

from benchmarks.bench import Bench, Entrant
from benchmarks.programs.load import Job
from benchmarks.results import Metric, Result, Target
from benchmarks.search import Contender, Goal, best, capacity, search
from benchmarks.systems.amends import Amends
from benchmarks.systems.dbos import Dbos
from benchmarks.systems.restate import Restate

PLAIN = Contender("Amends, no database in steps", [Amends(participant="plain")], [64, 256, 1024])
SDK = Contender(
    "Amends, SDK with dedup record", [Amends(), Amends(replicas=2)], [32, 128, 512, 2048]
)
DBOS = Contender("DBOS", [Dbos(1), Dbos(2), Dbos(4)], [4, 8, 16, 32, 64], is_peer=True)
RESTATE = Contender(
    "Restate",
    [Restate(workers, partitions) for partitions in (24, 1) for workers in (1, 2)],
    [16, 64, 256, 1024],
    is_peer=True,
)

EMPTY = Goal("empty", Job(action="empty", seconds=3))
UPDATE = Goal("update", Job(seconds=3))
SINGLE = Goal("one-at-a-time", Job(seconds=2), one_at_a_time=True)
_GOALS = {
    "empty": [EMPTY],
    "update": [UPDATE],
    "one-at-a-time": [SINGLE],
    "paced": [UPDATE, SINGLE],
}

_PACED_SHARE = 0.8
_PACED_SECONDS = 4
# At a fixed rate, concurrency is only a cap. A caller on asyncio loses nothing by a high one.
_PACED_CAP = 256


def empty(bench: Bench) -> Result:
    result = _compare(bench, EMPTY, "Empty steps, under load", "per_second", 5, [PLAIN, SDK])
    result.notes.append(
        "The peers' empty steps touch no database of the service's. The first row is the same: a "
        "participant on plain gRPC, with `Batch`, that stores nothing. In the second, the SDK "
        "also commits a dedup record to PostgreSQL for each step, which no peer does here."
    )
    return result


def update(bench: Bench) -> Result:
    title = "One exactly-once UPDATE a step, under load"
    return _compare(bench, UPDATE, title, "per_second", 2, [SDK])


def one_at_a_time(bench: Bench) -> Result:
    return _compare(bench, SINGLE, "One UPDATE a step, one saga at a time", "p50_ms", 0.7, [SDK])


def paced(bench: Bench) -> Result:
    contenders = _searched(bench, [SDK])
    rate = _PACED_SHARE * _capacity(bench, [c for c in contenders if c.is_peer] or contenders)
    entrants = []
    for contender in contenders:
        _, fastest, job = best(bench, contender, UPDATE)
        cap = job.concurrency if contender is DBOS else max(job.concurrency, _PACED_CAP)
        job = replace(job, rate=rate, seconds=_PACED_SECONDS, concurrency=cap)
        entrants.append(Entrant(contender.label, fastest, job))
        # The set-up with the lowest latency has its turn too, if it can keep up.
        quickest = best(bench, contender, SINGLE).setup
        if quickest != fastest and capacity(bench, contender, UPDATE, quickest) > rate:
            entrants.append(Entrant(contender.label, quickest, job))
    rows = sorted(bench.compare(*entrants), key=lambda row: row.median("p99_ms"))
    result = Result(
        title=f"One UPDATE a step, offered at {rate:.0f} sagas a second",
        metric="p99_ms",
        rows=[next(row for row in rows if row.label == each.label) for each in contenders],
        notes=[
            f"The rate is {_PACED_SHARE:.0%} of the capacity of "
            f"{'the best peer' if bench.options.peers else 'Amends'}. For a system that cannot "
            "keep up with it, latency grows with the length of the run."
        ],
    )
    return judged(result, contenders, 0.5)


def _capacity(bench: Bench, contenders: list[Contender]) -> float:
    """From full rounds where they have just been run, and otherwise from the search."""
    labels = [contender.label for contender in contenders]
    if "update" in bench.selected and (rows := bench.results.workloads["update"].rows):
        return max(row.median("per_second") for row in rows if row.label in labels)
    return max(capacity(bench, each, UPDATE, setup) for each in contenders for setup in each.setups)


def _searched(bench: Bench, ours: list[Contender]) -> list[Contender]:
    goals = [goal for name in bench.selected for goal in _GOALS.get(name, [])]
    contenders = [*ours, DBOS, RESTATE] if bench.options.peers else ours
    for contender in contenders:
        search(bench, contender, [EMPTY] if contender is PLAIN else goals)
    return contenders


def _compare(
    bench: Bench, goal: Goal, title: str, metric: Metric, bound: float, ours: list[Contender]
) -> Result:
    contenders = _searched(bench, ours)
    rows = bench.compare(*(best(bench, contender, goal) for contender in contenders))
    return judged(Result(title=title, metric=metric, rows=rows), contenders, bound)


def judged(result: Result, contenders: list[Contender], bound: float) -> Result:
    pairs = list(zip(contenders, result.rows, strict=True))
    if peers := [row for contender, row in pairs if contender.is_peer]:
        more_is_better = result.metric == "per_second"
        rival = (max if more_is_better else min)(peers, key=lambda row: row.median(result.metric))
        result.targets = [
            Target(
                what=f"{row.label}, against {rival.label}",
                value=row.median(result.metric) / rival.median(result.metric),
                must_be="at least" if more_is_better else "at most",
                bound=bound,
            )
            for contender, row in pairs
            if not contender.is_peer
        ]
    return result


WORKLOADS = {"empty": empty, "update": update, "one-at-a-time": one_at_a_time, "paced": paced}
