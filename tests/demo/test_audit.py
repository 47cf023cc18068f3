import pytest
from sqlalchemy import text

from amends_demo import shop, travel
from amends_demo.books import require, sqlite_database
from amends_demo.runner.stage import SERVICES


@pytest.fixture
def databases(tmp_path):
    engines = {name: sqlite_database(tmp_path, name) for name in SERVICES}
    shop.reset(engines)
    travel.reset(engines)
    yield engines
    for engine in engines.values():
        engine.dispose()


def order_in(status):
    return (
        f"INSERT INTO orders VALUES ('o', 'customer-1', 'kettle', 1, 100, NULL, '{status}', NULL)"
    )


@pytest.mark.parametrize(
    ("service", "damage", "claim"),
    [
        ("orders", order_in("pending"), "orders left pending"),
        ("orders", order_in("approved"), "takings"),
        ("orders", order_in("rejected"), "exactly the right letter"),
        ("payments", "UPDATE accounts SET cents = cents + 1", "customer-1 account"),
        ("inventory", "UPDATE stock SET on_hand = 9", "kettle stock"),
        ("mail", "INSERT INTO letters VALUES (1, 'o', 'c', 'confirmation')", "right letter"),
        ("card-provider", "INSERT INTO card_charges VALUES ('k', 1, '', 'succeeded')", "cards"),
        ("card-provider", "INSERT INTO card_charges VALUES ('k', 1, '', 'processing')", "left"),
        ("wallets", "UPDATE wallets SET held_cents = 1", "money left held"),
        ("wallets", "INSERT INTO fares VALUES ('k', 't', 'traveller-1', 0)", "paid and missing"),
        ("cars", "UPDATE items SET free = 4", "hatchback free"),
        ("hotels", "INSERT INTO reservations VALUES ('k', 't', 'suite', 'held')", "left held"),
    ],
)
def test_the_audit_finds_damage(databases, service, damage, claim):
    require([*shop.audit(databases), *travel.audit(databases)])
    with databases[service].begin() as connection:
        connection.execute(text(damage))
    with pytest.raises(AssertionError, match=claim):
        require([*shop.audit(databases), *travel.audit(databases)])
