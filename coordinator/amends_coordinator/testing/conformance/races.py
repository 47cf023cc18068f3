"""Checks that commands for one key take turns."""

from collections.abc import Callable
from functools import partial

from amends.participant import Phase
from amends_coordinator.testing.conformance.commands import Command
from amends_coordinator.testing.conformance.subject import (
    ABORTABLE,
    ALL_ROLES,
    UNDOABLE,
    CannotCheck,
    Role,
)
from amends_coordinator.testing.conformance.table import Record, prepare
from amends_coordinator.testing.conformance.trial import (
    Check,
    Trial,
    Violation,
    require,
    require_same,
)
from amends_coordinator.testing.conformance.wire import Answer

_COPIES = 8
# Rivals take turns at going first, with these head starts, to meet at different points.
_HEAD_STARTS_SECONDS = (0, 0.001, 0.004)


def _duel(trial: Trial, number: int, one: Command, other: Command) -> tuple[Answer, Answer]:
    gap = _HEAD_STARTS_SECONDS[number // 2 % len(_HEAD_STARTS_SECONDS)]
    order = 1 if number % 2 == 0 else -1
    first, second = trial.send([one, other][::order], gap_seconds=gap)[::order]
    return first, second


def _executes(trial: Trial, _: int) -> None:
    before = trial.data()
    key = trial.new_key()
    execute = Command(Phase.EXECUTE, key)
    answers = trial.send([execute] * _COPIES)
    if all(answer.outcome == "refused" for answer in answers):
        raise CannotCheck(f"With --payload, a new key must be done, but it was {answers[0]}.")
    for answer in answers:
        require(execute, answer, "done")
        require_same(execute, answer, answers[0])
    if trial.role in UNDOABLE:
        trial.expect(Command(Phase.COMPENSATE, key), "undone")
        trial.expect_data(before, "One undo did not reverse the racing copies of Execute.")


def _compensates(record: Record, outcome: str, trial: Trial, _: int) -> None:
    before = trial.data()
    key, _first = prepare(trial, record)
    compensate = Command(Phase.COMPENSATE, key)
    for answer in trial.send([compensate] * _COPIES):
        require(compensate, answer, outcome)
    trial.expect_data(before, "The racing copies of Compensate did not act as one.")


def _confirms(trial: Trial, _: int) -> None:
    key, _first = prepare(trial, Record.DONE)
    confirm = Command(Phase.CONFIRM, key)
    for answer in trial.send([confirm] * _COPIES):
        require(confirm, answer, "confirmed")


def _execute_against_compensate(trial: Trial, number: int) -> None:
    before = trial.data()
    key = trial.new_key()
    execute, compensate = Command(Phase.EXECUTE, key), Command(Phase.COMPENSATE, key)
    executed, compensated = _duel(trial, number, execute, compensate)
    require(execute, executed, "done", "refused")
    if executed.outcome == "done" and trial.role is Role.PIVOT:
        require(compensate, compensated, "too_late")
        require_same(compensate, compensated, executed)
        return
    if executed.outcome == "done":
        require(compensate, compensated, "undone")
    elif trial.role is Role.PIVOT:
        require(compensate, compensated, "nothing_to_undo")
    else:
        # An Execute that had to be sent again can be refused after its first attempt was undone.
        require(compensate, compensated, "nothing_to_undo", "undone")
    trial.expect(execute, "refused")
    trial.expect_data(before, "The step was cancelled, but an effect stands.")


def _confirm_against_compensate(trial: Trial, number: int) -> None:
    before = trial.data()
    key, _first = prepare(trial, Record.DONE)
    confirm, compensate = Command(Phase.CONFIRM, key), Command(Phase.COMPENSATE, key)
    confirmed, compensated = _duel(trial, number, confirm, compensate)
    outcomes = (confirmed.outcome, compensated.outcome)
    if outcomes not in (("confirmed", "conflict"), ("conflict", "undone")):
        raise Violation(
            f"One must succeed and the other get conflict, but Confirm got {confirmed} "
            f"and Compensate got {compensated}."
        )
    if compensated.outcome == "undone":
        trial.expect_data(before, "The step was undone, but an effect stands.")


def _race(
    name: str,
    one_round: Callable[[Trial, int], None],
    roles: frozenset[Role],
    *,
    needs_confirm: bool = False,
) -> Check:
    def run(trial: Trial) -> None:
        for number in range(trial.subject.race_rounds):
            trial.start_over()
            one_round(trial, number)

    rule = (
        "Commands for one key can arrive together, and must take turns. Insert the key's record, "
        "or lock it, before anything else, and hold it until the commit. After a plain read, two "
        "commands see the same record and both run their handler."
    )
    return Check(f"race: {name}", rule, run, roles, needs_confirm)


CHECKS = [
    _race("copies of Execute get one answer", _executes, ALL_ROLES),
    _race("copies of Confirm all succeed", _confirms, ALL_ROLES, needs_confirm=True),
    _race("copies of Compensate undo once", partial(_compensates, Record.DONE, "undone"), UNDOABLE),
    _race(
        "copies of Compensate store one tombstone",
        partial(_compensates, Record.NONE, "nothing_to_undo"),
        ABORTABLE,
    ),
    _race("Execute and Compensate agree", _execute_against_compensate, ABORTABLE),
    _race(
        "one of Confirm and Compensate wins",
        _confirm_against_compensate,
        UNDOABLE,
        needs_confirm=True,
    ),
]
