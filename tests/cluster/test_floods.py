"""A node that is never idle, on a CPU clock that the test supplies."""

import asyncio
import itertools
import time
from collections import Counter
from types import SimpleNamespace

import grpc
import pytest

from amends.v1 import coordinator_pb2 as api
from amends_coordinator.api.access import ANYONE
from amends_coordinator.core.errors import Reason, Rejected
from amends_coordinator.runtime import desk, floods
from tests.cluster.in_process import idle_node, start_request, until

REFUSED = grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]


@pytest.fixture
def cpu(monkeypatch):
    """Each look at the CPU clock finds `step` seconds more."""
    cpu = SimpleNamespace(step=1, monotonic=time.monotonic)
    cpu.process_time = cpu.thread_time = itertools.accumulate(iter(lambda: cpu.step, None)).__next__
    monkeypatch.setattr(floods, "time", cpu)
    monkeypatch.setattr(desk, "FULL_QUEUE", 512)
    return cpu


async def start_many(service, prefix):
    """The codes of 250 starts in one call; or for each, why the whole call was refused."""
    request = api.StartBatchRequest(starts=[start_request(f"{prefix}-{n}") for n in range(250)])
    try:
        responses = [response async for response in service.start_batch(request, ANYONE)]
    except Rejected as rejection:
        return [rejection.reason] * 250
    return [result.error.code for response in responses for result in response.results]


async def offer_a_thousand(service):
    calls = await asyncio.gather(*(start_many(service, prefix) for prefix in "abcd"))
    return list(itertools.chain(*calls))


def test_a_busy_node_refuses_the_surplus_and_saves_the_rest(tmp_path, cpu, monkeypatch):
    monkeypatch.setattr(floods, "_INTAKE_SECONDS", 60)

    async def scenario():
        async with idle_node(tmp_path) as (node, service):
            await service.start(start_request(), ANYONE)
            watching = asyncio.create_task(floods.let_callers_in(node.driver, node.desk))
            await until(lambda: node.desk.is_flooded)
            offering = asyncio.create_task(offer_a_thousand(service))
            await until(lambda: node.desk.refusals == 488)
            assert node.driver.writer.backlog == 512
            # A repeat of one that it has taken is no new work.
            assert node.desk.shed(start_request("a-0")) is None

            cpu.step = 0
            assert await watching
            assert Counter(await offering) == {0: 512, REFUSED: 238, Reason.OVERLOADED: 250}
            assert not await floods.let_callers_in(node.driver, node.desk)
            assert await offer_a_thousand(service) == [0] * 1000

    asyncio.run(scenario())


def test_a_node_that_idles_takes_a_burst_whole(tmp_path, cpu):
    cpu.step = 0

    async def scenario():
        async with idle_node(tmp_path) as (node, service):
            await service.start(start_request(), ANYONE)
            assert not await floods.let_callers_in(node.driver, node.desk)
            assert await offer_a_thousand(service) == [0] * 1000

    asyncio.run(scenario())
