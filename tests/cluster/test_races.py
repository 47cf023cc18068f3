"""Orders of events inside one node that are rare in a cluster, brought about on purpose."""

import asyncio
import threading

from amends.v1 import coordinator_pb2 as api
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.api.access import ANYONE
from tests.cluster.in_process import idle_node, start_request, until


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


def test_a_wait_whose_last_read_is_overtaken_by_a_parking_still_ends(tmp_path):
    async def scenario():
        async with idle_node(tmp_path) as (node, service):
            driver = node.driver
            starting = asyncio.create_task(
                service.start(start_request(wait={"seconds": 1}), ANYONE)
            )
            await until(lambda: "t" in driver.holds and driver.holds["t"].tx.version == 1)
            stale, write = node.log.load(["t"]), Gate(node.log, "write")
            driver.park(driver.holds["t"])
            await write.reached()
            node.log.load = lambda _: stale
            read = Gate(node.log, "load")
            node.now[0] += 1000
            node.desk.make_round()
            await read.reached()
            write.open()
            await until(lambda: not driver.holds)
            read.open()
            assert (await starting).transaction.version == 2

    asyncio.run(scenario())
