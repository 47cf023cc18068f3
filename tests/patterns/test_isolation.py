"""Each anomaly happens with careless handlers, and its countermeasures stop it."""

from datetime import timedelta

import pytest
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from amends import Saga, is_locked
from amends.client import Mode, WaitReason
from docs.examples.isolation import hotel, ledger
from docs.examples.isolation.hotel import Price, Quote
from docs.examples.isolation.ledger import LARGE_CENTS, Entry
from tests.patterns.services import (
    PATIENCE,
    Paused,
    careless_hotel,
    careless_ledger,
    wait_for_step,
)

OPENING_CENTS = 5 * LARGE_CENTS


@pytest.fixture
def rooms(give_database, monkeypatch):
    monkeypatch.setattr(hotel, "LOCK_WAIT", timedelta(minutes=5))
    rows = [hotel.Room(name=name, cents=100) for name in ("attic", "cellar")]
    return give_database([hotel.hotel, careless_hotel], hotel.Base.metadata, rows)


@pytest.fixture
def accounts(give_database):
    rows = [ledger.Account(owner="a", cents=OPENING_CENTS), ledger.Account(owner="b", cents=0)]
    return give_database([ledger.ledger, careless_ledger], ledger.Base.metadata, rows)


def read(database, query):
    with Session(database) as session:
        return session.scalar(query)


def bookings(rooms):
    with Session(rooms) as session:
        return hotel.settled_bookings(session)


def price(rooms, name="attic"):
    return read(rooms, select(hotel.Room.cents).where(hotel.Room.name == name))


def locked(rooms, name):
    return read(rooms, select(is_locked(name)))


def balance(accounts, owner):
    return read(accounts, select(ledger.Account.cents).where(ledger.Account.owner == owner))


def all_money(accounts):
    return read(accounts, select(func.sum(ledger.Account.cents)))


def reviewed(action, payload):
    return Saga("reviewed").step(action, payload).step("fraud.review")


def alone(client, action, payload):
    return client.run(Saga("alone").pivot(action, payload), timeout=PATIENCE)


class TestDirtyRead:
    def test_a_reader_sees_a_booking_that_is_then_undone(self, client, rooms):
        saga = Paused(client, reviewed("careless-hotel.book", "b-1"))
        assert bookings(rooms) == ["b-1"]
        assert saga.finish(approve=False).aborted
        assert bookings(rooms) == []

    @pytest.mark.parametrize("approve", [True, False])
    def test_a_semantic_lock_hides_it_until_the_end(self, client, rooms, approve):
        saga = Paused(client, reviewed("hotel.book", "b-1"))
        assert read(rooms, select(hotel.Booking.id)) == "b-1"
        assert bookings(rooms) == []
        assert saga.finish(approve=approve).committed is approve
        assert bookings(rooms) == (["b-1"] if approve else [])
        assert not locked(rooms, "booking:b-1")

    def test_a_credit_that_comes_first_is_spent_and_then_undone(self, client, accounts):
        saga = Paused(client, reviewed("careless-ledger.add", Entry("b", 100)))
        assert alone(client, "ledger.withdraw", Entry("b", 100)).committed
        assert saga.finish(approve=False).aborted
        # The payee has 100 in hand that nobody paid.
        assert all_money(accounts) == OPENING_CENTS

    @pytest.mark.parametrize("approve", [True, False])
    def test_a_credit_that_comes_last_cannot_be_spent_early(self, client, accounts, approve):
        saga = Paused(client, ledger.credit_last("a", "b", 100))
        spending = alone(client, "ledger.withdraw", Entry("b", 100))
        assert spending.failure.code == "insufficient_funds"
        saga.finish(approve=approve)
        assert balance(accounts, "b") == (100 if approve else 0)
        assert all_money(accounts) == OPENING_CENTS


class TestLostUpdate:
    def test_restoring_a_balance_erases_another_sagas_deposit(self, client, accounts):
        saga = Paused(client, reviewed("careless-ledger.add", Entry("a", -100)))
        assert alone(client, "ledger.deposit", Entry("a", 7)).committed
        saga.finish(approve=False)
        assert balance(accounts, "a") == OPENING_CENTS

    def test_a_commutative_undo_keeps_it(self, client, accounts):
        saga = Paused(client, reviewed("ledger.withdraw", Entry("a", 100)))
        assert alone(client, "ledger.deposit", Entry("a", 7)).committed
        saga.finish(approve=False)
        assert balance(accounts, "a") == OPENING_CENTS + 7

    def test_restoring_a_price_erases_a_newer_one(self, client, rooms):
        saga = Paused(client, reviewed("careless-hotel.reprice", Price("attic", 120)))
        assert alone(client, "hotel.reprice", Price("attic", 150)).committed
        saga.finish(approve=False)
        assert price(rooms) == 100

    def test_an_undo_that_rereads_the_version_keeps_it(self, client, rooms):
        saga = Paused(client, reviewed("hotel.reprice", Price("attic", 120)))
        assert alone(client, "hotel.reprice", Price("attic", 150)).committed
        saga.finish(approve=False)
        assert price(rooms) == 150

    def test_an_undo_that_rereads_restores_a_price_that_nobody_touched(self, client, rooms):
        saga = Paused(client, reviewed("hotel.reprice", Price("attic", 120)))
        assert price(rooms) == 120
        saga.finish(approve=False)
        assert price(rooms) == 100


class TestNonRepeatableRead:
    def test_the_bill_differs_from_the_quote(self, client, rooms):
        saga = Paused(client, reviewed("hotel.quote", "attic").step("hotel.bill", "attic"))
        assert alone(client, "hotel.reprice", Price("attic", 150)).committed
        result = saga.finish(approve=True)
        assert (result.output("hotel.quote", Quote).cents, result.output("hotel.bill")) == (
            100,
            150,
        )

    def test_a_semantic_lock_makes_the_writer_wait(self, client, rooms):
        saga = Paused(client, reviewed("hotel.guarantee", "attic").step("hotel.bill", "attic"))
        writer = client.start(Saga("reprice").step("hotel.reprice_locked", Price("attic", 150)))
        wait_for_step(client, writer.id, "hotel.reprice_locked", WaitReason.RETRY_LATER)

        result = saga.finish(approve=True)
        assert (result.output("hotel.guarantee"), result.output("hotel.bill")) == (100, 100)
        assert client.wait(writer.id, timeout=PATIENCE).committed
        assert price(rooms) == 150

    @pytest.mark.parametrize("is_repriced", [True, False])
    def test_rereading_the_version_refuses_a_stale_quote(self, client, rooms, is_repriced):
        plan = reviewed("hotel.quote", "attic")
        plan.step("hotel.bill_as_quoted", "attic", uses={"quote": "hotel.quote"})
        saga = Paused(client, plan)
        if is_repriced:
            assert alone(client, "hotel.reprice", Price("attic", 150)).committed
            assert saga.finish(approve=True).failure.code == "stale_quote"
        else:
            assert saga.finish(approve=True).output("hotel.bill_as_quoted") == 100


class TestByValue:
    def test_a_saga_shows_the_money_in_neither_account(self, client, accounts):
        saga = Paused(client, ledger.credit_last("a", "b", LARGE_CENTS))
        assert all_money(accounts) == OPENING_CENTS - LARGE_CENTS
        assert saga.finish(approve=False).aborted

    @pytest.mark.parametrize("approve", [True, False])
    def test_a_large_amount_moves_only_after_the_decision(self, client, accounts, approve):
        transfer = Paused(client, ledger.by_value("a", "b", LARGE_CENTS))
        assert (balance(accounts, "a"), balance(accounts, "b")) == (OPENING_CENTS, 0)
        assert alone(client, "ledger.withdraw", Entry("a", OPENING_CENTS)).aborted

        assert transfer.finish(approve=approve).mode is Mode.TCC
        assert balance(accounts, "b") == (LARGE_CENTS if approve else 0)
        assert all_money(accounts) == OPENING_CENTS
        assert read(accounts, select(func.sum(ledger.Account.held_cents))) == 0

    def test_a_small_amount_runs_as_a_saga(self, client, accounts):
        result = Paused(client, ledger.by_value("a", "b", LARGE_CENTS - 1)).finish(approve=True)
        assert (result.mode, balance(accounts, "b")) == (Mode.SAGA, LARGE_CENTS - 1)


class TestLocks:
    def test_sagas_that_lock_in_opposite_orders_both_end(self, client, rooms, monkeypatch):
        monkeypatch.setattr(hotel, "LOCK_WAIT", timedelta(milliseconds=300))
        orders = {1: ("attic", "cellar"), 2: ("cellar", "attic")}
        sagas = {
            cents: Paused(
                client,
                reviewed("hotel.reprice_locked", Price(first, cents)).step(
                    "hotel.reprice_locked", Price(second, cents), name="second"
                ),
            )
            for cents, (first, second) in orders.items()
        }
        assert locked(rooms, "room:attic") and locked(rooms, "room:cellar")

        for saga in sagas.values():
            saga.release(approve=True)
        results = {cents: client.wait(saga.id, timeout=PATIENCE) for cents, saga in sagas.items()}

        winners = [cents for cents, result in results.items() if result.committed]
        assert len(winners) <= 1
        assert {r.failure.code for r in results.values() if r.aborted} == {"locked"}
        assert [price(rooms, "attic"), price(rooms, "cellar")] == (winners or [100]) * 2
        assert not locked(rooms, "room:attic") and not locked(rooms, "room:cellar")

    def test_a_second_saga_that_does_not_wait_is_refused(self, client, rooms):
        first = Paused(client, reviewed("hotel.book", "b-1"))
        second = client.run(Saga("book").step("hotel.book", "b-1"), timeout=PATIENCE)
        assert second.failure.code == "locked"
        assert locked(rooms, "booking:b-1")
        assert first.finish(approve=True).committed

    def test_an_abort_from_outside_frees_the_lock(self, client, rooms):
        saga = Paused(client, reviewed("hotel.guarantee", "attic"))
        assert locked(rooms, "room:attic")
        assert client.abort(saga.id, wait=PATIENCE).finished
        assert not locked(rooms, "room:attic")
