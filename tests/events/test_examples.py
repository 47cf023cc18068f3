"""The examples of the outbox and choreography pages, run as a reader would."""

import asyncio
import runpy
import subprocess
import sys

import pytest
from sqlalchemy.ext.asyncio import create_async_engine

from amends import Client, Participant, Saga
from tests.events.helpers import ROOT, note, noted, url_of, wait_until_empty
from tests.support.coordinator import Coordinator

EXAMPLES = ROOT / "docs/examples"


def run(example, *arguments, cwd):
    command = [sys.executable, EXAMPLES / example, *arguments]
    ended = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout


def test_the_outbox_examples(sqlite, tmp_path):
    payments = Participant("payments", sqlite)
    payments.create_tables()

    @payments.transactional("charge")
    def charge(ctx, order: dict):
        note(ctx.session, f"charged {order['cents']}")

    charge.compensate(lambda ctx, order, output: None)
    orders = runpy.run_path(str(EXAMPLES / "outbox/orders.py"))
    outbox = orders["outbox"].bind(sqlite)

    async def place_order_async():
        engine = create_async_engine(sqlite.url.set(drivername="sqlite+aiosqlite"))
        plan = Saga("place-order").step("payments.charge", {"cents": 5})
        await orders["place_order_async"](engine, plan, "order-async")
        await engine.dispose()

    with (
        payments.start("127.0.0.1:0") as server,
        Coordinator(tmp_path, participants={"payments": server.address}) as coordinator,
        Client(coordinator.address) as client,
    ):
        arguments = (url_of(sqlite), coordinator.address)
        run("outbox/orders.py", *arguments, cwd=tmp_path)
        assert client.wait("order-1").committed

        asyncio.run(place_order_async())
        with subprocess.Popen([sys.executable, EXAMPLES / "outbox/relay.py", *arguments]) as relay:
            try:
                wait_until_empty(outbox)
            finally:
                relay.terminate()
        assert relay.returncode == 0
        assert client.wait("order-async").committed
    assert noted(sqlite) == ["charged 1999", "charged 5"]


@pytest.mark.nats
def test_the_choreography_examples(nats_server, tmp_path):
    printed = run("choreography/kitchen.py", nats_server.url, cwd=tmp_path)
    assert printed == "The ticket for the soup is void.\n"

    nats_server.publish("amends.dead.kitchen.order.placed", b"")
    printed = run("choreography/replay.py", nats_server.url, "kitchen", cwd=tmp_path)
    assert printed == "Replayed 1.\n"
