from datetime import timedelta
from pathlib import Path

import pytest

from amends import Retry, Saga, Tcc
from amends._shared.limits import MIB
from amends.v1 import coordinator_pb2 as api
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core import answers, records, requests, stages, timers
from amends_coordinator.core.errors import Rejected
from amends_coordinator.core.times import NEVER, milliseconds
from tests.coordinator.script import AUDIT, POLICY, Script


def saga(*names, kind=Saga, **options):
    plan = kind("plan", deadline=timedelta(hours=1))
    for name in names:
        plan.step("p.act", name=name, **options)
    return plan


def at_pivot():
    script = Script(saga("a").pivot("p.act", name="pivot").retriable("p.act", name="after"))
    script.answer("execute a")
    return script


def resolve(script, step, resolution, **fields):
    request = api.ResolveRequest(step=step, resolution=resolution, audit=AUDIT, **fields)
    script.ask(requests.resolve, request)


def test_four_steps_that_succeed_wait_for_two_saves():
    script = Script(saga(*"abcd"))
    script.finish()
    sends = [f"execute {name}" for name in "abcd"]
    assert script.transcript == ["save executing", *sends, "save committed"]
    assert script.history == ["started", "done a", "done b", "done c", "done d", "committed"]


def test_a_refused_third_step_waits_for_three_saves_and_undoes_in_reverse():
    script = Script(saga(*"abcd"))
    script.answer("execute a")
    script.answer("execute b")
    script.answer("execute c", "refused", code="sold_out")
    script.finish()
    assert script.transcript == [
        *("save executing", "execute a", "execute b", "execute c"),
        *("save undoing", "compensate c", "compensate b", "compensate a", "save aborted"),
    ]
    assert script.history == [
        *("started", "done a", "done b", "failed c"),
        *("compensated c", "compensated b", "compensated a", "aborted"),
    ]


def test_tries_run_at_once_and_are_confirmed_only_after_the_decision_is_saved():
    script = Script(saga("a", "b", kind=Tcc))
    script.finish()
    assert script.transcript == [
        *("save executing", "execute a", "execute b"),
        *("save confirming", "confirm a", "confirm b", "save committed"),
    ]


def test_the_pivot_is_saved_before_it_is_sent_and_confirms_come_last():
    script = at_pivot()
    script.answer("execute pivot", wants_confirm=True)
    script.finish()
    assert script.transcript[2:] == [
        *("save pivoting", "execute pivot", "save following_up", "execute after"),
        *("confirm pivot", "save committed"),
    ]


def test_undo_runs_in_parallel_where_the_dependencies_allow():
    plan = saga("net").step("p.act", name="subnet").step("p.act", name="wall", after="net")
    script = Script(plan.step("p.act", name="machine"))
    for name in ("net", "subnet", "wall"):
        script.answer(f"execute {name}")
    script.answer("execute machine", "refused")
    script.answer("compensate machine", "nothing_to_undo")
    assert set(script.flying) == {"compensate subnet", "compensate wall"}
    script.answer("compensate wall", "undone")
    assert set(script.flying) == {"compensate subnet"}


def test_a_skipped_step_keeps_the_order_of_undo_and_gives_no_input():
    plan = saga("a").step("p.act", name="b", when=("a", "high"))
    script = Script(
        plan.step("p.act", name="c", uses=["b"]).step("p.act", name="d", when=("b", ""))
    )
    script.answer("execute a", label="low")
    assert not script.request("execute c").inputs
    script.answer("execute c", "refused")
    assert list(script.flying) == ["compensate c"]
    script.finish()
    assert "compensate b" not in script.transcript


def test_on_abort_steps_run_after_the_undo_and_get_their_confirms():
    script = Script(saga("a").on_abort("p.act", name="sorry"))
    script.answer("execute a", "refused")
    script.answer("compensate a", "nothing_to_undo")
    script.answer("execute sorry", wants_confirm=True)
    script.finish()
    assert script.transcript[-3:] == ["execute sorry", "confirm sorry", "save aborted"]


def test_unsaved_steps_are_undone_after_a_takeover_a_parking_and_a_load():
    script = Script(saga(*"abc"))
    script.answer("execute a")
    script.answer("execute b")
    script.crash()
    script.answer("execute a", "retry_later", delay={"seconds": 600})
    script.save(holder=None)
    script.crash()
    script.ask(requests.abort, AUDIT)
    script.finish()
    assert script.transcript[-4:] == [
        "compensate c",
        "compensate b",
        "compensate a",
        "save aborted",
    ]


def test_an_answer_that_the_abort_overtook_is_ignored():
    script = Script(saga("a", "b"))
    script.ask(requests.abort, AUDIT)
    script.answer("execute a")
    assert list(script.flying) == ["compensate a"]


@pytest.mark.parametrize(
    ("outcome", "ending"), [("too_late", pb.STATE_COMMITTED), ("nothing_to_undo", pb.STATE_ABORTED)]
)
def test_an_unknown_pivot_is_asked_and_its_answer_decides(outcome, ending):
    script = at_pivot()
    script.wait()
    assert script.transcript[-2:] == ["save questioning", "compensate pivot"]
    assert script.view.decision == pb.DECISION_UNDECIDED
    script.answer("compensate pivot", outcome)
    script.finish()
    assert script.view.state == ending
    assert script.view.HasField("failure") == (ending == pb.STATE_ABORTED)


def test_a_pivot_that_has_begun_is_asked_in_turn_until_it_is_stuck():
    script = at_pivot()
    script.ask(requests.abort, AUDIT)
    script.answer("execute pivot", "pending")
    began = script.now
    while not script.tx.stuck_ms:
        script.answer("compensate pivot", "retry_later")
        assert script.request("execute pivot").abort_requested
        script.answer("execute pivot", "pending")
        script.wait()
    assert script.tx.stuck_ms - began == POLICY.stuck_after_ms
    assert "compensate a" not in script.transcript


def test_the_deadline_does_nothing_past_the_pivot():
    script = at_pivot()
    script.answer("execute pivot")
    script.wait(10**9)
    script.crash()
    script.finish()
    assert script.view.state == pb.STATE_COMMITTED


def test_the_default_retries_back_off_and_outlast_a_restart():
    script, pauses = Script(saga("a")), []
    while "execute a" in script.flying:
        script.answer("execute a", "error", code="down")
        if not script.flying:
            pauses.append(script.wait())
    assert pauses[:8] == [100, 200, 400, 800, 1600, 3200, 5000, 5000]
    assert sum(pauses) * 0.75 > 60_000
    assert script.tx.failure.kind == pb.FAILURE_KIND_RETRIES_SPENT
    assert script.history.count("attempt_failed a") == 5


def test_an_outage_spends_the_retries_in_the_same_time_with_no_commands():
    script = Script(saga("a", retry=Retry(max_attempts=4)))
    script.defer("execute a", pb.WAIT_REASON_UNREACHABLE)
    assert script.wait() == 100 + 200 + 400
    script.defer("execute a", pb.WAIT_REASON_UNREACHABLE)
    assert script.tx.failure.code == "unreachable"


def test_a_blocked_transaction_is_parked_on_its_participant():
    script = at_pivot()
    script.answer("execute pivot")
    script.defer("execute after", pb.WAIT_REASON_PAUSED)
    script.save(holder=None)
    assert script.record.row.blocked_on == "p"
    answers.unblock(script.tx, "p")
    script.settle()
    assert script.transcript[-2:] == ["save following_up", "execute after"]


@pytest.mark.parametrize("outcome", ["pending", "retry_later"])
def test_waiting_spends_no_attempt_and_cannot_spin(outcome):
    script = Script(saga("a", retry=Retry(max_attempts=1)))
    field = "check_after" if outcome == "pending" else "delay"
    for _ in range(30):
        script.answer("execute a", outcome, **{field: {"nanos": 1}})
        pause = script.wait()
    assert pause == 1000
    assert script.request("execute a").command.waited.seconds > 0


def test_a_wake_that_overtakes_the_pending_answer_is_not_lost():
    script = Script(saga("a"))
    requests.wake(script.tx, "")
    script.settle()
    script.answer("execute a", "pending", check_after={"seconds": 999})
    assert list(script.flying) == ["execute a"]


def test_a_conflict_is_stuck_at_once_and_probed_slowly():
    script = Script(saga("a", kind=Tcc))
    script.answer("execute a")
    script.answer("confirm a", "conflict", reason="it was cancelled")
    script.save()
    assert script.view.stuck
    assert script.record.row.last_error == "conflict: it was cancelled"
    assert script.wait() == POLICY.stuck_probe_ms


def test_no_command_leaves_on_an_old_proof_of_holding():
    script = Script(saga("a", "b"))
    first = milliseconds(script.request("execute a").command.expire_time)
    assert first == script.now + POLICY.grace_ms + POLICY.step_timeout_ms
    script.now += POLICY.fresh_ms + 1
    script.answer("execute a")
    assert script.transcript[-2:] == ["save executing", "execute b"]


def test_a_resolution_stops_commands_and_waits_for_the_last_to_expire():
    script = at_pivot()
    expiry_ms = milliseconds(script.request("execute pivot").command.expire_time)
    script.answer("execute pivot", "error")
    resolve(script, "pivot", api.RESOLUTION_DONE, output={"json": "7"}, label="manual")
    script.ask(requests.retry, AUDIT)
    script.ask(requests.abort, AUDIT)
    script.crash()
    assert not script.flying
    script.wait()
    assert script.now > expiry_ms
    script.finish()
    assert script.view.state == pb.STATE_COMMITTED
    assert (script.view.steps[1].output.json, script.view.steps[1].label) == ("7", "manual")
    resolve(script, "pivot", api.RESOLUTION_DONE)


def test_a_real_answer_beats_a_resolution():
    script = at_pivot()
    resolve(script, "pivot", api.RESOLUTION_FAILED)
    script.answer("execute pivot")
    script.finish()
    assert script.view.state == pb.STATE_COMMITTED


@pytest.mark.parametrize(
    ("step", "resolution", "words"),
    [
        ("pivot", api.RESOLUTION_CONFIRMED, "only be done or failed"),
        ("after", api.RESOLUTION_DONE, "not started"),
        ("pivit", api.RESOLUTION_DONE, "Did you mean 'pivot'"),
    ],
)
def test_a_resolution_that_does_not_fit_is_turned_down(step, resolution, words):
    with pytest.raises(Rejected, match=words):
        resolve(at_pivot(), step, resolution)


def test_an_open_transaction_holds_its_pivot_for_the_commit():
    script = Script(pb.Plan(name="plan", open=True))
    steps = saga("a").pivot("p.act", name="pivot").to_proto().steps
    script.ask(requests.extend, steps, {"p"})
    script.finish()
    script.crash()
    script.finish()
    script.ask(requests.extend, steps, {"p"})
    assert "execute pivot" not in script.transcript
    script.ask(requests.commit, AUDIT)
    script.finish()
    assert script.view.state == pb.STATE_COMMITTED
    script.ask(requests.extend, steps, {"p"})
    with pytest.raises(Rejected, match="closed"):
        script.ask(requests.extend, saga("b").to_proto().steps, {"p"})


def test_steps_that_are_turned_down_leave_no_trace():
    script = Script(pb.Plan(name="plan", open=True))
    good = saga("a").pivot("p.act", name="pivot").to_proto().steps
    with pytest.raises(Rejected):
        script.ask(requests.extend, [*good, pb.Step(participant="nobody", action="x")], {"p"})
    script.ask(requests.extend, saga("b").to_proto().steps, {"p"})
    assert [step.name for step in script.view.steps] == ["b"]


def test_inputs_that_are_too_large_only_together_abort_before_the_pivot():
    plan = saga(*"abcd").pivot("p.act", name="pivot").retriable("p.act", uses=list("abcd"))
    script = Script(plan)
    for name in "abcd":
        script.answer(f"execute {name}", output={"raw": bytes(MIB)})
    script.finish()
    assert "execute pivot" not in script.transcript
    assert script.view.failure.kind == pb.FAILURE_KIND_TOO_LARGE


def test_an_oversized_output_aborts_while_it_can_and_is_dropped_after():
    output = {"raw": bytes(MIB + 1)}
    early = Script(saga("a"))
    early.answer("execute a", output=output)
    assert list(early.flying) == ["compensate a"]
    late = at_pivot()
    late.answer("execute pivot", output=output)
    late.finish()
    assert late.view.state == pb.STATE_COMMITTED
    assert late.view.steps[1].output_dropped


def test_a_payload_is_written_once_however_many_saves_follow():
    script = Script(Saga("plan").step("p.act", bytes(100_000), name="a"))
    for _ in range(5):
        script.answer("execute a", "retry_later")
        script.save()
        script.wait()
    assert script.record.row.part_count == 1
    assert len(script.record.row.tail) < 100


def test_a_restored_transaction_has_no_deadline_and_asks_every_step_again():
    script = Script(saga("a", "b"))
    script.answer("execute a")
    script.save()
    script.tx = records.read(script.record, POLICY)
    assert requests.mark_restored(script.tx, script.now)
    script.save(holder=None)
    script.now += 10**9
    script.crash()
    assert timers.next_tick_ms(script.tx) == NEVER
    with pytest.raises(Rejected, match="override-restored"):
        script.ask(requests.abort, AUDIT)
    script.finish()
    assert script.transcript[-3:] == ["execute a", "execute b", "save committed"]


def test_the_diagram_in_the_docs_is_drawn_from_the_table():
    page = Path(__file__).parents[2] / "docs" / "architecture.md"
    assert f"```mermaid\n{stages.diagram()}\n```" in page.read_text()
