import subprocess
import sys
import threading
import time
from asyncio import CancelledError
from datetime import timedelta

import pytest

from amends import Pending, Refuse
from amends._shared.limits import MAX_PAYLOAD_BYTES
from tests.participant.rig import (
    LONG,
    PIVOT,
    TCC,
    Effect,
    Gate,
    Rig,
    compensate,
    confirm,
    execute,
    only,
    outcome,
    write,
)
from tests.support.waiting import wait_until


def an_hour_ahead():
    return time.time() + 3600


class Outside:
    """An external action whose attempts follow a script, and the calls that they made."""

    def __init__(self, rig, *attempts, undos=(), confirms=()):
        self.calls = []

        def handler(name, script):
            script = list(script)

            def run(ctx, payload, output="-"):
                step = script.pop(0) if script else None
                result = step(ctx) if callable(step) else step
                self.calls.append(name if output == "-" else f"{name} {output}")
                ctx.on_done(lambda session: session.add(Effect(what=name)))
                if isinstance(result, BaseException):
                    raise result
                return result

            return run

        action = rig.bank.external("pay")(handler("charge", attempts))
        action.compensate(handler("void", undos))
        action.confirm(handler("capture", confirms))


def test_a_done_step_is_replayed_and_its_local_writes_commit_with_the_record(any_rig):
    outside = Outside(any_rig, "ch_1")
    assert any_rig.send(execute(mode=TCC)) == any_rig.send(execute(mode=TCC))
    assert [any_rig.says(confirm(mode=TCC)) for _ in range(2)] == ["confirmed"] * 2
    assert outside.calls == ["charge", "capture ch_1"]
    assert any_rig.effects() == ["charge", "capture"]


def test_while_an_attempt_runs_others_wait_and_no_database_transaction_is_open(any_rig):
    gate = Gate()
    outside = Outside(any_rig, lambda ctx: gate.pass_through())
    first = any_rig.in_background(execute())
    gate.wait_until_reached()
    assert {any_rig.says(request) for request in (execute(), confirm(), compensate())} == {
        "retry_later"
    }
    assert any_rig.storage.open_transactions() == 0
    gate.open()
    assert outcome(first.result()) == "done"
    assert outside.calls == ["charge"]


def test_a_try_that_had_its_effect_and_raised_is_undone_with_no_output(any_rig):
    outside = Outside(any_rig, TimeoutError())
    assert any_rig.says(execute()) == "error"
    assert any_rig.says(compensate()) == "undone"
    assert outside.calls == ["charge", "void None"]
    assert any_rig.effects() == ["void"]


KILLED = """
import os, signal, sys
from amends import Participant
from amends.v1.participant_pb2 import ExecuteRequest
bank = Participant("bank", sys.argv[1])
bank.external("pay")(lambda ctx: os.kill(os.getpid(), signal.SIGKILL)).compensate(lambda ctx: 0)
bank.handle(ExecuteRequest.FromString(sys.stdin.buffer.read()))
"""


def test_a_try_whose_process_was_killed_is_undone_once_its_lease_lapses(rig):
    outside = Outside(rig)
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, rig.storage.url], input=execute().SerializeToString()
    )
    assert killed.returncode == -9
    rig.skipped_seconds = -3600
    assert rig.says(compensate()) == "retry_later"
    rig.skipped_seconds = 3600
    assert rig.says(compensate()) == "undone"
    assert outside.calls == ["void None"]


def test_a_refusal_after_a_dead_attempt_is_followed_by_the_undo(rig):
    outside = Outside(rig, "lost", lambda ctx: Refuse(f"interrupted {ctx.interrupted}"))
    rig.crashes_left = 1
    rig.send(execute())
    assert rig.says(execute()) == "retry_later"
    rig.let_leases_lapse()
    assert rig.send(execute()).refused.reason == "interrupted True"
    assert rig.says(compensate()) == "undone"
    assert outside.calls == ["charge", "charge", "void None"]


def test_a_first_attempt_that_refuses_leaves_nothing_to_undo(rig):
    outside = Outside(rig, Refuse("declined"))
    assert [rig.says(r) for r in (execute(), compensate())] == ["refused", "nothing_to_undo"]
    assert (outside.calls, rig.effects()) == (["charge"], [])


def test_a_pivot_refuses_after_a_dead_attempt_only_by_vouching_for_it(rig):
    Outside(rig, "lost", Refuse("declined"), Refuse("declined", no_effect=True))
    rig.crashes_left = 1
    rig.send(execute(kind=PIVOT))
    rig.let_leases_lapse()
    assert "no_effect=True" in rig.send(execute(kind=PIVOT)).error.message
    assert rig.says(compensate(kind=PIVOT)) == "retry_later"
    assert rig.says(execute(kind=PIVOT)) == "refused"
    assert rig.says(compensate(kind=PIVOT)) == "nothing_to_undo"


def test_a_pending_step_is_not_interrupted_and_writes_locally_only_when_done(rig):
    Outside(rig, Pending("ch_1"), lambda ctx: f"{ctx.progress} {ctx.interrupted}")
    assert rig.says(execute()) == "pending"
    assert rig.effects() == []
    assert rig.send(execute()).done.output.json == '"ch_1 False"'
    assert rig.effects() == ["charge"]


def test_a_duplicate_step_is_refused_while_the_undo_runs(rig):
    gate = Gate()
    outside = Outside(rig, "ch_1", undos=[lambda ctx: gate.pass_through()])
    rig.send(execute())
    undo = rig.in_background(compensate())
    gate.wait_until_reached()
    answers = [rig.says(request) for request in (execute(), confirm(), compensate())]
    gate.open()
    assert answers == ["refused", "conflict", "retry_later"]
    assert outcome(undo.result()) == "undone"
    assert outside.calls == ["charge", "void ch_1"]


@pytest.mark.parametrize(("ending", "name"), [(compensate, "void"), (confirm, "capture")])
def test_an_interrupted_undo_or_confirm_runs_again(rig, ending, name):
    outside = Outside(rig, "ch_1", undos=[OSError()], confirms=[OSError()])
    rig.send(execute())
    assert rig.says(ending()) == "error"
    assert rig.says(ending()) in ("undone", "confirmed")
    assert outside.calls == ["charge", f"{name} ch_1", f"{name} ch_1"]
    assert rig.effects() == ["charge", name]


def test_only_the_current_attempt_stores_its_result(rig):
    gate = Gate()
    Outside(rig, lambda ctx: gate.pass_through() or "old", "new")
    with rig.bank.copy(clock=an_hour_ahead) as ahead:
        old = rig.in_background(execute())
        gate.wait_until_reached()
        new = ahead.handle(execute())
        gate.open()
    assert new.done.output.json == '"new"'
    assert old.result() == new
    assert rig.effects() == ["charge"]


@pytest.mark.parametrize(
    ("result", "failure"), [("late", OSError()), (TimeoutError(), CancelledError())]
)
def test_an_attempt_that_ends_after_the_undo_repeats_it_until_it_succeeds(any_rig, result, failure):
    gate = Gate()
    outside = Outside(any_rig, lambda ctx: gate.pass_through() or result, undos=[None, failure])
    late = any_rig.in_background(execute())
    gate.wait_until_reached()
    with any_rig.bank.copy(clock=an_hour_ahead) as ahead:
        assert outcome(ahead.handle(compensate())) == "undone"
    gate.open()
    assert outcome(late.result()) == "refused"
    assert outside.calls == ["void None", "charge", "void None", "void None"]
    assert (any_rig.states(), any_rig.effects()) == (["compensated"], ["void"])


def test_an_undo_that_began_before_a_late_attempt_ended_does_not_count(rig):
    charging, voiding = Gate(), Gate()
    outside = Outside(
        rig, lambda ctx: charging.pass_through(), undos=[lambda ctx: voiding.pass_through()]
    )
    late = rig.in_background(execute())
    charging.wait_until_reached()
    with rig.bank.copy(clock=an_hour_ahead) as ahead:
        early_undo = rig.threads.submit(ahead.handle, compensate())
        voiding.wait_until_reached()
        charging.open()
        assert outcome(late.result()) == "refused"
        assert outside.calls == ["charge", "void None"]
        voiding.open()
        assert outcome(early_undo.result()) == "undone"
    assert rig.effects() == ["void"]


@pytest.mark.parametrize("url", ["url", "async_url"])
def test_the_lease_of_a_running_attempt_is_renewed(storage, url):
    with Rig(storage, getattr(storage, url), lease=timedelta(seconds=0.2)) as rig:
        gate = Gate()
        Outside(rig, lambda ctx: gate.pass_through())
        running = rig.in_background(execute())
        gate.wait_until_reached()
        first = rig.running.record("a.0").lease_until_ms
        wait_until(lambda: rig.running.record("a.0").lease_until_ms > first, "a renewal")
        gate.open()
        assert outcome(running.result()) == "done"
        assert rig.running.record("a.0").lease_until_ms is None


def test_a_failed_local_write_interrupts_the_attempt(rig):
    def fail(session):
        write(session, "half")
        raise ValueError

    Outside(rig, lambda ctx: ctx.on_done(fail), lambda ctx: ctx.interrupted)
    assert rig.send(execute()).error.code == "ValueError"
    assert rig.effects() == []
    assert rig.send(execute()).done.output.json == "true"


def test_an_output_over_the_limit_is_dropped_and_the_step_is_done(rig):
    outside = Outside(rig, b"x" * (MAX_PAYLOAD_BYTES + 1))
    for _ in range(2):
        done = rig.send(execute()).done
        assert done.output_dropped
        assert not done.HasField("output")
    rig.send(compensate())
    assert outside.calls == ["charge", "void None"]


@only("sqlite")
def test_a_blocking_handler_never_runs_on_the_event_loop(async_rig):
    both = threading.Barrier(2)
    async_rig.bank.external("pay", read_only=True)(lambda ctx: both.wait(LONG))
    running = [async_rig.in_background(execute(key)) for key in ("a.0", "b.0")]
    assert [outcome(each.result()) for each in running] == ["done", "done"]
