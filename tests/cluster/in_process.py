import asyncio
from contextlib import asynccontextmanager

from amends import Saga
from amends.v1 import coordinator_pb2 as api
from amends_coordinator.api.service import Service
from amends_coordinator.runtime.node import Node
from amends_coordinator.settings import Settings
from amends_coordinator.store.log import Log


@asynccontextmanager
async def idle_node(folder, **settings):
    """With no background work, so only the test decides what happens when. Set `now[0]`."""
    with Log(f"sqlite:///{folder}/amends.db") as log:
        now = [1_700_000_000_000]
        node = Node(Settings(**settings), log, clock=lambda: now[0])
        node.now = now
        async with asyncio.timeout(30):
            yield node, Service(node)
        assert await node.stop()


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.001)


def start_request(id="t", **options):
    plan = Saga("plan").to_proto()
    plan.open = True
    return api.StartRequest(id=id, plan=plan, **options)
