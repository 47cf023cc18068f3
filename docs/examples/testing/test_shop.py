"""Tests of the demo's shop, at each of the three levels. Run them with pytest."""

# ruff: noqa: S101

from datetime import timedelta

import pytest
from sqlalchemy import event

from amends.testing import Harness
from amends_coordinator.testing import sweep
from amends_demo import shop
from amends_demo.books import require, sqlite_database
from amends_demo.shop import card_gateway, card_provider

ORDER = shop.Order(id="order-1", customer="customer-1", product="kettle", quantity=1, cents=30_00)


def skip_disk_waits(connection, _):
    connection.executescript("PRAGMA synchronous=OFF; PRAGMA journal_mode=MEMORY")


@pytest.fixture
def databases(tmp_path, monkeypatch):
    """New databases for the services, and a fake card provider with one of its own."""
    names = [*shop.PARTICIPANTS, card_provider.NAME]
    databases = {name: sqlite_database(tmp_path, name) for name in names}
    for database in databases.values():
        event.listen(database, "connect", skip_disk_waits)
    shop.bind(databases)
    shop.reset(databases)
    with card_provider.CardProvider(databases[card_provider.NAME]).server() as provider:
        monkeypatch.setenv(card_gateway.PROVIDER_URL_VARIABLE, provider.url)
        yield databases
    for database in databases.values():
        database.dispose()


def cents_taken(databases):
    return card_provider.cents_in_status(databases[card_provider.NAME], "succeeded")


def test_a_charge_that_was_never_recorded_is_refunded(databases):
    with Harness(shop.PARTICIPANTS["payments"]) as harness:
        step = harness.step("charge_card", ORDER.model_copy(update={"card": "instant"}))

        assert step.execute(crash=True).outcome == "crashed"
        assert cents_taken(databases) == 30_00

        assert step.compensate().outcome == "undone"
        assert step.execute().outcome == "refused"
        assert cents_taken(databases) == 0


def test_an_order_is_dropped_when_the_bank_is_silent_for_three_days(
    databases, embedded_coordinator
):
    coordinator = embedded_coordinator(shop.PARTICIPANTS)
    order = ORDER.model_copy(update={"card": "silent"})
    coordinator.client.start(shop.place_order(order, deadline=timedelta(days=3)), id=order.id)

    coordinator.skip(timedelta(days=2))
    assert not coordinator.client.get(order.id).finished

    coordinator.skip(timedelta(days=1))
    assert coordinator.client.get(order.id).aborted
    require(shop.audit(databases))


def test_a_refund_is_made_once_though_the_coordinator_crashes(databases, embedded_coordinator):
    coordinator = embedded_coordinator(shop.PARTICIPANTS)
    coordinator.crash_after("payments.charge", "compensate")
    with coordinator.refusing("inventory.reserve"):
        result = coordinator.client.run(shop.place_order(ORDER))

    assert result.aborted and coordinator.crashes == 1
    require(shop.audit(databases))


def test_the_books_balance_whatever_fails(databases):
    sweep(
        shop.place_order(ORDER),
        participants=shop.PARTICIPANTS,
        reset=lambda: shop.reset(databases),
        check=lambda: require(shop.audit(databases)),
    )
