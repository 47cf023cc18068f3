"""Calls that each carry many batches, one after another, since a call costs more than quick work.

A stream stays with one replica, and may hold a thread there. So they are used only while calls are
quick and frequent, and each lasts about a second: replicas still share the load, and can stop.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import Message

LIFE_SECONDS = 1.0
# A call that ends this soon after it began calls for a stream. One unused for as long is closed.
BRISK_SECONDS = 0.1
_MAX_STREAMS = 32
_PROBE_SECONDS = 5.0
_PROBE_AGAIN_SECONDS = 60.0
# The ways in which gRPC reports that a call or its channel has ended.
_ENDED = (grpc.aio.AioRpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


class Unsent(Exception):
    """The batch could not be written, and a call of its own will fare better or tell why."""


class Stream:
    def __init__(self, call: Any, seconds: float) -> None:
        self.call = call
        # The longest timeout that the call's own deadline leaves room for.
        self.seconds = seconds
        self.opened_at = self.used_at = time.monotonic()
        self.is_busy = True
        self._sent = 0

    async def exchange(
        self, request: Message, count: int, seconds: float
    ) -> AsyncGenerator[list[tuple[int, Any]], None]:
        """Each of `count` replies with its position. Unless all come, it ends the call."""
        first, unanswered = self._sent, set(range(count))
        self._sent += len(unanswered)
        # Ours, since a write that waits for a connection outlasts even the call's own end.
        deadline = asyncio.get_running_loop().time() + seconds
        is_sent = False
        try:
            while unanswered:
                async with asyncio.timeout_at(deadline):
                    if not is_sent:
                        await self._write(request)
                        is_sent = True
                    response = await self.call.read()
                if not response:
                    return
                replies = [(reply.index - first, reply) for reply in response.replies]
                unanswered.difference_update([position for position, _ in replies])
                yield replies
        except TimeoutError:
            status, nothing = grpc.StatusCode.DEADLINE_EXCEEDED, grpc.aio.Metadata()
            raise grpc.aio.AioRpcError(status, nothing, nothing, "Deadline Exceeded") from None
        except grpc.aio.AioRpcError as failure:
            if failure.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise Unsent from None
            raise
        finally:
            if unanswered:
                self.call.cancel()

    async def _write(self, request: Message) -> None:
        try:
            await self.call.write(request)
        except _ENDED as error:
            # Its status may say little: gRPC can have replaced it with INTERNAL.
            raise Unsent from error


class Streams:
    """Those on one channel."""

    def __init__(
        self,
        begin_call: Callable[[float], Any],
        empty_batch: Message,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._begin_call = begin_call
        self._empty_batch = empty_batch
        self._spawn = spawn
        self._idle: deque[Stream] = deque()
        self._count = 0
        self._brisk_until = 0.0
        self._is_offered = False
        self._probe_at = 0.0

    def take(self, seconds: float) -> Stream | None:
        """A stream for one batch with that timeout, or None where a call of its own is better."""
        now = time.monotonic()
        while self._idle:
            stream = self._idle.popleft()
            is_young = now - stream.opened_at < LIFE_SECONDS
            if is_young and seconds <= stream.seconds and not stream.call.done():
                stream.is_busy = True
                return stream
        if now >= self._brisk_until or self._count >= _MAX_STREAMS:
            return None
        if not self._is_offered:
            if now >= self._probe_at:
                self._probe_at = now + _PROBE_AGAIN_SECONDS
                self._spawn(self._probe())
            return None
        stream = Stream(self._begin_call(seconds + 2 * LIFE_SECONDS), seconds)
        self._count += 1
        self._spawn(self._close_when_spent(stream))
        return stream

    def give_back(self, stream: Stream) -> None:
        stream.is_busy, stream.used_at = False, time.monotonic()
        self._idle.append(stream)

    def note_answered(self, began: float) -> None:
        self._brisk_until = max(self._brisk_until, began + BRISK_SECONDS)

    def doubt(self) -> None:
        """What answers now may be another release."""
        self._is_offered, self._probe_at, self._brisk_until = False, 0.0, 0.0

    async def _probe(self) -> None:
        """With an empty batch, so that no work is lost to a proxy that holds streams back."""
        with suppress(*_ENDED, TimeoutError):
            call = self._begin_call(_PROBE_SECONDS)
            async with asyncio.timeout(_PROBE_SECONDS):
                with suppress(*_ENDED):
                    await call.write(self._empty_batch)
                    self._is_offered = isinstance(await call.read(), Message)
                    await call.done_writing()
                if await call.code() == grpc.StatusCode.UNIMPLEMENTED:
                    self._probe_at = math.inf

    async def _close_when_spent(self, stream: Stream) -> None:
        try:
            # A timer for each batch would cost more than this.
            while stream.is_busy or time.monotonic() - stream.used_at < BRISK_SECONDS:  # noqa: ASYNC110
                await asyncio.sleep(BRISK_SECONDS)
            with suppress(ValueError):
                self._idle.remove(stream)
            with suppress(*_ENDED):
                await stream.call.done_writing()
                await stream.call.code()
        finally:
            # For when this task is cancelled: an older gRPC keeps the call past its channel.
            stream.call.cancel()
            self._count -= 1
