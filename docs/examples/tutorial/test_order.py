# ruff: noqa: S101
import inventory
import payments
from buy import place_order
from sqlalchemy import create_engine, text

from amends_coordinator.testing import sweep


def test_an_order_is_all_or_nothing(tmp_path):
    database = create_engine(f"sqlite:///{tmp_path}/test.db")
    payments.set_up(database)
    inventory.set_up(database)

    def reset():
        with database.begin() as db:
            db.execute(text("UPDATE wallet SET cents = 10000"))
            db.execute(text("UPDATE stock SET kettles = 3"))

    def check(result):
        with database.connect() as db:
            cents, kettles = db.execute(text("SELECT cents, kettles FROM wallet, stock")).one()
        assert (cents, kettles) == ((8000, 1) if result.committed else (10000, 3))

    services = [payments.payments, inventory.inventory]
    sweep(place_order(2), participants=services, reset=reset, check=check)
    database.dispose()
