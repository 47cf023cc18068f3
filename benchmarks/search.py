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
        bench.results.search[_key(contender, goal)] = tried
        bench.searched.add(_key(contender, goal))


def best(bench: Bench, contender: Contender, goal: Goal) -> Entrant:
    trials = bench.results.search[_key(contender, goal)]
    if goal.one_at_a_time:
        winner = min(trials, key=lambda trial: trial.p50_ms)
    else:
        winner = max(trials, key=lambda trial: trial.per_second)
    setup = next(setup for setup in contender.setups if setup.describe() == winner.setup)
    return Entrant(contender.label, setup, replace(goal.job, concurrency=winner.concurrency))


def capacity(bench: Bench, contender: Contender, goal: Goal, setup: Setup[Deployment]) -> float:
    trials = bench.results.search[_key(contender, goal)]
    return max(trial.per_second for trial in trials if trial.setup == setup.describe())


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
