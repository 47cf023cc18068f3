"""Callers that cost little, so that they can offer far more than the coordinator can take."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import grpc

from amends import Plan
from amends._shared.channels import COORDINATOR_CHANNEL
from amends._shared.limits import MAX_BATCH_ITEMS
from amends.v1 import coordinator_pb2 as api
from amends.v1 import transaction_pb2 as pb
from benchmarks.processes import BenchmarkError

_METHOD = "/amends.v1.CoordinatorService/StartBatch"
_REFUSED = grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]
_ID_MARK = "#" * 12
_TICK_SECONDS = 0.01
# Enough to keep a node busy: this many calls at once, each with this many starts.
_CALLS, _STARTS_PER_CALL = 8, 64
_ids = itertools.count()


class Load:
    """Starts one plan again and again. Unlike a client, it does not repeat what is refused."""

    def __init__(self, channel: grpc.aio.Channel, plan: Plan, *, waits: bool) -> None:
        self.offered = 0
        self.accepted = 0
        self.refused = 0
        # For each message of refusals: how long after its starts were due, and how many.
        self.refusal_seconds: list[tuple[float, int]] = []
        self._call: Any = channel.unary_stream(_METHOD, None, api.StartBatchResponse.FromString)
        self._waits = waits
        start = api.StartRequest(id=_ID_MARK, plan=plan.to_proto())
        start.wait.seconds = 100 if waits else 0
        # Protobuf messages concatenate, so a batch is this, over and over, around each id.
        template = api.StartBatchRequest(starts=[start]).SerializeToString()
        self._before, self._after = template.split(_ID_MARK.encode())

    async def send(self, count: int, due: float = 0) -> None:
        async with asyncio.TaskGroup() as calls:
            for first in range(0, count, MAX_BATCH_ITEMS):
                calls.create_task(self._send(min(count - first, MAX_BATCH_ITEMS), due))

    async def saturate(self) -> None:
        async def call_again_and_again() -> None:
            while True:
                await self._send(_STARTS_PER_CALL, time.monotonic())

        async with asyncio.TaskGroup() as calls:
            for _ in range(_CALLS):
                calls.create_task(call_again_and_again())

    async def offer(self, per_second: float) -> None:
        """On a fixed schedule, whatever the answers."""
        began, sent = time.monotonic(), 0
        async with asyncio.TaskGroup() as calls:
            while True:
                await asyncio.sleep(_TICK_SECONDS)
                count = int((time.monotonic() - began) * per_second) - sent
                calls.create_task(self.send(count, began + sent / per_second))
                sent += count

    async def rate(self, seconds: float) -> float:
        """Accepted starts a second, from now on. Where it waits for them, those have committed."""
        began, before = time.monotonic(), self.accepted
        await asyncio.sleep(seconds)
        return (self.accepted - before) / (time.monotonic() - began)

    async def _send(self, count: int, due: float) -> None:
        self.offered += count
        ids = itertools.islice(_ids, count)
        request = b"".join([b"%b%012d%b" % (self._before, id, self._after) for id in ids])
        try:
            async for response in self._call(request):
                self._count(response, due)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise
            self._count_refused(count, due)

    def _count(self, response: api.StartBatchResponse, due: float) -> None:
        refused = 0
        for result in response.results:
            if result.error.code == _REFUSED:
                refused += 1
            elif result.HasField("error") or (
                self._waits and result.transaction.state != pb.STATE_COMMITTED
            ):
                raise BenchmarkError(f"A start neither committed nor was refused: {result}")
        self.accepted += len(response.results) - refused
        if refused:
            self._count_refused(refused, due)

    def _count_refused(self, count: int, due: float) -> None:
        self.refused += count
        self.refusal_seconds.append((time.monotonic() - due, count))


def connect(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, COORDINATOR_CHANNEL)


@asynccontextmanager
async def meanwhile(*work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in work]
        yield
        for task in tasks:
            task.cancel()
