import pytest

from amends_coordinator.testing import sweep
from amends_demo import shop, travel
from amends_demo.books import require
from amends_demo.library import orchestrated, tables, work
from amends_demo.shop import card_gateway, card_provider


def sweep_demo(demo, sqlite, plan, extra=None, **options):
    databases = {name: sqlite(name) for name in demo.PARTICIPANTS} | (extra or {})
    twins = [service.copy(databases[name]) for name, service in demo.PARTICIPANTS.items()]
    return sweep(
        plan,
        participants=twins,
        reset=lambda: demo.reset(databases),
        check=lambda: require(demo.audit(databases)),
        **options,
    )


def order(id="order-1", **fields):
    defaults = {"customer": "customer-1", "product": "kettle", "quantity": 1, "cents": 300_00}
    return shop.place_order(shop.Order(id=id, **defaults | fields))


def trip(id):
    parts = {"flight": "to-lisbon", "hotel": "double-room", "car": "hatchback"}
    return travel.book_trip(travel.Trip(id=id, traveller="traveller-1", cents=3000_00, **parts))


def test_the_shop_with_two_orders_that_one_account_cannot_both_pay(sqlite):
    report = sweep_demo(shop, sqlite, order(), alongside=order("order-2"))
    assert report.committed and report.aborted


@pytest.mark.parametrize("card", ["instant", "silent"])
def test_the_shop_with_a_card(sqlite, monkeypatch, card):
    database = sqlite(card_provider.NAME)
    with card_provider.CardProvider(database).server() as server:
        monkeypatch.setenv(card_gateway.PROVIDER_URL_VARIABLE, server.url)
        extra = {card_provider.NAME: database}
        report = sweep_demo(shop, sqlite, order(card=card), extra, must_commit=card == "instant")
    assert report.aborted
    assert bool(report.committed) == (card == "instant")


def test_the_travel_agency(sqlite):
    report = sweep_demo(travel, sqlite, trip("trip-1"))
    assert report.committed and report.aborted


def test_the_library(sqlite):
    databases = {service: sqlite(service) for service in tables.TABLE_OF}
    tables.create(databases)
    opening = tables.contents(databases)
    loan = work.loan_failing_at(None, "loan-1")

    def reset():
        for service, table in tables.TABLE_OF.items():
            with databases[service].begin() as db:
                db.execute(tables.journal.delete())
                db.execute(table.delete())
                if rows := opening[table.name]:
                    db.execute(table.insert().values(rows))
                if service == "desk":
                    work.take_request(db, loan)

    def check(result):
        found, lent = tables.contents(databases), int(result.committed)
        assert found["requests"] == [(loan.id, "approved" if lent else "rejected")]
        assert ("Atlas", 1000 - lent) in found["books"]
        assert ("regular", 1_000_000 - lent * work.FEE_CENTS) in found["accounts"]
        assert ("regular", lent, 1000) in found["members"]
        assert ("regular", lent) in found["mailboxes"]

    services = orchestrated.participants(databases)
    report = sweep(orchestrated.loan_plan(loan), participants=services, reset=reset, check=check)
    assert report.committed and report.aborted
