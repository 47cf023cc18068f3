from datetime import timedelta

import pytest
from sqlalchemy import select
from sqlalchemy.orm import Session

from amends import Pending, Refuse, is_locked, lock_holder
from tests.participant.rig import (
    PIVOT,
    RETRIABLE,
    Account,
    at_once,
    compensate,
    confirm,
    execute,
    only,
    write,
)


@pytest.fixture
def rig(any_rig):
    @any_rig.bank.transactional("pay")
    def pay(ctx, names):
        write(ctx.session, ctx.key)
        for name in names:
            if name == "refuse":
                raise Refuse
            if name == "pend":
                return Pending()
            ctx.lock(name, wait=timedelta(seconds=5))
        return None

    pay.compensate(lambda ctx: None)
    return any_rig


@pytest.mark.parametrize("ending", [confirm, compensate])
def test_a_lock_holds_others_off_until_its_transaction_ends(rig, ending):
    assert rig.send(execute("a.0", payload=["x", "x"])).done.wants_confirm
    later = rig.send(execute("b.0", payload=["y", "x"])).retry_later
    assert later.reason == "x is locked by another transaction."
    assert timedelta(0) < later.delay.ToTimedelta() <= timedelta(seconds=5)
    assert (rig.effects(), rig.locks()) == (["a.0"], ["x"])
    rig.send(ending("a.0"))
    assert rig.locks() == []
    assert rig.says(execute("b.0", payload=["y", "x"])) == "done"


def test_two_transactions_that_lock_in_opposite_orders_both_end(rig):
    rig.send(execute("a.0", payload=["x"]))
    rig.send(execute("b.0", payload=["y"]))
    assert rig.says(execute("a.1", payload=["y"], waited=timedelta(seconds=4.9))) == "retry_later"
    assert rig.says(execute("b.1", payload=["x"])) == "retry_later"
    assert rig.send(execute("a.1", payload=["y"], waited=timedelta(seconds=5))).refused.code == (
        "locked"
    )
    rig.send(compensate("a.0"))
    assert rig.says(execute("b.1", payload=["x"])) == "done"


def test_a_step_that_cannot_be_refused_goes_on_waiting(rig):
    rig.send(execute("a.0", payload=["x"]))
    waiting = execute("b.0", payload=["x"], kind=RETRIABLE, waited=timedelta(days=1))
    assert rig.says(waiting) == "retry_later"


def test_steps_of_one_transaction_share_a_lock_until_the_last_lets_go(rig):
    assert [rig.says(execute(key, payload=["x"])) for key in ("a.0", "a.1")] == ["done", "done"]
    rig.send(compensate("a.1"))
    rig.send(compensate("a.1"))
    assert rig.locks() == ["x"]
    rig.send(compensate("a.0"))
    assert rig.locks() == []


def test_no_lock_outlives_its_transaction(rig):
    rig.send(execute("refused.0", payload=["a", "refuse"]))
    for payload in (["b", "pend"], ["b", "c", "refuse"]):
        rig.send(execute("pending.0", payload=payload))
    rig.send(execute("resolved.0", payload=["d"]))
    assert rig.locks() == ["b", "d"]
    rig.send(compensate("pending.0"))
    rig.running.forget(["resolved.0", "pending.0"])
    assert rig.locks() == []


def test_one_of_many_racing_transactions_gets_the_lock(rig):
    answers = at_once(rig.says, [execute(f"t{number}.0", payload=["x"]) for number in range(8)])
    assert sorted(answers) == ["done"] + ["retry_later"] * 7


def test_names_are_compared_exactly(rig):
    names = ["a", "A", "á", "🔒", "🔑"]
    answers = [rig.says(execute(f"t{n}.0", payload=[name])) for n, name in enumerate(names)]
    assert answers == ["done"] * len(names)
    for name in ("", "a ", "x" * 256, "a\0", 17):
        assert rig.send(execute(payload=[name])).error.code == "bad_lock_name"


def test_ordinary_readers_see_what_is_locked_and_by_whom(rig):
    with Session(rig.storage.engine) as session, session.begin():
        session.add_all([Account(name="held"), Account(name="free")])
    rig.send(execute("a.0", payload=["account:held"]))
    name = "account:" + Account.name
    assert rig.storage.read(select(Account.name).where(~is_locked(name))) == ["free"]
    holders = select(lock_holder(name), Account.name).order_by(Account.name)
    assert rig.storage.read(holders) == [None, "order-a"]
    assert rig.storage.read(select(is_locked("account:held"))) == [True]


@only("postgres", "mariadb")
def test_a_version_counter_stops_a_lost_update(rig):
    with Session(rig.storage.engine) as session, session.begin():
        session.add(Account(name="a"))

    @rig.bank.transactional("credit")
    def credit(ctx, overtaken):
        account = ctx.session.get(Account, "a")
        if overtaken:
            with Session(rig.storage.engine) as other, other.begin():
                other.get(Account, "a").balance += 100
        account.balance += 1

    assert rig.send(execute("a.0", "credit", True, kind=PIVOT)).error.code == "StaleDataError"
    assert rig.says(execute("a.0", "credit", False, kind=PIVOT)) == "done"
    assert rig.storage.read(select(Account.balance)) == [101]


def test_an_async_handler_must_await_its_lock(async_rig):
    @async_rig.bank.transactional("pay", read_only=True)
    async def pay(ctx, forget):
        lock = ctx.lock("x")
        if not forget:
            await lock

    assert "await ctx.lock" in async_rig.send(execute(payload=True)).error.message
    assert async_rig.says(execute(payload=False)) == "done"
    assert async_rig.says(execute("b.0", payload=False)) == "retry_later"
    assert (async_rig.says(confirm()), async_rig.locks()) == ("confirmed", [])
