"""A node dies under calls that are waiting on it."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from amends import AsyncClient, Client, Saga
from tests.client.bank import Money
from tests.support.coordinator import Coordinator

PLAN = Saga("x").step("bank.debit", Money(1)).step("bank.slow").step("bank.credit", Money(1))


def ride_out(addresses, fail, bank, id):
    """Fail a node under a run, a batch of runs, a watch and an open block."""
    ids = [f"{id}-{number}" for number in range(4)]

    async def batch():
        async with AsyncClient(addresses) as client:
            return await asyncio.gather(*(client.run(PLAN, id=id, timeout=None) for id in ids[1:]))

    with ThreadPoolExecutor(2) as threads, Client(addresses) as client:
        alone = threads.submit(client.run, PLAN, id=ids[0], timeout=None)
        together = threads.submit(asyncio.run, batch())
        for each in ids:
            bank.gate(each).wait_until_reached()
        versions = client.watch(ids[0])
        seen = [next(versions)]
        with client.open(Saga("open"), id=id) as tx:
            tx.step("bank.debit", Money(1))
            fail()
            tx.step("bank.credit", Money(1))
            tx.commit()
        for each in ids:
            bank.gate(each).opened.set()
        seen += versions
        results = [alone.result(), *together.result(), seen[-1]]

    assert all(result.committed for result in results)
    assert [bank.journal(each) for each in ids] == [["debit", "slow", "credit"]] * 4
    assert bank.journal(id) == ["debit", "credit"]


@pytest.mark.postgres
@pytest.mark.parametrize(
    "fault", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP], ids=lambda s: s.name
)
def test_callers_move_to_another_node_with_no_error_and_no_second_run(
    postgres, tmp_path, bank, id, fault
):
    options = {"participants": {"bank": bank.address}, "database": postgres.create_database()}
    with Coordinator(tmp_path, **options) as a, Coordinator(tmp_path, **options) as b:
        ride_out([a.address, b.address], lambda: a.process.send_signal(fault), bank, id)


def test_callers_ride_out_the_restart_of_the_only_node(tmp_path, bank, id):
    with Coordinator(tmp_path, participants={"bank": bank.address}) as node:

        def restart():
            node.kill()
            node.start()

        ride_out(node.address, restart, bank, id)
