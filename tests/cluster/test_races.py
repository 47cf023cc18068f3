"""Orders of events inside one node that are rare in a cluster, brought about on purpose."""

import asyncio
import threading
from contextlib import asynccontextmanager

from amends import Saga
from amends.v1 import coordinator_pb2 as api
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.api.access import ANYONE
from amends_coordinator.api.service import Service
from amends_coordinator.runtime.node import Node
from amends_coordinator.settings import Settings
from amends_coordinator.store.log import Log


class Gate:
    """Holds back the result of a function's next call."""

    def __init__(self, owner, name):
        self._reached, self._opened = threading.Event(), threading.Event()
        function = getattr(owner, name)

        def held(*arguments):
            delattr(owner, name)
            result = function(*arguments)
            self._reached.set()
            self._opened.wait(60)
            return result

        setattr(owner, name, held)

    async def reached(self):
        assert await asyncio.to_thread(self._reached.wait, 60)

    def open(self):
        self._opened.set()


@asynccontextmanager
async def idle_node(folder):
    """With no background work, so only the test decides what happens when."""
    with Log(f"sqlite:///{folder}/amends.db") as log:
        now = [1_700_000_000_000]
        node = Node(Settings(), log, clock=lambda: now[0])
        node.now = now
        async with asyncio.timeout(30):
            yield node, Service(node)
        assert await node.stop()


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.001)


def start_request(**options):
    plan = Saga("plan").to_proto()
    plan.open = True
    return api.StartRequest(id="t", plan=plan, **options)


def test_a_request_is_not_answered_by_a_takeover_that_overtook_its_read(tmp_path):
    async def scenario():
        async with idle_node(tmp_path) as (node, service):
            driver = node.driver
            await service.start(start_request(), ANYONE)
            driver.park(driver.holds["t"])
            await until(lambda: not driver.holds)

            read = Gate(node.log, "load")
            aborting = asyncio.create_task(service.abort(api.AbortRequest(id="t"), ANYONE))
            await read.reached()
            # As the sweeper does for one that is due.
            hold = driver.take_over(node.log.load(["t"])["t"], driver.clock())
            driver.drive(hold, driver.clock())
            await until(lambda: hold.tx.version == 3)
            read.open()
            assert (await aborting).transaction.state == pb.STATE_ABORTED

    asyncio.run(scenario())


def test_a_wait_that_runs_out_during_the_first_save_still_ends(tmp_path):
    async def scenario():
        async with idle_node(tmp_path) as (node, service):
            save = Gate(node.log, "write")
            starting = asyncio.create_task(
                service.start(start_request(wait={"seconds": 1}), ANYONE)
            )
            await save.reached()
            node.now[0] += 1000
            node.desk.make_round()
            save.open()
            await until(lambda: node.driver.holds["t"].tx.version == 1)
            node.desk.make_round()
            assert (await starting).transaction.state == pb.STATE_RUNNING

    asyncio.run(scenario())
