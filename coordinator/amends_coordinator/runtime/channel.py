"""The calls to one participant."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any, cast

import grpc

from amends._shared.channels import PARTICIPANT_CHANNEL, toward
from amends._shared.security import bearer
from amends._shared.streams import Streams, Unsent
from amends.v1 import participant_pb2 as wire
from amends.v1.participant_pb2_grpc import ParticipantServiceStub
from amends_coordinator.core.answers import Response
from amends_coordinator.runtime.tasks import Tasks
from amends_coordinator.settings import ParticipantSettings

# Pairs of a command's position and its response.
Replies = list[tuple[int, Response]]


class Channel:
    def __init__(self, settings: ParticipantSettings, tasks: Tasks) -> None:
        self.address = settings.address
        options = toward(self.address, PARTICIPANT_CHANNEL)
        if settings.uses_tls:
            files = map(_read, (settings.ca, settings.key, settings.certificate))
            credentials = grpc.ssl_channel_credentials(*files)
            self._channel = grpc.aio.secure_channel(self.address, credentials, options)
        else:
            self._channel = grpc.aio.insecure_channel(self.address, options)
        self._stub = cast(Any, ParticipantServiceStub(self._channel))
        self._unary = {
            "execute": self._stub.Execute,
            "confirm": self._stub.Confirm,
            "compensate": self._stub.Compensate,
        }
        self._channel.get_state(try_to_connect=True)
        token = settings.read_token()
        self._metadata = bearer(token) if token else None
        # On the wire a BatchRequest is a StreamRequest, so either kind of call can take it.
        stream = self._channel.stream_stream(
            "/amends.v1.ParticipantService/Stream",
            wire.BatchRequest.SerializeToString,
            wire.StreamResponse.FromString,
        )
        self._streams = Streams(
            lambda seconds: stream(timeout=seconds, metadata=self._metadata),
            wire.BatchRequest(),
            tasks.spawn,
        )

    @property
    def is_connected(self) -> bool:
        return self._channel.get_state() == grpc.ChannelConnectivity.READY

    @property
    def is_failing(self) -> bool:
        state = self._channel.get_state(try_to_connect=True)
        return state == grpc.ChannelConnectivity.TRANSIENT_FAILURE

    async def connect(self) -> None:
        await self._channel.channel_ready()
        self._streams.doubt()

    async def send(
        self, request: wire.BatchRequest, kinds: Sequence[str], seconds: float
    ) -> AsyncIterator[Replies]:
        """On a stream, or else in a call of its own, which for a lone command is unary.

        `kinds` names the field that is set in each command.
        """
        began, commands = time.monotonic(), request.commands
        if stream := self._streams.take(seconds):
            try:
                async with aclosing(stream.exchange(request, len(kinds), seconds)) as messages:
                    async for replies in messages:
                        yield _responses(replies, kinds)
            except Unsent:
                self._streams.doubt()
                seconds -= time.monotonic() - began
            else:
                self._streams.note_answered(began)
                return
            finally:
                self._streams.give_back(stream)
        if len(commands) == 1:
            rpc, message = self._unary[kinds[0]], getattr(commands[0], kinds[0])
            answer = await rpc(message, timeout=seconds, metadata=self._metadata)
            # For a message that it cannot decode, gRPC gives None and no error.
            yield [(0, answer or wire.ExecuteResponse())]
        else:
            call = self._stub.Batch(request, timeout=seconds, metadata=self._metadata)
            try:
                async for response in call:
                    replies = [(r.index, r) for r in response.replies] if response else []
                    yield _responses(replies, kinds)
            except asyncio.CancelledError:
                call.cancel()
                raise
        self._streams.note_answered(began)

    async def forget(self, participant: str, keys: Sequence[str], seconds: float) -> None:
        request = wire.ForgetRequest(participant=participant, keys=keys)
        await self._stub.Forget(request, timeout=seconds, metadata=self._metadata)

    async def close(self, grace_seconds: float | None = None) -> None:
        await self._channel.close(grace_seconds)


def _responses(replies: list[tuple[int, wire.BatchReply]], kinds: Sequence[str]) -> Replies:
    """A response of the wrong kind reads as one with no outcome."""
    count = len(kinds)
    return [(at, getattr(reply, kinds[at])) for at, reply in replies if 0 <= at < count]


def _read(path: Path | None) -> bytes | None:
    return path.read_bytes() if path else None
