import time
import uuid
from dataclasses import dataclass
from datetime import timedelta

import pytest
from google.protobuf.wrappers_pb2 import Int32Value
from pydantic import BaseModel

from amends import Done, Pending, Refuse, RetryLater
from amends._shared.codec import decode
from amends._shared.limits import MAX_PAYLOAD_BYTES, MAX_PROGRESS_BYTES
from tests.participant.rig import (
    ON_ABORT,
    PIVOT,
    RETRIABLE,
    TCC,
    at_once,
    compensate,
    confirm,
    execute,
    only,
    outcome,
    write,
)


@dataclass
class Order:
    cents: int


class Receipt(BaseModel):
    number: str


def test_a_repeated_step_runs_once_and_replays_its_answer(any_rig):
    @any_rig.bank.transactional("pay")
    def pay(ctx, order: Order):
        write(ctx.session, f"{ctx.transaction_id} {ctx.step} {order.cents}")
        return Done(Receipt(number=uuid.uuid4().hex), label="large")

    first = any_rig.send(execute(payload=Order(5), kind=RETRIABLE))
    assert first.done.label == "large"
    assert any_rig.send(execute(payload=Order(5), kind=RETRIABLE)) == first
    assert any_rig.effects() == ["order-a bank.pay 5"]


def test_racing_copies_of_a_step_run_once(any_rig):
    any_rig.add_pay()
    assert set(at_once(any_rig.says, [execute()] * 8)) == {"done"}
    assert any_rig.effects() == ["pay a.0"]


def test_a_refusal_is_stored_and_its_writes_are_rolled_back(any_rig):
    any_rig.add_pay()
    refusal = any_rig.send(execute(payload="no"))
    assert (refusal.refused.code, refusal.refused.reason) == (
        "insufficient_funds",
        "not enough money",
    )
    assert any_rig.send(execute(payload="yes")) == refusal
    assert any_rig.says(compensate()) == "nothing_to_undo"
    assert any_rig.says(confirm()) == "conflict"
    assert any_rig.effects() == []


@pytest.mark.parametrize(("racer", "answer"), [(execute(), "done"), (compensate(), "refused")])
def test_a_refusal_yields_to_a_command_that_took_the_key_before_it_was_stored(
    rig, monkeypatch, racer, answer
):
    from amends.participant import transactional

    rig.add_pay()
    store_refusal, other = transactional._store_refusal, rig.replica()

    def overtaken(*arguments):
        other.handle(racer)
        return store_refusal(*arguments)

    monkeypatch.setattr(transactional, "_store_refusal", overtaken)
    response = rig.send(execute(payload="no"))
    assert outcome(response) == answer
    assert response.refused.code != "insufficient_funds"
    assert rig.send(execute(payload="no")) == response


def test_a_cancel_that_comes_first_refuses_the_try_across_a_restart(rig):
    rig.add_pay()
    assert rig.says(compensate()) == "nothing_to_undo"
    rig.running.close()
    restarted = rig.replica()
    assert [restarted.handle(execute()).refused.code for _ in range(3)] == ["compensated"] * 3
    assert rig.effects() == []
    assert rig.storage.open_transactions() == 0


def test_the_undo_gets_the_payload_inputs_and_output_of_a_step_whose_reply_was_lost(rig):
    made, seen = [], []

    @rig.bank.transactional("pay")
    def pay(ctx, order: Order):
        made.append(Receipt(number=uuid.uuid4().hex))
        return made[-1]

    @pay.compensate
    def refund(ctx, order, receipt: Receipt | None):
        seen.append((order, ctx.input("quote", Order), receipt, ctx.was_done))

    rig.send(execute(payload=Order(5), inputs={"quote": Order(4)}))
    assert [rig.says(compensate(payload=Order(5))) for _ in range(2)] == ["undone"] * 2
    assert seen == [(Order(5), Order(4), made[0], True)]
    assert rig.says(execute(payload=Order(5))) == "refused"


def test_a_try_is_confirmed_once_and_cannot_be_cancelled_afterwards(any_rig):
    any_rig.add_pay().confirm(lambda ctx, _, output: write(ctx.session, f"settle {output}"))
    assert any_rig.says(confirm(mode=TCC)) == "conflict"
    done = any_rig.send(execute(payload=7, mode=TCC))
    assert [any_rig.says(confirm(mode=TCC)) for _ in range(2)] == ["confirmed"] * 2
    assert any_rig.says(compensate(mode=TCC)) == "conflict"
    assert any_rig.send(execute(payload=7, mode=TCC)) == done
    assert any_rig.effects() == ["pay a.0", "settle 7"]


def test_a_saga_step_asks_for_a_confirm_only_if_it_has_one(rig):
    pay = rig.add_pay()
    assert not rig.send(execute("a.0")).done.wants_confirm
    pay.confirm(lambda ctx: None)
    assert [rig.send(execute("a.1")).done.wants_confirm for _ in range(2)] == [True, True]


def test_compensating_a_pivot_is_a_question(rig):
    rig.add_pay()
    done = rig.send(execute("a.0", payload=1, kind=PIVOT)).done
    assert rig.send(compensate("a.0", kind=PIVOT)).too_late == done
    assert rig.says(compensate("b.0", kind=PIVOT)) == "nothing_to_undo"
    assert rig.says(execute("b.0", kind=PIVOT)) == "refused"
    assert rig.effects() == ["pay a.0"]


@pytest.mark.parametrize("error", [ValueError(), RetryLater(), SystemExit(), StopIteration()])
def test_any_other_exception_stores_nothing(any_rig, error):
    errors = [error]

    @any_rig.bank.transactional("pay")
    def pay(ctx):
        write(ctx.session, "pay")
        if errors:
            raise errors.pop()

    expected = "retry_later" if isinstance(error, RetryLater) else "error"
    assert any_rig.says(execute(kind=PIVOT)) == expected
    assert any_rig.effects() == any_rig.states() == []
    assert any_rig.says(execute(kind=PIVOT)) == "done"


def test_a_crash_between_the_handler_and_the_record_leaves_neither(rig):
    rig.add_pay()
    for request, effects in [(execute(), []), (compensate(), ["pay a.0"])]:
        rig.crashes_left = 1
        assert rig.send(request).error.code == "crashed"
        assert rig.effects() == effects
        rig.send(request)
    assert rig.effects() == ["pay a.0", "refund a.0"]


@only("sqlite")
def test_a_refusal_is_an_error_once_the_outcome_is_settled(rig):
    def refuse(ctx, payload):
        if payload:
            raise Refuse("no")

    action = rig.bank.transactional("pay")(refuse)
    action.compensate(refuse)
    action.confirm(refuse)
    rig.send(execute())
    for request in [
        execute("b.0", payload=1, kind=RETRIABLE),
        execute("b.0", payload=1, kind=ON_ABORT),
        compensate(payload=1),
        confirm(payload=1),
    ]:
        assert rig.send(request).error.code == "cannot_refuse"
    assert rig.states() == ["done"]


def test_each_pending_run_commits_and_the_next_gets_its_progress(rig):
    @rig.bank.transactional("pay")
    def pay(ctx):
        cents = ctx.progress["cents"] if ctx.progress else 0
        write(ctx.session, f"run {cents}")
        if cents == 2:
            return ctx.progress_as(Order).cents
        return Pending(Order(cents + 1), check_after=timedelta(minutes=10))

    pending = rig.send(execute(kind=PIVOT)).pending
    assert (decode(pending.progress), pending.check_after.seconds) == ({"cents": 1}, 600)
    assert rig.says(compensate(kind=PIVOT)) == rig.says(confirm(kind=PIVOT)) == "retry_later"
    assert rig.says(execute(kind=PIVOT)) == "pending"
    assert decode(rig.send(execute(kind=PIVOT)).done.output) == 2
    assert rig.effects() == ["run 0", "run 1", "run 2"]


def test_a_step_that_is_refused_after_pending_is_undone_with_no_output(rig):
    @rig.bank.transactional("pay")
    def pay(ctx, payload):
        write(ctx.session, f"ask {payload}")
        if payload == 2:
            raise Refuse("declined", code="declined")
        return Pending()

    pay.compensate(lambda ctx, _, output: write(ctx.session, f"undo {output} {ctx.was_done}"))
    assert [rig.says(execute(payload=n)) for n in (1, 2)] == ["pending", "refused"]
    assert rig.says(compensate()) == "undone"
    assert rig.effects() == ["ask 1", "undo None False"]


def test_a_pivot_that_refuses_after_pending_keeps_its_writes_and_frees_its_locks(rig):
    @rig.bank.transactional("pay")
    def pay(ctx):
        ctx.lock(f"lock {ctx.abort_requested}")
        write(ctx.session, "withdraw" if ctx.abort_requested else "ask")
        if ctx.abort_requested:
            raise Refuse("withdrawn")
        return Pending()

    assert rig.says(execute(kind=PIVOT)) == "pending"
    assert rig.says(execute(kind=PIVOT, abort_requested=True)) == "refused"
    assert (rig.effects(), rig.locks()) == (["ask", "withdraw"], [])
    assert rig.says(compensate(kind=PIVOT)) == "nothing_to_undo"


@only("sqlite")
def test_retry_later_carries_its_delay_and_reason(rig):
    @rig.bank.transactional("pay", read_only=True)
    def pay(ctx):
        raise RetryLater("closed today", delay=timedelta(hours=1))

    later = rig.send(execute()).retry_later
    assert (later.reason, later.delay.seconds) == ("closed today", 3600)


@only("sqlite")
def test_a_step_that_could_not_be_finished_is_not_begun(rig):
    pay = rig.bank.transactional("pay")(lambda ctx: write(ctx.session, "pay") and None)
    assert "no compensate handler" in rig.send(execute()).error.message
    pay.compensate(lambda ctx: None)
    assert "no confirm handler" in rig.send(execute(mode=TCC)).error.message
    assert rig.effects() == rig.states() == []


@only("sqlite")
@pytest.mark.parametrize("kind", ["transactional", "external"])
def test_a_read_only_action_needs_no_undo_or_confirm(rig, kind):
    getattr(rig.bank, kind)("pay", read_only=True)(lambda ctx: 1)
    requests = [execute(mode=TCC), confirm(mode=TCC), execute("b.0"), compensate("b.0")]
    assert list(map(rig.says, requests)) == ["done", "confirmed", "done", "undone"]


def test_an_unknown_action_is_an_error_until_it_is_deployed(rig):
    rig.add_pay()
    error = rig.send(execute(action="pya")).error
    assert (error.code, error.permanent) == ("unknown_action", False)
    assert "Did you mean 'pay'?" in error.message
    assert rig.states() == []
    rig.bank.transactional("pya", read_only=True)(lambda ctx: None)
    assert rig.says(execute(action="pya")) == "done"


def test_compensating_an_unknown_action_leaves_a_tombstone_only_where_nothing_ran(rig):
    rig.add_pay()
    rig.send(execute("a.0"))
    assert rig.send(compensate("a.0", "gone")).error.code == "unknown_action"
    assert [rig.says(compensate("b.0", "gone")) for _ in range(2)] == ["nothing_to_undo"] * 2
    assert rig.states() == ["done", "tombstone"]


@pytest.mark.parametrize("kind", ["transactional", "external"])
def test_a_payload_that_lacks_a_field_is_an_error_that_stores_nothing(rig, kind):
    @getattr(rig.bank, kind)("pay", read_only=True)
    def pay(ctx, order: Order):
        pass

    error = rig.send(execute(payload={"card": "4111"})).error
    assert (error.code, error.permanent) == ("bad_payload", False)
    assert "cents: missing" in error.message
    assert "4111" not in error.message
    assert rig.states() == []
    assert rig.says(compensate(payload={"card": "4111"})) == "nothing_to_undo"


@only("sqlite")
@pytest.mark.parametrize(
    "value", [Order(1), Receipt(number="é"), {"a": [1]}, Int32Value(value=3), b"\x00\xff", 0]
)
def test_payloads_arrive_as_the_annotated_type(rig, value):
    seen = []

    def pay(ctx, payload):
        seen.append(payload)
        return payload

    pay.__annotations__["payload"] = type(value)
    rig.bank.transactional("pay", read_only=True)(pay)
    assert decode(rig.send(execute(payload=value)).done.output, type(value)) == value
    assert seen == [value]


@only("sqlite")
def test_an_absent_input_is_an_error_unless_it_has_a_default(rig):
    @rig.bank.transactional("pay", read_only=True)
    def pay(ctx):
        return [ctx.input("tip", int, default=None), ctx.input("qoute", Order).cents]

    error = rig.send(execute(inputs={"quote": Order(4)})).error
    assert error.code == "missing_input"
    assert "Did you mean 'quote'?" in error.message
    assert decode(rig.send(execute(inputs={"qoute": Order(4)})).done.output) == [None, 4]


def test_an_output_over_the_limit_is_a_permanent_error_with_no_effect(any_rig):
    @any_rig.bank.transactional("pay")
    def pay(ctx, size):
        write(ctx.session, f"pay {size}")
        return b"\xfe" * size

    error = any_rig.send(execute(payload=MAX_PAYLOAD_BYTES + 1, kind=PIVOT)).error
    assert (error.code, error.permanent) == ("output_too_large", True)
    assert any_rig.effects() == []
    for _ in range(2):
        done = any_rig.send(execute(payload=MAX_PAYLOAD_BYTES, kind=PIVOT)).done
        assert done.output.raw == b"\xfe" * MAX_PAYLOAD_BYTES


@only("sqlite")
def test_progress_over_the_limit_is_an_error(rig):
    rig.bank.transactional("pay", read_only=True)(lambda ctx, size: Pending(b"x" * size))
    assert rig.says(execute(payload=MAX_PROGRESS_BYTES)) == "pending"
    assert rig.send(execute(payload=2 * MAX_PROGRESS_BYTES)).error.code == "progress_too_large"


def test_forgetting_spares_open_transactions_and_lets_no_late_try_in(any_rig):
    any_rig.add_pay()
    late_try = execute("finished.0", expires=time.time() + 600)
    any_rig.send(execute("open.0"))
    any_rig.send(compensate("finished.0"))
    any_rig.skipped_seconds = 3600
    any_rig.running.forget(["finished.0", "never.0"])
    assert any_rig.send(late_try).error.code == "expired"
    assert any_rig.states() == ["done"]
    assert any_rig.says(compensate("open.0")) == "undone"
    assert any_rig.effects() == ["pay open.0", "refund open.0"]


def test_keys_that_a_collation_or_quoting_could_confuse_stay_apart(any_rig):
    any_rig.add_pay()
    keys = ["a.0", "A.0", "a'.0", "a\\.0", "{}$1%s.0", "x" * 64, "x" * 63 + "y"]
    for key in keys * 2:
        assert any_rig.says(execute(key)) == "done"
    assert any_rig.effects() == [f"pay {key}" for key in keys]
