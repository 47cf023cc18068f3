"""A deploy breaks an undo, and 4,000 transactions become stuck. One command clears them."""

import asyncio

import pytest

from amends import AsyncClient, Client, Saga
from tests.client.bank import Money
from tests.client.fixtures import running_bank, running_coordinator
from tests.support.waiting import wait_until

ORDERS, OTHERS = 4000, 3


async def place_orders(address):
    order = Saga("order").step("bank.debit", Money(1)).pivot("bank.refuse", "sold out")
    notice = Saga("notice").retriable("bank.notify", Money(1))
    async with AsyncClient(address) as client:
        await asyncio.gather(*(client.start(notice, id=f"notice-{n}") for n in range(OTHERS)))
        for first in range(0, ORDERS, 250):
            numbers = range(first, first + 250)
            await asyncio.gather(*(client.start(order, id=f"order-{n}") for n in numbers))
            # Otherwise a slow machine would keep steps queued until their deadline.
            while (await client.stuck_summary()).total < first:  # noqa: ASYNC110
                await asyncio.sleep(0.1)


@pytest.mark.timeout(600)
def test_four_thousand_stuck_transactions_are_found_and_cleared(amends_at, tmp_path, caplog):
    # The participant logs each failure.
    caplog.set_level("CRITICAL", logger="amends")
    with (
        running_bank(tmp_path) as bank,
        running_coordinator(tmp_path, bank) as coordinator,
        Client(coordinator.address) as client,
    ):

        def amends(*arguments, **options):
            ran = amends_at(coordinator.address, *arguments, **options)
            assert ran.code == 0, ran.err
            return ran

        bank.broken = {"undo debit": "no such column", "notify": "the mail server is down"}
        asyncio.run(place_orders(coordinator.address))
        wait_until(lambda: client.stuck_summary().total == ORDERS + OTHERS, timeout=300)

        _, largest, smaller, *_ = amends("list", "--stuck", "--summary").out.splitlines()
        assert largest.split()[:3] == ["4,000", "bank.debit", "compensate"]
        assert "no such column" in largest
        assert smaller.split()[:3] == ["3", "bank.notify", "execute"]

        bank.broken = {}
        retry = ("retry", "--stuck", "--action", "bank.debit", "--phase", "compensate")
        would = amends(*retry, "--dry-run").out.split()
        assert sorted(would) == sorted(f"order-{n}" for n in range(ORDERS))
        assert bank.counts("order-") == {"debit": ORDERS}

        on_a_terminal = {"FORCE_COLOR": "1", "TERM": "xterm"}
        audit = ("--note", "Rolled back", "--actor", "on-call")
        ran = amends(*retry, "--rate", 2000, *audit, env=on_a_terminal)
        assert "Retried 4,000 of 4,000" in ran.out
        assert "4000/4000" in ran.err

        wait_until(lambda: not list(client.list(state="aborting", limit=1)), timeout=300)
        assert len(amends("list", "--state", "aborted", "--all", "--json").json) == ORDERS
        assert bank.counts("order-") == {"debit": ORDERS, "undo debit": ORDERS}
        assert amends("list", "--stuck", "--summary", "--json").json["total"] == OTHERS
        assert "Rolled back (by on-call" in amends("show", "order-17").out
