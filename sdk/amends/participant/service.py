"""ParticipantService, as two thin shells over the dispatcher: for sync servers and for aio ones."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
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

Problem = tuple[grpc.StatusCode, str]


class _Replies:
    """The answers to one Batch call, gathered from the workers."""

    def __init__(self, count: int, wake: Callable[[], object]) -> None:
        self.has_left = False
        self.unsent = count
        self._wake = wake
        self._ready: deque[pb.BatchReply] = deque()
        self._lock = threading.Lock()
        self._is_awaited = False

    def answer(self, job: Job, response: Response) -> None:
        outcome: dict[str, Any] = {job.phase.value: response}
        self._ready.append(pb.BatchReply(index=job.index, **outcome))
        with self._lock:
            was_awaited, self._is_awaited = self._is_awaited, False
        if was_awaited:
            self._wake()

    def must_wait(self) -> bool:
        """If so, `wake` is called once, at the next answer."""
        with self._lock:
            self._is_awaited = not self._ready
            return self._is_awaited

    def take(self) -> pb.BatchResponse:
        replies = take_batch(self._ready, pb.BatchReply.ByteSize)
        self.unsent -= len(replies)
        return pb.BatchResponse(replies=replies)

    def leave(self) -> None:
        self.has_left = True


class _Service:
    def __init__(self, dispatcher: Callable[[], Dispatcher], access: Access) -> None:
        self._dispatcher = dispatcher
        self._access = access

    def _problem(self, request: object, context: Any) -> Problem | None:
        if problem := self._access.problem(context):
            return grpc.StatusCode.UNAUTHENTICATED, problem
        if isinstance(request, pb.BatchRequest) and len(request.commands) > MAX_BATCH_ITEMS:
            problem = f"A batch holds at most {MAX_BATCH_ITEMS} commands."
        elif isinstance(request, pb.ForgetRequest):
            name = self._dispatcher().name
            if request.participant != name:
                problem = str(wrong_participant(request.participant, name))
            elif len(request.keys) > MAX_FORGET_KEYS:
                problem = f"Forget takes at most {MAX_FORGET_KEYS} keys."
        return (grpc.StatusCode.INVALID_ARGUMENT, problem) if problem else None

    def _submit(self, request: pb.BatchRequest, wake: Callable[[], object]) -> _Replies:
        # An empty command reads as an empty Execute, which is answered with an error.
        jobs = [
            Job(getattr(command, command.WhichOneof("request") or "execute"), index)
            for index, command in enumerate(request.commands)
        ]
        replies = _Replies(len(jobs), wake)
        self._dispatcher().submit(jobs, replies)
        return replies

    def _forget(self, request: pb.ForgetRequest) -> Future[None]:
        # Any other key has no record, and may be more than the database can compare.
        return self._dispatcher().forget([key for key in request.keys if is_key(key)])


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
        woken = threading.Semaphore(0)
        replies = self._submit(request, woken.release)

        def leave() -> None:
            replies.leave()
            woken.release()

        if not context.add_callback(leave):
            leave()
        while replies.unsent and not replies.has_left:
            if replies.must_wait():
                woken.acquire()
            else:
                yield replies.take()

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

        replies = self._submit(request, wake)
        try:
            while replies.unsent:
                if replies.must_wait():
                    await woken.acquire()
                else:
                    yield replies.take()
        finally:
            replies.leave()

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
