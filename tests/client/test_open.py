import asyncio
from datetime import timedelta

import pytest

from amends import Aborted, AsyncClient, IdReused, Saga, StillRunning, Tcc, WrongState
from tests.client.bank import Hold, Money


def transfer(client, id, amount=10):
    with client.open(Tcc("transfer"), id=id) as tx:
        hold = tx.step("bank.hold_debit", Money(amount), returns=Hold)
        tx.step("bank.hold_credit", Money(hold.net))
        return tx.commit()


def vanish_after_the_debit(client, id, deadline=None):
    tx = client.open(Tcc("transfer", deadline=deadline), id=id).__enter__()
    tx.step("bank.hold_debit", Money(10))


TRANSFERRED = ["confirm hold_credit", "confirm hold_debit", "hold_credit", "hold_debit"]


def test_a_later_step_is_built_from_an_earlier_output(client, bank, id):
    assert transfer(client, id).output("bank.hold_credit", Hold) == Hold(8)
    assert sorted(bank.journal(id)) == TRANSFERRED


def test_a_rerun_replays_what_ran_before_and_after_the_commit(client, bank, id):
    vanish_after_the_debit(client, id)
    assert transfer(client, id).committed
    assert transfer(client, id).committed
    assert sorted(bank.journal(id)) == TRANSFERRED


def test_a_rerun_with_other_content_is_turned_down(client, bank, id):
    transfer(client, id)
    with pytest.raises(IdReused, match="hold_debit"):
        transfer(client, id, amount=11)
    assert sorted(bank.journal(id)) == TRANSFERRED


def test_a_rerun_on_another_path_does_not_commit_the_first_runs_steps(client, bank, id):
    vanish_after_the_debit(client, id)
    with pytest.raises(WrongState, match="hold_debit"), client.open(Tcc("transfer"), id=id) as tx:
        tx.step("bank.hold_credit", Money(1))
        tx.commit()
    assert sorted(bank.journal(id)[2:]) == ["undo hold_credit", "undo hold_debit"]


def test_a_rerun_that_skips_the_commit_does_not_pass_for_an_abort(client, id):
    transfer(client, id)
    with pytest.raises(WrongState, match="already committed"), client.open(Tcc("transfer"), id=id):
        pass


def test_the_deadline_aborts_for_a_caller_that_vanished(client, bank, id):
    client.open(Tcc("transfer", deadline=timedelta(seconds=0.3)), id=id).__enter__()
    assert client.wait(id).failure.kind == "deadline"

    with pytest.raises(Aborted, match="deadline"):
        vanish_after_the_debit(client, id, timedelta(seconds=0.3))
    assert bank.journal(id) == []


def test_a_refusal_raises_once_the_earlier_steps_are_undone_and_again_on_a_rerun(client, bank, id):
    for _ in range(2):
        with pytest.raises(Aborted) as caught, client.open(Saga("x"), id=id) as tx:
            tx.step("bank.debit", Money(1))
            tx.step("bank.credit", Money(500))
        assert caught.value.failure.code == "insufficient_funds"
        assert bank.journal(id) == ["debit", "undo debit"]


def test_leaving_without_a_commit_aborts(client, bank, id):
    with client.open(Saga("x"), id=id) as tx:
        tx.on_abort("bank.notify", Money(1))
        tx.step("bank.debit", Money(1))
    assert tx.result.aborted
    assert bank.journal(id) == ["debit", "undo debit", "notify"]


def test_an_exception_aborts_and_its_message_stays_with_the_caller(client, bank, id):
    with pytest.raises(KeyError), client.open(Saga("x"), id=id) as tx:
        tx.step("bank.debit", Money(1))
        raise KeyError("card-number")
    assert bank.journal(id) == ["debit", "undo debit"]
    assert "KeyError" in str(tx.result.history) and "card-number" not in str(tx.result.to_proto())


def test_the_same_step_twice_in_a_block_is_not_taken_for_a_replay(client, bank, id):
    with client.open(Saga("x"), id=id) as tx:
        tx.step("bank.debit", Money(1))
        with pytest.raises(ValueError, match="pass name="):
            tx.step("bank.debit", Money(1))
        tx.step("bank.debit", Money(1), name="again")
        tx.commit()
        with pytest.raises(WrongState, match="no steps after"):
            tx.step("bank.credit", Money(1))
    assert bank.journal(id) == ["debit", "debit"]


def test_the_pivot_waits_for_the_commit_and_can_still_abort(client, bank, id):
    with pytest.raises(Aborted, match="was refused"), client.open(Saga("x"), id=id) as tx:
        tx.step("bank.debit", Money(1))
        tx.pivot("bank.credit", Money(500))
        tx.retriable("bank.notify", Money(1))
        assert client.get(id).steps["bank.credit"].state == "not_started"
        tx.commit()
    assert bank.journal(id) == ["debit", "undo debit"]


def test_labels_and_skipped_steps(client, bank, id):
    with client.open(Saga("x"), id=id) as tx:
        tx.step("bank.rate", "high")
        assert tx.label("bank.rate") == "high"
        assert tx.step("bank.debit", Money(1), when=("bank.rate", "low"), returns=Hold) is None
        tx.commit()
    assert bank.journal(id) == []


def test_async_steps_run_together_and_a_cancelled_block_aborts(coordinator, client, bank, id):
    async def block(caller, id, reached=None):
        async with caller.open(Tcc("transfer"), id=id) as tx:
            await asyncio.gather(
                tx.step("bank.hold_debit", Money(1)), tx.step("bank.hold_credit", Money(1))
            )
            if reached:
                reached.set()
                await asyncio.Future()
            return await tx.commit()

    async def scenario():
        async with AsyncClient(coordinator.address) as caller:
            assert (await block(caller, id)).committed
            reached = asyncio.Event()
            task = asyncio.create_task(block(caller, f"{id}-cancelled", reached))
            await reached.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    asyncio.run(scenario())
    assert sorted(bank.journal(id)) == TRANSFERRED
    assert client.wait(f"{id}-cancelled").failure.kind == "requested"


def test_a_step_outside_its_block_is_named(client):
    with pytest.raises(WrongState, match=r"with client\.open"):
        client.open(Saga("x")).step("bank.debit")


def test_a_rerun_that_raises_does_not_pass_for_an_abort(client, id):
    transfer(client, id)
    with pytest.raises(WrongState, match="already committed"), client.open(Tcc("transfer"), id=id):
        raise ValueError("not enough money")


def test_a_step_that_the_caller_gave_up_on_is_not_committed_with_the_rest(client, id):
    client.pause("bank")
    try:
        with client.open(Tcc("transfer"), id=id, timeout=timedelta(seconds=1)) as tx:
            with pytest.raises(StillRunning):
                tx.step("bank.hold_debit", Money(10))
            with pytest.raises(WrongState, match="hold_debit"):
                tx.commit()
    finally:
        client.resume("bank")
    assert client.wait(id).aborted
