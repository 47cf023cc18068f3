"""Starts that queue up during one turn of the event loop travel in one call.

A call costs as much as a dozen sagas. So while results are slow in coming anyway, calls are spaced
out by a small share of that time, and each carries more.
"""

import asyncio
import contextvars
import copy
from collections import deque
from contextlib import aclosing
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from grpc import StatusCode

from amends._shared.batching import take_batch
from amends._shared.limits import MAX_BATCH_ITEMS
from amends.client._faults import Fault
from amends.v1.coordinator_pb2 import StartBatchRequest, StartRequest
from amends.v1.transaction_pb2 import Transaction

if TYPE_CHECKING:
    from amends.client._transports import Transport

# A start whose timeout is shorter than its batch's by more than this gets a timer of its own.
_TIMEOUT_SLACK_SECONDS = 1.0
_SPACING_SHARE = 1 / 12
_LEAST_SPACING_SECONDS, MAX_SPACING_SECONDS = 0.002, 0.05


class _Start(NamedTuple):
    request: StartRequest
    timeout: float
    answer: asyncio.Future[Transaction]


class StartQueue:
    """The starts on their way to one node."""

    def __init__(self, transport: "Transport", address: str) -> None:
        self._transport = transport
        self._address = address
        self._queue: deque[_Start] = deque()
        self._senders: set[asyncio.Task[None]] = set()
        # How long the latest calls took to give their first result.
        self._delays = deque([0.0], maxlen=4)
        self._sent_at = 0.0
        self._spacing: asyncio.TimerHandle | None = None

    def add(
        self, loop: asyncio.AbstractEventLoop, request: StartRequest, timeout: float
    ) -> asyncio.Future[Transaction]:
        if not self._queue:
            spacing = min(min(self._delays) * _SPACING_SHARE, MAX_SPACING_SECONDS)
            self._flush_after(loop, self._sent_at + spacing - monotonic())
        # One that does not wait for the end is answered quickly, whatever the others take.
        if self._spacing and (len(self._queue) >= MAX_BATCH_ITEMS - 1 or not request.wait.seconds):
            self._flush_after(loop, 0)
        answer = loop.create_future()
        self._queue.append(_Start(request, timeout, answer))
        return answer

    async def drained(self) -> None:
        if self._senders:
            await asyncio.wait(self._senders)

    def _flush_after(self, loop: asyncio.AbstractEventLoop, seconds: float) -> None:
        if self._spacing:
            self._spacing.cancel()
            self._spacing = None
        # In an empty context, or an instrumented channel would put the whole batch in the
        # trace of its first caller.
        if seconds < _LEAST_SPACING_SECONDS:
            loop.call_soon(self._flush, context=contextvars.Context())
        else:
            self._spacing = loop.call_later(seconds, self._flush, context=contextvars.Context())

    def _flush(self) -> None:
        self._sent_at, self._spacing = monotonic(), None
        while self._queue:
            taken = take_batch(self._queue, lambda start: start.request.ByteSize())
            if batch := [start for start in taken if not start.answer.done()]:
                sender = asyncio.create_task(self._send(batch))
                self._senders.add(sender)
                sender.add_done_callback(self._senders.discard)

    async def _send(self, batch: list[_Start]) -> None:
        failure: Exception = Fault(StatusCode.UNAVAILABLE, "The batch ended with no answer")
        try:
            await (self._send_alone(batch[0]) if len(batch) == 1 else self._send_together(batch))
        except Exception as error:
            failure = error
        finally:
            for start in batch:
                if not start.answer.done():
                    # A copy each, or all the callers would add to one traceback.
                    start.answer.set_exception(copy.copy(failure))

    async def _send_alone(self, start: _Start) -> None:
        began = monotonic()
        response = await self._transport.call(self._address, "Start", start.request, start.timeout)
        self._delays.append(monotonic() - began)
        if not start.answer.done():
            start.answer.set_result(response.transaction)

    async def _send_together(self, batch: list[_Start]) -> None:
        request = StartBatchRequest(starts=[start.request for start in batch])
        timeout = max(start.timeout for start in batch)
        timers = [
            asyncio.get_running_loop().call_later(start.timeout, _expire, start)
            for start in batch
            if start.timeout < timeout - _TIMEOUT_SLACK_SECONDS
        ]
        responses = self._transport.stream(self._address, "StartBatch", request, timeout)
        began: float | None = monotonic()
        try:
            async with aclosing(responses):
                async for response in responses:
                    if began is not None:
                        self._delays.append(monotonic() - began)
                        began = None
                    for result in response.results:
                        answer = batch[result.index].answer
                        if answer.done():
                            continue
                        if result.HasField("error"):
                            answer.set_exception(Fault.from_start(result.error))
                        else:
                            answer.set_result(result.transaction)
        finally:
            for timer in timers:
                timer.cancel()


def _expire(start: _Start) -> None:
    if not start.answer.done():
        start.answer.set_exception(Fault(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded"))
