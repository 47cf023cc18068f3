"""The guard table, with one check for each cell."""

from dataclasses import dataclass
from enum import StrEnum

from amends.participant import Phase
from amends_coordinator.testing.conformance.commands import Command, Key
from amends_coordinator.testing.conformance.subject import (
    ABORTABLE,
    ALL_ROLES,
    PIVOT,
    UNDOABLE,
    Role,
    Sample,
)
from amends_coordinator.testing.conformance.trial import Check, Trial, Violation, require_same
from amends_coordinator.testing.conformance.wire import Answer


class Record(StrEnum):
    NONE = "none"
    PENDING = "pending"
    DONE = "done"
    REFUSED = "refused"
    CONFIRMED = "confirmed"
    COMPENSATED = "compensated"
    TOMBSTONE = "tombstone"


_SAMPLES = {Record.PENDING: Sample.PENDING, Record.REFUSED: Sample.REFUSED}
# The roles in which a key can come to have each record.
_ROLES = {Record.REFUSED: ABORTABLE, Record.TOMBSTONE: ABORTABLE, Record.COMPENSATED: UNDOABLE}
_REPLAYED = (Record.DONE, Record.REFUSED, Record.CONFIRMED)
_CANCELLED = (Record.COMPENSATED, Record.TOMBSTONE)


def prepare(trial: Trial, record: Record) -> tuple[Key, Answer | None]:
    """A new key with that record, and the answer to its Execute if it had one."""
    key = trial.new_key(_SAMPLES.get(record, Sample.GOOD))
    if record is Record.TOMBSTONE:
        trial.expect(Command(Phase.COMPENSATE, key), "nothing_to_undo")
    if record in (Record.NONE, Record.TOMBSTONE):
        return key, None
    first = trial.begin(key)
    if record is Record.CONFIRMED:
        trial.expect(Command(Phase.CONFIRM, key), "confirmed")
    if record is Record.COMPENSATED:
        trial.expect(Command(Phase.COMPENSATE, key), "undone")
    return key, first


@dataclass(frozen=True)
class _Cell:
    record: Record
    phase: Phase
    outcome: str
    rule: str
    # The record afterwards, where the command changes it.
    becomes: Record | None = None
    roles: frozenset[Role] = ALL_ROLES

    def check(self) -> Check:
        return Check(
            f"{self.record}: {self.phase.capitalize()} answers {self.outcome}",
            self.rule,
            self._run,
            self.roles & _ROLES.get(self.record, ALL_ROLES),
            needs_confirm=Record.CONFIRMED in (self.record, self.becomes),
        )

    def _run(self, trial: Trial) -> None:
        at_start = trial.data()
        key, first = prepare(trial, self.record)
        command = Command(self.phase, key)
        outcome = self.outcome
        if self.record is Record.REFUSED and self.phase is Phase.COMPENSATE:
            outcome = _undo_of_refusal(trial, key)

        before = trial.data()
        answer = trial.expect(command, outcome)
        if outcome == "undone":
            trial.expect_data(at_start, "The undo did not restore the data.")
        elif self.becomes not in (Record.DONE, Record.CONFIRMED) and outcome != "pending":
            trial.expect_data(before, f"{command} should have had no effect.")
        first = first or answer
        if outcome == "too_late" or (self.phase is Phase.EXECUTE and self.record in _REPLAYED):
            require_same(command, answer, first)
        if outcome == "pending":
            return

        before = trial.data()
        trial.expect(command, outcome)
        try:
            self._read_back(trial, key, first)
        except Violation as violation:
            record = self.becomes or self.record
            raise Violation(f"The record should now be '{record}'. {violation}") from None
        trial.expect_data(before, "A repeated command had an effect.")

    def _read_back(self, trial: Trial, key: Key, first: Answer) -> None:
        """Execute is the one command that shows a settled record without changing it."""
        execute = Command(Phase.EXECUTE, key)
        record = self.becomes or self.record
        if record in _CANCELLED or (record is Record.REFUSED and self.phase is Phase.COMPENSATE):
            trial.expect(execute, "refused")
        elif record in _REPLAYED:
            require_same(execute, trial.expect(execute, first.outcome), first)


def _undo_of_refusal(trial: Trial, key: Key) -> str:
    return "undone" if key in trial.interrupted and trial.role in UNDOABLE else "nothing_to_undo"


_ONCE = (
    "A reply can be lost, and the coordinator then sends Execute again. Store the whole answer "
    "under the key, in the same database transaction as the effect, and repeat it without "
    "running the step. Otherwise the step takes effect twice."
)
_TOMBSTONE = (
    "Compensate can overtake its Execute. For a key with no record, store a tombstone, run no "
    "undo, and refuse every later Execute. Otherwise the late Execute takes effect in a "
    "transaction that has aborted, and nothing ever undoes it."
)
_UNDO_ONCE = (
    "Run the undo once, and store 'compensated' in the same database transaction. Keep that "
    "record: it answers a repeated Compensate and refuses a late Execute."
)
_CONFIRM_ONCE = (
    "Run the confirm once, and store 'confirmed' in the same database transaction. Keep the "
    "Execute's answer, for a late copy of that command."
)
_NOT_CONFIRMABLE = (
    "Only a done step can be confirmed. Any other answer than conflict tells the coordinator "
    "that an effect stands which does not."
)
_REFUSAL = (
    "A refusal has no effect and is final. Discard the step's writes, store the refusal, repeat "
    "it exactly, and run no undo unless an earlier attempt was pending or interrupted."
)
_TOO_LATE = (
    "For a pivot, Compensate only asks whether it happened. Run no undo, and answer too_late "
    "with the stored Done, from which the transaction commits."
)
_STILL_PENDING = (
    "A pending step has no final answer yet. Execute runs it again. Confirm, and Compensate for "
    "a pivot, must wait with retry_later: any other answer guesses the outcome."
)
_PENDING_UNDO = "A pending step may have left something behind, so Compensate runs its undo."
_FINAL = "A confirmed step belongs to a transaction that has committed. Never undo it."

_EXECUTE, _CONFIRM, _COMPENSATE = Phase
_CELLS = [
    _Cell(Record.NONE, _EXECUTE, "done", _ONCE, Record.DONE),
    _Cell(Record.NONE, _CONFIRM, "conflict", _NOT_CONFIRMABLE),
    _Cell(Record.NONE, _COMPENSATE, "nothing_to_undo", _TOMBSTONE, Record.TOMBSTONE, ABORTABLE),
    _Cell(Record.PENDING, _EXECUTE, "pending", _STILL_PENDING),
    _Cell(Record.PENDING, _CONFIRM, "retry_later", _STILL_PENDING),
    _Cell(Record.PENDING, _COMPENSATE, "undone", _PENDING_UNDO, Record.COMPENSATED, UNDOABLE),
    _Cell(Record.PENDING, _COMPENSATE, "retry_later", _STILL_PENDING, roles=PIVOT),
    _Cell(Record.DONE, _EXECUTE, "done", _ONCE),
    _Cell(Record.DONE, _CONFIRM, "confirmed", _CONFIRM_ONCE, Record.CONFIRMED),
    _Cell(Record.DONE, _COMPENSATE, "undone", _UNDO_ONCE, Record.COMPENSATED, UNDOABLE),
    _Cell(Record.DONE, _COMPENSATE, "too_late", _TOO_LATE, roles=PIVOT),
    _Cell(Record.REFUSED, _EXECUTE, "refused", _REFUSAL),
    _Cell(Record.REFUSED, _CONFIRM, "conflict", _NOT_CONFIRMABLE),
    _Cell(Record.REFUSED, _COMPENSATE, "nothing_to_undo", _REFUSAL),
    _Cell(Record.CONFIRMED, _EXECUTE, "done", _CONFIRM_ONCE),
    _Cell(Record.CONFIRMED, _CONFIRM, "confirmed", _CONFIRM_ONCE),
    _Cell(Record.CONFIRMED, _COMPENSATE, "conflict", _FINAL, roles=UNDOABLE),
    _Cell(Record.CONFIRMED, _COMPENSATE, "too_late", _TOO_LATE, roles=PIVOT),
    _Cell(Record.COMPENSATED, _EXECUTE, "refused", _UNDO_ONCE),
    _Cell(Record.COMPENSATED, _CONFIRM, "conflict", _NOT_CONFIRMABLE),
    _Cell(Record.COMPENSATED, _COMPENSATE, "undone", _UNDO_ONCE),
    _Cell(Record.TOMBSTONE, _EXECUTE, "refused", _TOMBSTONE),
    _Cell(Record.TOMBSTONE, _CONFIRM, "conflict", _NOT_CONFIRMABLE),
    _Cell(Record.TOMBSTONE, _COMPENSATE, "nothing_to_undo", _TOMBSTONE),
]

CHECKS = [cell.check() for cell in _CELLS]
