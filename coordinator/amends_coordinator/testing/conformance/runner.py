"""Runs every check that applies, in each role."""

from collections.abc import Generator
from dataclasses import dataclass
from enum import StrEnum

from amends.participant import Phase
from amends.v1.participant_pb2 import Done
from amends_coordinator.testing.conformance import optional, races, records, table
from amends_coordinator.testing.conformance.commands import Command, Flaw
from amends_coordinator.testing.conformance.subject import CannotCheck, Role, Subject
from amends_coordinator.testing.conformance.trial import Check, Skip, Trial, Violation
from amends_coordinator.testing.conformance.wire import DENIED, NO_ANSWER, UNIMPLEMENTED, Wire

_CHECKS = [*table.CHECKS, *records.CHECKS, *races.CHECKS, *optional.CHECKS]

_REMEDIES = {
    NO_ANSWER: "Check that it is running at that address, and whether it needs TLS.",
    DENIED: "Give its token with --token-file.",
    UNIMPLEMENTED: "It does not serve amends.v1.ParticipantService. Is it another kind of server?",
}


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Result:
    role: Role
    name: str
    status: Status
    # What went wrong, or why the check was skipped.
    detail: str = ""
    # For a failure: the commands and answers that led to it, and the rule that it breaks.
    story: tuple[str, ...] = ()
    rule: str = ""


def check_participant(subject: Subject) -> Generator[Result, None, None]:
    """Yield each result as it is known. Raises `CannotCheck` where the run cannot go on."""
    with Wire(subject, subject.token) as wire:
        roles = list(dict.fromkeys(subject.roles))
        _reach(Trial(subject, wire, roles[0]))
        is_confirmed = {role: _try_out(Trial(subject, wire, role)) for role in roles}
        seen = set()
        for role in roles:
            for check in _CHECKS:
                fits = role in check.roles and (is_confirmed[role] or not check.needs_confirm)
                if fits and not (check.once and check.name in seen):
                    seen.add(check.name)
                    yield _run(check, Trial(subject, wire, role))


def _reach(trial: Trial) -> None:
    probe = Command(Phase.EXECUTE, trial.new_key(), flaw=Flaw.UNKNOWN_ACTION)
    [answer] = trial.wire.send(trial.messages([probe]))
    if remedy := _REMEDIES.get(answer.outcome):
        raise CannotCheck(f"Cannot use {trial.subject.address}: {answer}. {remedy}")


def _try_out(trial: Trial) -> bool:
    """Run the action once. Returns whether a coordinator would confirm it."""
    try:
        done = trial.begin(trial.new_key()).body
    except CannotCheck as error:
        raise CannotCheck(
            f"{error} Check the step's name and --payload, and name with --as only the roles "
            "that the action has handlers for."
        ) from None
    finally:
        trial.tidy()
    return trial.role is Role.TCC or (isinstance(done, Done) and done.wants_confirm)


def _run(check: Check, trial: Trial) -> Result:
    try:
        check.run(trial)
    except Skip as skip:
        return Result(trial.role, check.name, Status.SKIPPED, str(skip))
    except Violation as violation:
        story = tuple(trial.story())
        # A participant that has gone away has broken no rule.
        _reach(trial)
        return Result(trial.role, check.name, Status.FAILED, str(violation), story, check.rule)
    finally:
        trial.tidy()
    return Result(trial.role, check.name, Status.PASSED)
