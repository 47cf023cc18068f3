"""The other ways to use Amends. Each row changes one thing from the first."""

import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from benchmarks.bench import Bench, Entrant
from benchmarks.processes import child_environment
from benchmarks.programs.load import CONTENDED_LOCKS, Job
from benchmarks.results import Metric, Result, Row, Run
from benchmarks.systems.amends import Amends
from benchmarks.systems.large_logs import Interrupted

_USUAL = Job(concurrency=128, seconds=1)
_TO_RECOVER = 100_000


def _row(
    label: str, setup: Amends | None = None, metric: Metric = "per_second", **changes: object
) -> Callable[[Bench], Result]:
    job = replace(_USUAL, **changes)  # type: ignore[arg-type]
    return partial(_measure, Entrant(label, setup or Amends(), job), metric)


def _measure(entrant: Entrant, metric: Metric, bench: Bench) -> Result:
    result = Result(title=entrant.label, metric=metric, rows=bench.compare(entrant))
    if entrant.job.action == "locked":
        runs = result.rows[0].runs
        result.notes.append(
            f"With contended locks, {sum(run.aborted for run in runs)} of "
            f"{sum(run.sagas for run in runs)} sagas gave up waiting and were undone."
        )
    return result


def recovery(bench: Bench) -> Result:
    count = bench.scaled(_TO_RECOVER)
    bench.keep_only([])
    run = bench.deploy(Interrupted(count)).recover()
    label = f"{count:,} interrupted sagas, from the coordinator's start; one round"
    row = Row(label=label, settings=Amends(participant="plain").describe(), runs=[run])
    return Result(title="Recovery", metric="seconds", rows=[row])


def imports(bench: Bench) -> Result:
    bench.keep_only([])

    def time_of(statement: str) -> float:
        began = time.monotonic()
        subprocess.run([sys.executable, "-c", statement], check=True, env=child_environment())
        return time.monotonic() - began

    statements = [
        "pass",
        "import amends",
        "from amends import Client",
        "from amends import Participant",
    ]
    # Compiles whatever has no bytecode yet.
    time_of("; ".join(statements))
    rows = [
        Row(
            label=f"`python -c '{statement}'`",
            runs=[Run(seconds=time_of(statement)) for _ in range(bench.options.rounds)],
        )
        for statement in statements
    ]
    return Result(title="Imports", metric="seconds", rows=rows)


# Rows with the same set-up stand together, so that they share one deployment.
WORKLOADS = {
    "saga": _row("three steps, one UPDATE each"),
    "outputs": _row("each step stores an output", action="output"),
    "tcc": _row("TCC: three tries, three confirms", action="reserve", shape="tcc"),
    "aborts": _row("every saga refused at its last step", refuse_every=1),
    "open": _row("open transactions", shape="open", action="output", concurrency=64),
    "external": _row("external actions", action="external", concurrency=64),
    "threads": _row("`Client` from threads", shape="threads", concurrency=32),
    "unary-caller": _row("plain unary `Start` calls", shape="unary"),
    "parallel-100": _row(
        "100 steps in parallel",
        metric="p50_ms",
        shape="parallel",
        steps=100,
        refuse_every=0,
        concurrency=1,
    ),
    "locks": _row(
        f"{CONTENDED_LOCKS} contended locks",
        action="locked",
        refuse_every=0,
        concurrency=4 * CONTENDED_LOCKS,
    ),
    "outbox": _row("started through the outbox", shape="outbox", concurrency=4, limit=600),
    "outbox-delay": _row(
        "from the local transaction to the start",
        metric="p50_ms",
        shape="outbox",
        concurrency=4,
        rate=50,
    ),
    "outbox-polled": _row(
        "the same, with a relay that polls",
        metric="p50_ms",
        shape="outbox-polled",
        concurrency=4,
        rate=50,
    ),
    "async": _row("async handlers on an async engine", Amends(participant="async")),
    "sqlite": _row("log and participant on SQLite", Amends(sqlite=True)),
    "tls": _row("TLS on both hops", Amends(tls=True)),
    "unary-participant": _row(
        "empty steps, without `Batch`", Amends(participant="unary"), action="empty"
    ),
    "three-participants": _row("a process for each step", Amends(participants=3)),
    "two-nodes": _row("two nodes, a caller on each", Amends(nodes=2)),
    "recovery": recovery,
    "import": imports,
}
