"""What each measurement is made of: a log, participants that cost next to nothing, and nodes."""

import asyncio
import itertools
import json
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import sqlalchemy as sa

from amends import Saga
from amends.v1 import participant_pb2 as wire
from amends.v1.participant_pb2_grpc import add_ParticipantServiceServicer_to_server
from benchmarks.database import Server
from benchmarks.processes import HOST, Process, free_port
from benchmarks.programs.plain_participant import Batching

_PAYLOAD = {"refuse": False}


class Figure(NamedTuple):
    what: str
    measured: str
    target: str = ""
    is_met: bool | None = None


class Node(NamedTuple):
    process: Process
    address: str


class Slow(Batching):
    """Answers each call after `seconds`, as they were when the call came."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    async def Execute(self, request: wire.ExecuteRequest, context: Any) -> wire.ExecuteResponse:
        await asyncio.sleep(self.seconds)
        return await super().Execute(request, context)

    async def Batch(
        self, request: wire.BatchRequest, context: Any
    ) -> AsyncIterator[wire.BatchResponse]:
        await asyncio.sleep(self.seconds)
        async for response in super().Batch(request, context):
            yield response


class Undecided(Batching):
    """Answers every command with "pending"."""

    def __init__(self, check_after: timedelta) -> None:
        self._answer = wire.ExecuteResponse()
        self._answer.pending.check_after.FromTimedelta(check_after)

    async def Execute(self, request: wire.ExecuteRequest, context: Any) -> wire.ExecuteResponse:
        return self._answer

    async def Batch(
        self, request: wire.BatchRequest, context: Any
    ) -> AsyncIterator[wire.BatchResponse]:
        response = wire.BatchResponse()
        for index in range(len(request.commands)):
            response.replies.add(index=index, execute=self._answer)
        yield response


class Rig(AsyncExitStack):
    """A new log, and a participant named "quick". Leaving the block ends all that it started."""

    def __init__(self, postgres: Server, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._numbers = itertools.count()
        self._participants: dict[str, str] = {}
        self._url = self.enter_context(postgres.new_database())
        self.log = sa.create_engine(self._url)
        self.callback(self.log.dispose)

    async def __aenter__(self) -> "Rig":
        port = free_port()
        self._participants["quick"] = address = f"{HOST}:{port}"
        process = self._run("quick", "benchmarks.programs.plain_participant", address, "batching")
        await asyncio.to_thread(process.wait_for_port, port)
        return self

    async def serve(self, name: str, participant: Batching) -> grpc.aio.Server:
        """Add a participant, in this process, for the nodes that start from now on."""
        server = grpc.aio.server()
        add_ParticipantServiceServicer_to_server(participant, server)
        self._participants[name] = f"{HOST}:{server.add_insecure_port(f'{HOST}:0')}"
        await server.start()
        self.push_async_callback(server.stop, None)
        return server

    async def start_node(self) -> Node:
        port = free_port()
        address = f"{HOST}:{port}"
        process = self._run(
            "coordinator",
            *("amends_coordinator", "serve", "--listen", address, "--database", self._url),
            AMENDS_PARTICIPANTS=json.dumps(self._participants),
        )
        await asyncio.to_thread(process.wait_for_port, port)
        return Node(process, address)

    def value(self, query: str) -> Any:
        with self.log.connect() as connection:
            return connection.scalar(sa.text(query))

    def _run(self, name: str, *arguments: str, **env: str) -> Process:
        log = self._folder / f"{name}-{next(self._numbers)}.log"
        process = Process([sys.executable, "-m", *arguments], log, env)
        self.callback(process.kill)
        return process


def saga(*participants: str) -> Saga:
    plan = Saga("bounds")
    for number, participant in enumerate(participants):
        plan.step(f"{participant}.work", _PAYLOAD, name=f"step-{number}")
    return plan


async def until(condition: Callable[[], object], seconds: float = 60) -> None:
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
