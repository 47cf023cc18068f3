"""The user's side of a run: their data, their participants and their check."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from amends._shared.text import suggest
from amends.participant import Participant
from amends.testing._replica import Replica, action_named
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core.errors import Rejected
from amends_coordinator.testing.sweeping.coordinator import Coordinator
from amends_coordinator.testing.sweeping.faults import Faults
from amends_coordinator.testing.sweeping.run import Broken, Run


@dataclass(frozen=True)
class Trial:
    run: Run
    broken: Broken | None


class Bench:
    def __init__(
        self,
        plans: Sequence[pb.Plan],
        participants: Mapping[str, Participant],
        reset: Callable[[], object],
        check: Callable[..., object],
        on_wait: Callable[[], object] | None,
    ) -> None:
        for name, function in (("reset", reset), ("check", check), ("on_wait", on_wait)):
            if inspect.iscoroutinefunction(function):
                raise TypeError(f"{name}= takes a plain function, not an `async def`.")
        self.steps = [_check_plan(plan, participants) for plan in plans]
        self.trials = 0
        used = {step.participant for plan in plans for step in plan.steps}
        self._plans = plans
        self._participants = {name: participants[name] for name in sorted(used)}
        self._reset = reset
        self._check = check
        self._passes_results = _takes_results(check, len(plans))
        self._on_wait = on_wait
        self._replicas: dict[str, Replica] = {}
        self._engines: dict[str, object] = {}
        self._unfinished: Run | None = None

    def close(self) -> None:
        self._free_locks()
        for replica in self._replicas.values():
            replica.participant.close()

    def trial(self, faults: Faults) -> Trial:
        self.trials += 1
        self._free_locks()
        _require_done(self._reset(), "reset")
        self._follow_databases()
        run = self._unfinished = Run(self._plans, self._replicas, faults)
        try:
            while run.advance():
                if self._on_wait:
                    _require_done(self._on_wait(), "on_wait")
                run.pass_time()
            self._unfinished = None
            self._verify(run)
        except Broken as broken:
            return Trial(run, broken)
        except BaseException as error:
            error.add_note(f"In the sweep's run with replay={[str(fault) for fault in faults]}")
            raise
        return Trial(run, None)

    def _follow_databases(self) -> None:
        """A reset may bind the participants to new databases."""
        for name, participant in self._participants.items():
            if self._engines.get(name) is not participant.engine:
                if name in self._replicas:
                    self._replicas[name].participant.close()
                self._replicas[name] = Replica(participant)
                self._engines[name] = participant.engine

    def _free_locks(self) -> None:
        """A run that was stuck still holds its semantic locks, which a reset knows nothing of."""
        run, self._unfinished = self._unfinished, None
        for coordinator in run.coordinators if run else ():
            for name, replica in self._replicas.items():
                replica.participant.forget(coordinator.keys_at(name))

    def _verify(self, run: Run) -> None:
        results = [each.result() for each in run.coordinators] if self._passes_results else []
        try:
            verdict = self._check(*results)
        except Exception as error:
            kind = "" if isinstance(error, AssertionError) else f" with {type(error).__name__}"
            said = f": {error}" if str(error) else "."
            raise Broken(f"the check fails{kind}{said}") from error
        _require_done(verdict, "check")
        if verdict is False:
            raise Broken("the check returns False.")
        if verdict is not None and verdict is not True:
            raise TypeError(
                f"check= returned a {type(verdict).__name__}, which says neither pass nor fail. "
                "Assert in it, or return True or False."
            )


def _require_done(returned: object, name: str) -> None:
    if inspect.iscoroutine(returned):
        returned.close()
        raise TypeError(f"{name}= returned a coroutine, which nothing awaits. Use plain functions.")


def _takes_results(check: Callable[..., object], count: int) -> bool:
    signature = inspect.signature(check)
    for given in (count, 0):
        try:
            signature.bind(*[None] * given)
        except TypeError:
            continue
        return given > 0
    raise TypeError("check= takes a function of no arguments, or of one result for each plan.")


def _check_plan(plan: pb.Plan, participants: Mapping[str, Participant]) -> set[str]:
    """Give the names of its steps."""
    if plan.open:
        raise ValueError("An open plan cannot be swept. Write its steps as an ordinary plan.")
    for step in plan.steps:
        if step.participant not in participants:
            raise ValueError(
                f"The plan needs the participant {step.participant!r}, which participants= lacks. "
                f"{suggest(step.participant, participants)}"
            )
        action_named(participants[step.participant], step.action)
    try:
        return set(Coordinator(0, plan, participants).tx.graph.by_name)
    except Rejected as rejection:
        raise ValueError(str(rejection)) from None
