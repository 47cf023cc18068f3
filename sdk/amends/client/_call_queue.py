"""The calls that make up a transaction travel together, if one turn of the event loop makes them.

An exchange with a node costs as much as a dozen sagas. So while results are slow in coming anyway,
exchanges are spaced out by a small share of that time, and each carries more.
"""

import asyncio
import contextvars
import copy
import math
from collections import deque
from collections.abc import AsyncGenerator, Coroutine, Iterable
from contextlib import aclosing, suppress
from operator import attrgetter
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from grpc import RpcError, StatusCode

from amends._shared.batching import take_batch
from amends._shared.limits import MAX_BATCH_ITEMS
from amends._shared.streams import Stream, Streams, Unsent
from amends.client._errors import CallError
from amends.client._faults import Fault
from amends.v1.coordinator_pb2 import ExchangeRequest, StartBatchRequest, StartResult
from amends.v1.transaction_pb2 import Transaction

if TYPE_CHECKING:
    from amends.client._transports import AsyncioTransport

# In the order of their fields in an ExchangeRequest.
QUEUED_METHODS = ("Start", "Extend", "Commit")
_START, _COMMIT = 0, 2
# A call whose timeout is shorter than its batch's by more than this gets a timer of its own.
_TIMEOUT_SLACK_SECONDS = 1.0
_SPACING_SHARE, _RECENT_BATCHES = 1 / 12, 4
_LEAST_SPACING_SECONDS, _MOST_SPACING_SECONDS = 0.002, 0.05

# Pairs of a call's position in its batch and its result.
_Results = Iterable[tuple[int, StartResult]]


class _Call(NamedTuple):
    # Its method's position in QUEUED_METHODS.
    kind: int
    request: Any
    timeout: float
    answer: asyncio.Future[Transaction]


class CallQueue:
    """The calls on their way to one node."""

    def __init__(self, transport: "AsyncioTransport", address: str) -> None:
        self._transport = transport
        self._address = address
        self._queue: deque[_Call] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._unanswered: Exception = Fault(StatusCode.UNAVAILABLE, "A batch ended with no answer")
        self._streams = Streams(
            lambda seconds: transport.invoke(address, "Exchange", None, seconds),
            ExchangeRequest(),
            self._spawn,
        )
        # How long the latest batches took to give their first result.
        self._delays = deque([0.0], maxlen=_RECENT_BATCHES)
        self._sent_at = 0.0
        self._spacing: asyncio.TimerHandle | None = None

    def add(
        self, loop: asyncio.AbstractEventLoop, method: str, request: Any, timeout: float
    ) -> asyncio.Future[Transaction]:
        if not self._queue:
            spacing = min(min(self._delays) * _SPACING_SHARE, _MOST_SPACING_SECONDS)
            self._flush_after(loop, self._sent_at + spacing - monotonic())
        answer = loop.create_future()
        self._queue.append(_Call(QUEUED_METHODS.index(method), request, timeout, answer))
        # One that does not wait for an outcome is answered quickly, whatever the others take.
        if self._spacing and (len(self._queue) >= MAX_BATCH_ITEMS or not request.wait.seconds):
            self._flush_after(loop, 0)
        return answer

    async def close(self, reason: Exception) -> None:
        """Fail every call that has no answer yet."""
        self._unanswered = reason
        self._flush()
        # A task that is cancelled before its first step would skip its `finally`.
        await asyncio.sleep(0)
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        # A probe can find the client closed.
        with suppress(asyncio.CancelledError, CallError):
            task.result()

    def _flush_after(self, loop: asyncio.AbstractEventLoop, seconds: float) -> None:
        self._end_spacing()
        # In an empty context, or an instrumented channel would put the whole batch in the
        # trace of its first caller.
        if seconds < _LEAST_SPACING_SECONDS:
            loop.call_soon(self._flush, context=contextvars.Context())
        else:
            self._spacing = loop.call_later(seconds, self._flush, context=contextvars.Context())

    def _end_spacing(self) -> None:
        if self._spacing:
            self._spacing.cancel()
            self._spacing = None

    def _flush(self) -> None:
        self._end_spacing()
        self._sent_at = monotonic()
        while self._queue:
            taken = take_batch(self._queue, lambda call: call.request.ByteSize())
            # A block does not abort after a commit that was cancelled, so that must still go.
            if batch := [call for call in taken if call.kind == _COMMIT or not call.answer.done()]:
                batch.sort(key=attrgetter("kind"))
                self._spawn(self._send(batch))

    async def _send(self, batch: list[_Call], *, may_stream: bool = True) -> None:
        timeout = max(call.timeout for call in batch)
        timers = [
            asyncio.get_running_loop().call_later(call.timeout, _expire, call)
            for call in batch
            if call.timeout < timeout - _TIMEOUT_SLACK_SECONDS
        ]
        failure = None
        try:
            self._transport.check_usable()
            if may_stream and (stream := self._streams.take(math.ceil(timeout))):
                await self._deliver(batch, self._exchange(stream, batch, timeout))
            elif len(batch) == 1 or batch[-1].kind == _START:
                await self._deliver(batch, self._call(batch, timeout))
            else:
                starts = [call for call in batch if call.kind == _START]
                parts = [starts, *([call] for call in batch[len(starts) :])]
                await asyncio.gather(
                    *(self._send(part, may_stream=False) for part in parts if part)
                )
                if any(map(_has_result, batch)):
                    self._streams.note_answered(monotonic())
        except Exception as error:
            failure = error
        finally:
            for timer in timers:
                timer.cancel()
            for call in batch:
                if not call.answer.done():
                    # A copy each, or all the callers would add to one traceback.
                    call.answer.set_exception(copy.copy(failure or self._unanswered))

    async def _deliver(self, batch: list[_Call], messages: AsyncGenerator[_Results, None]) -> None:
        began, is_first = monotonic(), True
        async with aclosing(messages):
            async for results in messages:
                if is_first:
                    self._delays.append(monotonic() - began)
                    is_first = False
                for position, result in results:
                    answer = batch[position].answer
                    if answer.done():
                        continue
                    if result.HasField("error"):
                        answer.set_exception(Fault.from_start(result.error))
                    else:
                        answer.set_result(result.transaction)
        # A caller with several calls at a time is worth a stream, however slow they are.
        self._streams.note_answered(monotonic() if len(batch) > 1 else began)

    async def _exchange(
        self, stream: Stream, batch: list[_Call], timeout: float
    ) -> AsyncGenerator[_Results, None]:
        request = ExchangeRequest()
        fields: tuple[Any, ...] = (request.starts, request.extends, request.commits)
        for call in batch:
            fields[call.kind].add().CopyFrom(call.request)
        try:
            with self._transport.reporting():
                async with aclosing(stream.exchange(request, len(batch), timeout)) as messages:
                    async for results in messages:
                        yield results
        except Unsent as unsent:
            self._streams.doubt()
            cause = unsent.__cause__
            if isinstance(cause, RpcError) and (fault := Fault.from_rpc(cause)).never_sent:
                raise fault from None
            # It counts as unknown, since a write that fails may have got through.
            raise Fault(StatusCode.UNAVAILABLE, "The connection was lost") from None
        finally:
            self._streams.give_back(stream)

    async def _call(self, batch: list[_Call], timeout: float) -> AsyncGenerator[_Results, None]:
        """For starts, or for one call of any kind."""
        transport, address = self._transport, self._address
        if len(batch) == 1:
            method = QUEUED_METHODS[batch[0].kind]
            response = await transport.call(address, method, batch[0].request, timeout)
            yield [(0, StartResult(transaction=response.transaction))]
            return
        request = StartBatchRequest(starts=[call.request for call in batch])
        async with aclosing(transport.stream(address, "StartBatch", request, timeout)) as responses:
            async for response in responses:
                yield [(result.index, result) for result in response.results]


def _has_result(call: _Call) -> bool:
    return not (call.answer.cancelled() or call.answer.exception())


def _expire(call: _Call) -> None:
    if not call.answer.done():
        call.answer.set_exception(Fault(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded"))
