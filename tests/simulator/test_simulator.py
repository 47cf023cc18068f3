"""The quick run, and proof that the simulator notices when a rule is broken."""

import pytest
from click.testing import CliRunner

from amends.participant import guard, record
from amends.participant.guard import Verdict
from amends_coordinator.core import records, requests
from amends_coordinator.core.machine import Transaction
from amends_coordinator.core.stages import TRANSITIONS, Move, Stage, Trigger
from tests.simulator.__main__ import main
from tests.simulator.audit import ATOMIC, EXPIRY, ONCE, ORDER, PROGRESS, TRUTH, UNDO_ORDER
from tests.simulator.log import Log
from tests.simulator.simulation import Totals, failures, replay
from tests.simulator.world import FAULTS


def test_no_promise_is_broken_under_faults():
    totals = Totals()
    for seed, violation in failures(range(5000), totals):
        pytest.fail(f"Seed {seed} breaks a promise. {violation}\n{replay(seed)[0]}")
    # A run that never reaches the hard cases would pass too.
    assert set(totals.faults) == set(FAULTS)
    assert len(totals.outcomes) == 5
    assert len(totals.seen) == 6
    assert min((totals.outcomes + totals.seen).values()) >= 10


def send_the_pivot_before_its_save(patch):
    patch.setitem(TRANSITIONS[Stage.EXECUTING], Trigger.COMPLETE, Move(Stage.PIVOTING, False))


def undo_before_the_decision_is_saved(patch):
    patch.setitem(TRANSITIONS[Stage.EXECUTING], Trigger.ABORT_WISHED, Move(Stage.UNDOING, False))


def trust_saved_progress_after_a_takeover(patch):
    def take_over(saved, policy, now):
        tx = real(saved, policy, now)
        if tx.stage <= Stage.QUESTIONING:
            for step in tx.graph.steps:
                step.may_have_run = step.index in tx.active or step.name in _named_in(tx.history)
        return tx

    real = records.take_over
    patch.setattr(records, "take_over", take_over)


def _named_in(history):
    return {event.step for event in history}


def undo_only_steps_known_to_be_done(patch):
    def drop_work(tx, now):
        for activity in tx.active.values():
            activity.step.may_have_run = False
        real(tx, now)

    real = Transaction._drop_work
    patch.setattr(Transaction, "_drop_work", drop_work)


def guess_that_an_unknown_pivot_failed(patch):
    patch.setitem(TRANSITIONS[Stage.PIVOTING], Trigger.ABORT_WISHED, Move(Stage.UNDOING, True))


def save_without_comparing_versions(patch):
    patch.setattr(Log, "accepts", lambda log, row: log.row is None or row.version > 1)


def store_no_tombstones(patch):
    nothing = Verdict.NOTHING_TO_UNDO
    patch.setitem(guard._TABLE, None, (Verdict.RUN, Verdict.CONFLICT, nothing, nothing))


def run_a_done_step_again(patch):
    row = guard._TABLE[record.State.DONE]
    patch.setitem(guard._TABLE, record.State.DONE, (Verdict.RUN, *row[1:]))


def leave_a_late_attempt_standing(patch):
    def ending(*arguments):
        found = real(*arguments)
        return record.Ending.DISCARD if found is record.Ending.UNDO_AGAIN else found

    real = record.ending
    patch.setattr(record, "ending", ending)


def undo_all_steps_at_once(patch):
    def enlist(tx, candidates, now):
        if tx.stage is Stage.UNDOING:
            for step in candidates:
                step.after = ()
        real(tx, candidates, now)

    real = Transaction.enlist
    patch.setattr(Transaction, "enlist", enlist)


def ignore_conditions(patch):
    patch.setattr("amends_coordinator.core.machine._condition_holds", lambda step, tested: True)


def resolve_before_commands_expire(patch):
    def resolve(tx, request, now):
        last_expiry_ms, tx.last_expiry_ms = tx.last_expiry_ms, 0
        try:
            real(tx, request, now)
        finally:
            tx.last_expiry_ms = last_expiry_ms

    real = requests.resolve
    patch.setattr(requests, "resolve", resolve)


def forget_before_commands_expire(patch):
    real = records.leftovers
    patch.setattr(records, "leftovers", lambda *saved: (real(*saved)[0], 0))


def park_with_no_time_to_wake(patch):
    patch.setattr(records, "_parking", lambda tx, now: (None, None))


@pytest.mark.parametrize(
    ("sabotage", "promises"),
    [
        (send_the_pivot_before_its_save, {ATOMIC}),  # C1
        (undo_before_the_decision_is_saved, {ATOMIC}),  # C1
        (trust_saved_progress_after_a_takeover, {ATOMIC, UNDO_ORDER}),  # C3
        (undo_only_steps_known_to_be_done, {ATOMIC, UNDO_ORDER}),  # C3
        (guess_that_an_unknown_pivot_failed, {ATOMIC}),  # C4
        (save_without_comparing_versions, {ATOMIC, TRUTH}),  # C5
        (resolve_before_commands_expire, {EXPIRY}),  # C6
        (park_with_no_time_to_wake, {PROGRESS}),  # C6
        (forget_before_commands_expire, {EXPIRY}),  # C8
        (store_no_tombstones, {ATOMIC, UNDO_ORDER}),
        (run_a_done_step_again, {ONCE}),
        (leave_a_late_attempt_standing, {ATOMIC}),  # P1
        (undo_all_steps_at_once, {UNDO_ORDER}),
        (ignore_conditions, {ORDER}),
    ],
    ids=lambda value: getattr(value, "__name__", "caught"),
)
def test_a_broken_rule_is_caught_each_time(monkeypatch, sabotage, promises):
    sabotage(monkeypatch)
    caught = []
    for first in (0, 100_000, 200_000):
        found = failures(range(first, first + 20_000))
        caught.append(next((seed for seed, broken in found if broken.rule in promises), None))
    assert None not in caught
    monkeypatch.undo()
    assert not list(failures(caught))


def test_a_seed_replays_its_failure_as_a_transcript(monkeypatch):
    guess_that_an_unknown_pivot_failed(monkeypatch)
    seed, violation = next(failures(range(3000)))
    transcript, again = replay(seed)
    assert str(again) == str(violation)
    assert transcript == replay(seed)[0]
    assert "sends execute pivot" in transcript
    assert transcript.endswith(f"BROKEN    {violation}")


def test_the_command_reports_totals_or_else_the_failing_seed(monkeypatch):
    passed = CliRunner().invoke(main, ["--count", "50", "--first", "7"])
    assert passed.exit_code == 0
    assert "committed" in passed.output
    assert "seeds 7 to 56" in passed.output

    guess_that_an_unknown_pivot_failed(monkeypatch)
    seed, _ = next(failures(range(3000)))
    failed = CliRunner().invoke(main, [])
    assert failed.exit_code == 1
    assert f"--replay {seed}" in failed.output
    replayed = CliRunner().invoke(main, ["--replay", str(seed)])
    assert replayed.exit_code == 1
    assert failed.output.startswith(replayed.output)
