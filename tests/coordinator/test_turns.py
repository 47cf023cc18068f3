"""Steps that wait for another transaction's lock are sent again when it ends, one at a time."""

import threading
from collections import Counter
from datetime import timedelta

from amends import Participant, Saga
from amends_coordinator.runtime import driver, turns
from amends_coordinator.testing import EmbeddedCoordinator
from tests.support.waiting import wait_until

HOUR = timedelta(hours=1)


def test_a_lock_goes_to_its_waiters_in_order_with_no_timer(tmp_path, monkeypatch):
    # No timer of a waiter runs out in this test, and nothing is parked.
    monkeypatch.setattr(turns, "ASK_ANYWAY_MS", 600_000)
    monkeypatch.setattr(driver, "_PARK_MS", 6_000_000)
    shop = Participant("shop", f"sqlite:///{tmp_path}/shop.db")
    shop.create_tables()
    tries, holders, may_end = Counter(), [], threading.Event()

    @shop.transactional("lock", read_only=True)
    def lock(ctx):
        tries[ctx.transaction_id] += 1
        ctx.lock("shelf", wait=HOUR)
        holders.append(ctx.transaction_id)

    shop.external("work", read_only=True)(lambda ctx: may_end.wait(60))

    plan, ids = Saga("restock").step("shop.lock").step("shop.work"), ["a", "b", "c", "d"]
    with EmbeddedCoordinator(shop) as coordinator:
        client = coordinator.client
        for id in ids:
            client.start(plan, id=id)
            wait_until(lambda id=id: holders == [id] or is_waiting(client.get(id)), f"{id}'s try")
        may_end.set()
        assert all(client.wait(id).committed for id in ids)

    assert holders == ids
    assert tries == {"a": 1, "b": 2, "c": 2, "d": 2}


def is_waiting(transaction):
    activity = transaction.steps["shop.lock"].activity
    return activity and activity.wait_reason
