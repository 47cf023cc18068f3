"""ParticipantService, as two thin shells over the dispatcher: for sync servers and for aio ones."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from amends._shared.batching import take_batch
from amends._shared.limits import MAX_BATCH_ITEMS, MAX_FORGET_KEYS
from amends.participant.access import Access
from amends.participant.dispatcher import Dispatcher
from amends.participant.errors import describe
from amends.participant.job import Job, is_key, wrong_participant
from amends.participant.replies import Request, Response
from amends.v1 import participant_pb2 as pb

_log = logging.getLogger("amends.participant")

# Under load, a reply waits for the rest of its batch. Sent alone, it would bring the next step in a
# call of its own, and batches would shrink just when they are needed most. It waits this long for
# each command that is running or queued, so the wait is short beside the queue's own.
_BUSY_COMMANDS = 8
_GATHER_SECONDS_EACH = 0.00025
MAX_GATHER_SECONDS = 0.05

Batch = pb.BatchRequest | pb.StreamRequest
Problem = tuple[grpc.StatusCode, str]

_NO_STREAMS = (grpc.StatusCode.UNIMPLEMENTED, "Only a participant's own server offers Stream.")


class _Replies:
    """The answers to one batch, gathered from the workers."""

    def __init__(self, jobs: list[Job], dispatcher: Dispatcher, wake: Callable[[], object]) -> None:
        self.has_left = False
        self._unsent = len(jobs)
        # These pass the queue, so they do not wait for the others.
        self._continuing = sum(job.command.continues for job in jobs)
        self._dispatcher = dispatcher
        self._wake = wake
        self._ready: deque[pb.BatchReply] = deque()
        self._lock = threading.Lock()
        # How many ready answers the sender is waiting for, if it is.
        self._awaited = 0

    def answer(self, job: Job, response: Response) -> None:
        outcome: dict[str, Any] = {job.phase.value: response}
        self._ready.append(pb.BatchReply(index=job.index, **outcome))
        with self._lock:
            if not 0 < self._awaited <= len(self._ready):
                return
            self._awaited = 0
        self._wake()

    def leave(self) -> None:
        self.has_left = True
        self._wake()

    def steps(self) -> Iterator[list[pb.BatchReply] | float | None]:
        """What the sender does next: send these replies, or wait that many seconds to be woken."""
        while self._unsent and not self.has_left:
            if self._must_wait_for(1):
                yield None
                continue
            load = self._dispatcher.load()
            if load >= _BUSY_COMMANDS and self._must_wait_for(self._continuing or self._unsent):
                yield min(load * _GATHER_SECONDS_EACH, MAX_GATHER_SECONDS)
                self._awaited = 0
            replies = take_batch(self._ready, pb.BatchReply.ByteSize)
            self._unsent -= len(replies)
            self._continuing = max(self._continuing - len(replies), 0)
            yield replies

    def _must_wait_for(self, count: int) -> bool:
        with self._lock:
            must_wait = len(self._ready) < count
            self._awaited = count if must_wait else 0
            return must_wait


class _SyncCall:
    """Runs the batches of one call to a sync server, one after another."""

    def __init__(self, dispatcher: Callable[[], Dispatcher], context: grpc.ServicerContext) -> None:
        self._dispatcher = dispatcher
        self._replies: _Replies | None = None
        self._has_ended = False
        if not context.add_callback(self._end):
            self._end()

    def run(self, jobs: list[Job]) -> Iterator[list[pb.BatchReply]]:
        woken: SimpleQueue[None] = SimpleQueue()
        dispatcher = self._dispatcher()
        replies = self._replies = _Replies(jobs, dispatcher, partial(woken.put, None))
        if self._has_ended:
            return
        dispatcher.submit(jobs, replies, may_block=True)
        for step in replies.steps():
            if isinstance(step, list):
                yield step
            else:
                with suppress(Empty):
                    woken.get(timeout=step)

    def _end(self) -> None:
        self._has_ended = True
        if self._replies:
            self._replies.leave()


class _Service:
    def __init__(self, dispatcher: Callable[[], Dispatcher], access: Access) -> None:
        self._dispatcher = dispatcher
        self._access = access

    def _problem(self, request: object, context: Any) -> Problem | None:
        if problem := self._access.problem(context):
            return grpc.StatusCode.UNAUTHENTICATED, problem
        if isinstance(request, Batch) and len(request.commands) > MAX_BATCH_ITEMS:
            problem = f"A batch holds at most {MAX_BATCH_ITEMS} commands."
        elif isinstance(request, pb.ForgetRequest):
            name = self._dispatcher().name
            if request.participant != name:
                problem = str(wrong_participant(request.participant, name))
            elif len(request.keys) > MAX_FORGET_KEYS:
                problem = f"Forget takes at most {MAX_FORGET_KEYS} keys."
        return (grpc.StatusCode.INVALID_ARGUMENT, problem) if problem else None

    def _forget(self, request: pb.ForgetRequest) -> Future[None]:
        # Any other key has no record, and may be more than the database can compare.
        return self._dispatcher().forget([key for key in request.keys if is_key(key)])


def _jobs(request: Batch, first_index: int = 0) -> list[Job]:
    # An empty command reads as an empty Execute, which is answered with an error.
    return [
        Job(getattr(command, command.WhichOneof("request") or "execute"), index)
        for index, command in enumerate(request.commands, first_index)
    ]


def _forget_failed(error: Exception) -> Problem:
    message = f"Could not delete the records: {describe(error).message}"
    _log.error("%s", message)
    return grpc.StatusCode.UNAVAILABLE, message


class SyncService(_Service):
    def Execute(self, request: Request, context: grpc.ServicerContext) -> Response:
        self._admit(request, context)
        return self._dispatcher().handle(request)

    Confirm = Compensate = Execute

    def Batch(
        self, request: pb.BatchRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.BatchResponse]:
        self._admit(request, context)
        for replies in _SyncCall(self._dispatcher, context).run(_jobs(request)):
            yield pb.BatchResponse(replies=replies)

    def Stream(
        self, requests: Iterator[pb.StreamRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.StreamResponse]:
        context.abort(*_NO_STREAMS)

    def Forget(self, request: pb.ForgetRequest, context: grpc.ServicerContext) -> pb.ForgetResponse:
        self._admit(request, context)
        try:
            self._forget(request).result()
        except Exception as error:
            context.abort(*_forget_failed(error))
        return pb.ForgetResponse()

    def _admit(self, request: object, context: grpc.ServicerContext) -> None:
        if problem := self._problem(request, context):
            context.abort(*problem)


class OwnService(SyncService):
    """For the SDK's own server. On another, streams would hold threads that the service needs."""

    def Stream(
        self, requests: Iterator[pb.StreamRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.StreamResponse]:
        self._admit(None, context)
        call, count = _SyncCall(self._dispatcher, context), 0
        for request in requests:
            self._admit(request, context)
            if not (jobs := _jobs(request, count)):
                yield pb.StreamResponse()
            count += len(jobs)
            for replies in call.run(jobs):
                yield pb.StreamResponse(replies=replies)


class AsyncService(_Service):
    async def Execute(self, request: Request, context: Any) -> Response:
        await self._admit(request, context)
        return await self._dispatcher().handle_async(request)

    Confirm = Compensate = Execute

    async def Batch(
        self, request: pb.BatchRequest, context: Any
    ) -> AsyncIterator[pb.BatchResponse]:
        await self._admit(request, context)
        loop = asyncio.get_running_loop()
        woken = asyncio.Semaphore(0)

        def wake() -> None:
            # A loop that has closed has nobody waiting on it.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(woken.release)

        jobs, dispatcher = _jobs(request), self._dispatcher()
        replies = _Replies(jobs, dispatcher, wake)
        dispatcher.submit(jobs, replies)
        try:
            for step in replies.steps():
                if isinstance(step, list):
                    yield pb.BatchResponse(replies=step)
                else:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(step):
                            await woken.acquire()
        finally:
            replies.has_left = True

    async def Stream(self, requests: object, context: Any) -> None:
        await context.abort(*_NO_STREAMS)

    async def Forget(self, request: pb.ForgetRequest, context: Any) -> pb.ForgetResponse:
        await self._admit(request, context)
        try:
            await asyncio.wrap_future(self._forget(request))
        except Exception as error:
            await context.abort(*_forget_failed(error))
        return pb.ForgetResponse()

    async def _admit(self, request: object, context: Any) -> None:
        if problem := self._problem(request, context):
            await context.abort(*problem)
        self._dispatcher().scheduler.adopt_running_loop()
