"""A mistake over zones is out by hours, so these bounds need no quick machine."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from amends import Retry, Saga
from tests.cluster.nodes import PATIENCE, plan_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.postgres


def test_leases_backoff_and_deadlines_ignore_time_zones(nodes, connect, ledger, id):
    database = nodes.url.rpartition("/")[2]
    nodes.query(f"ALTER DATABASE {database} SET timezone = 'Etc/GMT-8'")
    west = nodes.start(env={"TZ": "WEST+7"}, lease="2s")
    east = nodes.start(env={"TZ": "EAST-12:45"}, lease="2s")
    began = datetime.now(UTC)

    for (lease_ms,) in nodes.query("SELECT lease_ms FROM amends_nodes"):
        assert -100 < lease_ms / 1000 - time.time() <= 2

    # The node in the west sets a deadline and a backoff, and dies with a step under way.
    client, wait = connect(west), timedelta(seconds=4)
    client.start(plan_of("a", a={"pending": True}, deadline=wait), id=f"{id}-deadline")
    mended = ledger.fail(f"{id}-backoff", "execute", "a")
    plan = Saga("plan").step("ledger.work", name="a", retry=Retry(initial_backoff=wait))
    client.start(plan, id=f"{id}-backoff")
    replied = ledger.hold_reply(id, "execute", "a")
    client.start(plan_of("a"), id=id)
    wait_until(lambda: client.get(f"{id}-backoff").last_error)
    ledger.wait_for_effect(id, "do a")
    west.kill()
    mended.set()
    replied.set()

    client = connect(east)
    assert client.wait(id, timeout=PATIENCE).committed
    timed_out = client.wait(f"{id}-deadline", timeout=PATIENCE)
    assert timed_out.failure.kind == "deadline"
    assert timed_out.deadline_time - timed_out.start_time == wait
    assert began + wait - timedelta(milliseconds=1) <= timed_out.finish_time <= datetime.now(UTC)
    retried = client.wait(f"{id}-backoff", timeout=PATIENCE)
    assert retried.committed
    # Jitter takes off up to a quarter.
    assert retried.finish_time - retried.start_time >= wait * 3 / 4
