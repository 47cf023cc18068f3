"""Checks of what is stored and what is not: answers, keys, errors and expired commands."""

from functools import partial

from amends._shared.limits import MAX_KEY_CHARS
from amends.participant import Phase
from amends_coordinator.testing.conformance.commands import Command, Flaw, new_uid
from amends_coordinator.testing.conformance.subject import (
    ABORTABLE,
    ALL_ROLES,
    UNDOABLE,
    Sample,
)
from amends_coordinator.testing.conformance.trial import Check, Trial, require_same


def _answer_outlasts_its_cause(first_sample: Sample, then: Sample, trial: Trial) -> None:
    """The other payload stands in for data that has changed since the first answer."""
    trial.need(then)
    key = trial.new_key(first_sample)
    first = trial.begin(key)
    repeat = Command(Phase.EXECUTE, key, sample=then)
    # A participant may notice that the payload differs, which shows that it has a record too.
    answer = trial.expect(repeat, first.outcome, "error")
    if answer.outcome != "error":
        require_same(repeat, answer, first)


def _refusal_has_no_effect(trial: Trial) -> None:
    key = trial.new_key(Sample.REFUSED)
    before = trial.data()
    trial.begin(key)
    if key in trial.interrupted:
        trial.expect(Command(Phase.COMPENSATE, key), "undone", "nothing_to_undo")
    trial.expect_data(before, "A refused step left an effect.")


def _refusal_is_not_stored(trial: Trial) -> None:
    key = trial.new_key(Sample.REFUSED)
    trial.expect(Command(Phase.EXECUTE, key), "error", "refused")
    trial.expect(Command(Phase.EXECUTE, key, sample=Sample.GOOD), "done")


def _keys_are_apart(trial: Trial) -> None:
    uid, long_uid = new_uid(), (3 * new_uid())[: MAX_KEY_CHARS - 2]
    pairs = [
        (f"{uid}.1", f"{uid}.10", "the index 10 beside the index 1"),
        (f"{long_uid}.0", f"{long_uid}.1", "64 characters, all but the last the same"),
        (f"{new_uid()}.0", f"{new_uid()}.0", "another uid"),
    ]
    for cancelled_text, text, difference in pairs:
        trial.start_over()
        cancelled = trial.new_key(text=cancelled_text)
        key = trial.new_key(text=text, transaction_id=cancelled.transaction_id)
        trial.note(f"{cancelled.name} and {key.name} share all but their keys: {difference}")
        trial.expect(Command(Phase.COMPENSATE, cancelled), "nothing_to_undo")
        trial.expect(Command(Phase.EXECUTE, key), "done")


def _error_leaves_nothing(phase: Phase, flaw: Flaw, trial: Trial) -> None:
    key = trial.new_key()
    before = trial.data()
    flawed = Command(phase, key, flaw=flaw)
    trial.expect(flawed, "error")
    trial.expect_data(before, f"{flawed} had an effect.")
    trial.expect(Command(Phase.EXECUTE, key), "done")


def _error_leaves_it_done(phase: Phase, flaw: Flaw, trial: Trial) -> None:
    key = trial.new_key()
    first = trial.begin(key)
    before = trial.data()
    flawed = Command(phase, key, flaw=flaw)
    trial.expect(flawed, "error")
    trial.expect_data(before, f"{flawed} had an effect.")
    execute = Command(Phase.EXECUTE, key)
    require_same(execute, trial.expect(execute, "done"), first)
    if trial.role in UNDOABLE:
        trial.expect(Command(Phase.COMPENSATE, key), "undone")


def _unknown_action_gets_tombstone(trial: Trial) -> None:
    key = trial.new_key()
    trial.expect(Command(Phase.COMPENSATE, key, flaw=Flaw.UNKNOWN_ACTION), "nothing_to_undo")
    trial.expect(Command(Phase.EXECUTE, key), "refused")


_EXPIRY = (
    "Once a command's expire_time has passed, change nothing and answer error. The key's "
    "tombstone may have been forgotten by then, so nothing else stops a late command."
)
_UNKNOWN_ACTION = (
    "An unknown action is an error that changes nothing, so that a half-finished deployment "
    "neither aborts a transaction nor skips an undo. The exception is Compensate for a key with "
    "no record, which stores its tombstone whatever the action."
)

CHECKS = [
    Check(
        "stored: a done step stays done when it would now be refused",
        "Answer a repeated Execute from the record, without running the step. Otherwise the "
        "step that took the last item is refused when it is sent again, or takes effect twice.",
        partial(_answer_outlasts_its_cause, Sample.GOOD, Sample.REFUSED),
    ),
    Check(
        "stored: a refused step stays refused when it would now succeed",
        "Store refusals, and answer a repeated Execute from the record. Otherwise a late copy "
        "succeeds once the data has changed, after the refusal has aborted the transaction.",
        partial(_answer_outlasts_its_cause, Sample.REFUSED, Sample.GOOD),
        ABORTABLE,
    ),
    Check(
        "stored: a refusal keeps none of the step's writes",
        "Roll the step's writes back, as with a savepoint, and keep only its record. No undo "
        "runs for a refused step.",
        _refusal_has_no_effect,
        ABORTABLE,
    ),
    Check(
        "stored: a step that cannot be refused succeeds later",
        "A retriable or on-abort step is sent until it is done. Answer error in place of a "
        "refusal and store nothing, or the transaction can never finish.",
        _refusal_is_not_stored,
        ALL_ROLES - ABORTABLE,
    ),
    Check(
        "keys: similar keys have separate records",
        "Keep records by the whole of Command.key, up to 64 characters. The transaction id and "
        "the step's name can both be used again by another transaction.",
        _keys_are_apart,
        ABORTABLE,
        once=True,
    ),
    Check(
        "expiry: an expired Execute does not run",
        _EXPIRY,
        partial(_error_leaves_nothing, Phase.EXECUTE, Flaw.EXPIRED),
    ),
    Check(
        "expiry: an expired Compensate stores no tombstone",
        _EXPIRY,
        partial(_error_leaves_nothing, Phase.COMPENSATE, Flaw.EXPIRED),
        ABORTABLE,
    ),
    Check(
        "expiry: an expired Compensate undoes nothing",
        _EXPIRY,
        partial(_error_leaves_it_done, Phase.COMPENSATE, Flaw.EXPIRED),
        UNDOABLE,
    ),
    Check(
        "expiry: an expired Confirm confirms nothing",
        _EXPIRY,
        partial(_error_leaves_it_done, Phase.CONFIRM, Flaw.EXPIRED),
        needs_confirm=True,
    ),
    Check(
        "names: a command for another participant is an error",
        "Answer error to a name that is not yours, and store nothing. Otherwise a wrong address "
        "in the coordinator's settings reports steps as undone that still stand elsewhere.",
        partial(_error_leaves_nothing, Phase.COMPENSATE, Flaw.WRONG_PARTICIPANT),
        ABORTABLE,
        once=True,
    ),
    Check(
        "names: Execute of an unknown action is an error",
        _UNKNOWN_ACTION,
        partial(_error_leaves_nothing, Phase.EXECUTE, Flaw.UNKNOWN_ACTION),
        once=True,
    ),
    Check(
        "names: Compensate of an unknown action stores a tombstone",
        _UNKNOWN_ACTION,
        _unknown_action_gets_tombstone,
        ABORTABLE,
        once=True,
    ),
]
