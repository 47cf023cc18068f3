"""Finds each system's best process count and concurrency, by the same rule for all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from benchmarks.bench import Bench, Entrant
from benchmarks.programs.load import Job
from benchmarks.results import Trial
from benchmarks.systems.deployment import Deployment, Setup

_TRIAL_SECONDS = 1
# So that one unlucky trial cannot end the climb.
_RUNGS_ALWAYS_TRIED = 3
_WORTH_ANOTHER_RUNG = 1.05
# A single trial can win by luck, so the best few meet again, in alternating rounds.
_FINALISTS = 3


@dataclass(frozen=True)
class Contender:
    label: str
    setups: Sequence[Setup[Deployment]]
    # The concurrencies to try. The climb goes on while throughput still grows.
    ladder: Sequence[int]
    is_peer: bool = False


@dataclass(frozen=True)
class Goal:
    name: str
    job: Job
    # Otherwise the goal is throughput.
    one_at_a_time: bool = False


def search(bench: Bench, contender: Contender, goals: Sequence[Goal]) -> None:
    """Several goals share each deployment, since starting one takes longer than a trial."""
    trials: dict[Goal, list[Trial]] = {
        goal: [] for goal in goals if _key(contender, goal) not in bench.searched
    }
    for setup in contender.setups if trials else []:
        bench.keep_only([setup])
        for goal, tried in trials.items():
            tried += _climb(bench, contender, setup, goal)
    for goal, tried in trials.items():
        bench.results.search[_key(contender, goal)] = _with_final(bench, contender, goal, tried)
        bench.searched.add(_key(contender, goal))


def best(bench: Bench, contender: Contender, goal: Goal) -> Entrant:
    winner = _ranked(goal, bench.results.search[_key(contender, goal)])[0]
    return _entrant(contender.label, contender, goal.job, winner)


def capacity(bench: Bench, contender: Contender, goal: Goal, setup: Setup[Deployment]) -> float:
    trials = bench.results.search[_key(contender, goal)]
    return max(trial.per_second for trial in trials if trial.setup == setup.describe())


def _ranked(goal: Goal, trials: list[Trial]) -> list[Trial]:
    def rank(trial: Trial) -> tuple[bool, float]:
        return not trial.is_final, trial.p50_ms if goal.one_at_a_time else -trial.per_second

    return sorted(trials, key=rank)


def _entrant(label: str, contender: Contender, job: Job, trial: Trial) -> Entrant:
    setup = next(setup for setup in contender.setups if setup.describe() == trial.setup)
    return Entrant(label, setup, replace(job, concurrency=trial.concurrency))


def _with_final(bench: Bench, contender: Contender, goal: Goal, trials: list[Trial]) -> list[Trial]:
    finalists = _ranked(goal, trials)[:_FINALISTS]
    if len(finalists) < 2:
        return trials
    label, job = f"final of {_key(contender, goal)}", replace(goal.job, seconds=_TRIAL_SECONDS)
    rows = bench.alternate([_entrant(label, contender, job, each) for each in finalists])
    return trials + [
        Trial(
            setup=trial.setup,
            concurrency=trial.concurrency,
            per_second=round(row.median("per_second"), 1),
            p50_ms=row.median("p50_ms"),
            is_final=True,
        )
        for trial, row in zip(finalists, rows, strict=True)
    ]


def _climb(bench: Bench, contender: Contender, setup: Setup[Deployment], goal: Goal) -> list[Trial]:
    ladder = [1] if goal.one_at_a_time else contender.ladder
    bench.warm_up(setup, replace(goal.job, concurrency=ladder[0]))
    trials: list[Trial] = []
    for concurrency in ladder:
        job = replace(goal.job, concurrency=concurrency, seconds=_TRIAL_SECONDS)
        run = bench.run(Entrant(f"trial of {_key(contender, goal)}", setup, job))
        trials.append(
            Trial(
                setup=setup.describe(),
                concurrency=concurrency,
                per_second=round(run.per_second, 1),
                p50_ms=run.p50_ms or 0,
            )
        )
        *earlier, last = (trial.per_second for trial in trials)
        if len(trials) >= _RUNGS_ALWAYS_TRIED and last < max(earlier) * _WORTH_ANOTHER_RUNG:
            break
    return trials


def _key(contender: Contender, goal: Goal) -> str:
    return f"{contender.label}: {goal.name}"
