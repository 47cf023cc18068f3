"""The calls to one participant."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, cast

import grpc

from amends._shared.channels import PARTICIPANT_CHANNEL, toward
from amends._shared.security import bearer
from amends.v1 import participant_pb2 as wire
from amends.v1.participant_pb2_grpc import ParticipantServiceStub
from amends_coordinator.core.answers import Response
from amends_coordinator.settings import ParticipantSettings

# Pairs of a command's position and its response.
Replies = list[tuple[int, Response]]


class Channel:
    def __init__(self, settings: ParticipantSettings) -> None:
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

    @property
    def is_connected(self) -> bool:
        return self._channel.get_state() == grpc.ChannelConnectivity.READY

    @property
    def is_failing(self) -> bool:
        state = self._channel.get_state(try_to_connect=True)
        return state == grpc.ChannelConnectivity.TRANSIENT_FAILURE

    async def connect(self) -> None:
        await self._channel.channel_ready()

    async def send(self, request: wire.BatchRequest, seconds: float) -> AsyncIterator[Replies]:
        """A lone command goes unary. A response of the wrong kind reads as one with no outcome."""
        commands = request.commands
        if len(commands) == 1:
            kind = commands[0].WhichOneof("request") or ""
            message = getattr(commands[0], kind)
            answer = await self._unary[kind](message, timeout=seconds, metadata=self._metadata)
            # For a message that it cannot decode, gRPC gives None and no error.
            yield [(0, answer or wire.ExecuteResponse())]
            return
        kinds = [command.WhichOneof("request") or "" for command in commands]
        call = self._stub.Batch(request, timeout=seconds, metadata=self._metadata)
        try:
            async for response in call:
                yield [
                    (index, getattr(reply, kinds[index]))
                    for reply in (response.replies if response else ())
                    if (index := reply.index) < len(kinds)
                ]
        except asyncio.CancelledError:
            call.cancel()
            raise

    async def forget(self, participant: str, keys: Sequence[str], seconds: float) -> None:
        request = wire.ForgetRequest(participant=participant, keys=keys)
        await self._stub.Forget(request, timeout=seconds, metadata=self._metadata)

    async def close(self, grace_seconds: float | None = None) -> None:
        await self._channel.close(grace_seconds)


def _read(path: Path | None) -> bytes | None:
    return path.read_bytes() if path else None
