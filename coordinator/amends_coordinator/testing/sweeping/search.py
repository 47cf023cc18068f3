"""Tries stories in order of their number of faults, so that the first to fail is a shortest."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

from amends.client import Plan
from amends.client._plans import plan_message
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.testing.participants import Participants, by_name
from amends_coordinator.testing.sweeping.bench import Bench, Trial
from amends_coordinator.testing.sweeping.choices import additions
from amends_coordinator.testing.sweeping.faults import Faults, parse
from amends_coordinator.testing.sweeping.run import Broken, Run
from amends_coordinator.testing.sweeping.story import numbered


@dataclass(frozen=True)
class SweepReport:
    """A sweep that passed. Its runs are counted by how the plan ended."""

    committed: int
    aborted: int
    # The run with no fault, or the one that was replayed.
    story: list[str]

    @property
    def runs(self) -> int:
        return self.committed + self.aborted


class SweepFailed(AssertionError):
    """Its cause is the exception of the check or of the handler, where there is one."""

    def __init__(self, run: Run, problem: str, trials: int) -> None:
        self.story = run.story.lines
        self.problem = problem
        self.replay = [str(fault) for fault in run.faults]
        names = " alongside ".join(repr(each.tx.name) for each in run.coordinators)
        which = f"The shortest failing story of {trials} runs" if trials > 1 else "The story"
        super().__init__(
            f"The sweep of {names} failed. {which}:\n\n{numbered(self.story)}\n\n"
            f"Then {problem}\n\nTo run only this story, pass replay={self.replay}"
        )


def sweep(
    plan: Plan | pb.Plan,
    *,
    participants: Participants,
    reset: Callable[[], object],
    check: Callable[..., object],
    alongside: Plan | pb.Plan | None = None,
    on_wait: Callable[[], object] | None = None,
    crashes: int = 1,
    must_commit: bool = True,
    replay: Sequence[str] | None = None,
) -> SweepReport:
    """Run the plan through every failure point against every crash point, or raise `SweepFailed`.

    `reset()` runs before each story, and `check()` or `check(result)` after it. `alongside` is a
    second plan to interleave with the first. `on_wait()` runs whenever all steps wait, so that a
    fake outside system can answer. `crashes` is the most that one story has. `must_commit` fails
    a plan that aborts with no fault, since its later steps would go untested.
    """
    __tracebackhide__ = True
    if not isinstance(crashes, int) or crashes < 0:
        raise ValueError("crashes= takes a whole number, 0 or more.")
    plans = [plan_message(each) for each in ([plan] if alongside is None else [plan, alongside])]
    with closing(Bench(plans, by_name(participants), reset, check, on_wait)) as bench:
        if replay is None:
            passed, failed = _search(bench, crashes, must_commit)
        else:
            passed, failed = _replay(bench, [replay] if isinstance(replay, str) else replay)
    if failed and failed.broken:
        raise SweepFailed(failed.run, str(failed.broken), bench.trials) from failed.broken.__cause__
    committed = sum(map(_has_committed, passed))
    return SweepReport(committed, len(passed) - committed, passed[0].story.lines)


def _replay(bench: Bench, texts: Sequence[str]) -> tuple[list[Run], Trial | None]:
    trial = bench.trial(tuple(parse(text, bench.steps) for text in texts))
    if trial.broken:
        return [], trial
    if unused := sorted(map(str, trial.run.unused)):
        raise ValueError(
            f"The replay never came to {unused}, so it did not test that. Its story was:\n\n"
            + numbered(trial.run.story.lines)
        )
    return [trial.run], None


def _search(bench: Bench, max_crashes: int, must_commit: bool) -> tuple[list[Run], Trial | None]:
    passed: list[Run] = []
    level: list[Faults] = [()]
    seen = {frozenset(level[0])}
    while level:
        trials = [bench.trial(faults) for faults in level]
        if failed := [trial for trial in trials if trial.broken]:
            return passed, _shortest(bench, failed)
        passed += [trial.run for trial in trials]
        if must_commit and not _has_committed(passed[0]):
            problem = (
                "the plan has aborted with no fault, so its later steps would go untested. Give "
                "it data on which it commits, or pass must_commit=False."
            )
            return passed, Trial(passed[0], Broken(problem))
        level = []
        for trial in trials:
            for added in additions(trial.run, max_crashes):
                faults = trial.run.faults + added
                if frozenset(faults) not in seen:
                    seen.add(frozenset(faults))
                    level.append(faults)
    return passed, None


def _shortest(bench: Bench, failed: list[Trial]) -> Trial:
    """Drop each fault that the failure does not need, as where all commands had the trouble."""
    best = min(failed, key=_length)
    for fault in best.run.faults:
        fewer = bench.trial(tuple(each for each in best.run.faults if each != fault))
        if fewer.broken:
            best = fewer
    return best


def _length(trial: Trial) -> tuple[int, int]:
    return len(trial.run.faults), len(trial.run.story.lines)


def _has_committed(run: Run) -> bool:
    return run.coordinators[0].tx.work.state == pb.STATE_COMMITTED
