"""The coordinator's side of `Stream`, against servers that the test scripts."""

import asyncio
import socket
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import grpc
import pytest

from amends._shared import streams
from amends.v1 import participant_pb2 as wire
from amends.v1 import participant_pb2_grpc as rpc
from amends_coordinator.runtime.channel import Channel
from amends_coordinator.runtime.tasks import Tasks
from amends_coordinator.settings import ParticipantSettings
from tests.cluster.in_process import until

LONG = 60


class Echo(rpc.ParticipantServiceServicer):
    """Answers "done", with the command's key as the label. Some keys make it misbehave."""

    def __init__(self):
        self.offers_stream = True
        self.calls = Counter()
        self.commands = Counter()
        self.open_streams = 0
        self.ended_well = 0

    async def Execute(self, request, context):
        self.calls["Execute"] += 1
        return self._done(request)

    async def Stream(self, requests, context):
        self.calls["Stream"] += 1
        if not self.offers_stream:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED)
        self.open_streams += 1
        try:
            index = 0
            async for request in requests:
                if not request.commands:
                    yield wire.StreamResponse()
                for command in request.commands:
                    key = command.execute.command.key
                    reply = wire.BatchReply(index=index, execute=self._done(command.execute))
                    index += 1
                    if key == "hang":
                        await asyncio.Event().wait()
                    if key == "fail":
                        await context.abort(grpc.StatusCode.INTERNAL, "broken")
                    if key == "quit":
                        return
                    for _ in range(2 if key == "twice" else 1):
                        yield wire.StreamResponse(replies=[reply])
            self.ended_well += 1
        finally:
            self.open_streams -= 1

    def _done(self, request):
        self.commands[request.command.key] += 1
        return wire.ExecuteResponse(done=wire.Done(label=request.command.key))


@pytest.fixture(autouse=True)
def always_brisk(monkeypatch):
    """So that a slow machine changes nothing."""
    monkeypatch.setattr(streams, "BRISK_SECONDS", LONG)
    monkeypatch.setattr(streams, "LIFE_SECONDS", LONG)
    monkeypatch.setattr(streams, "_PROBE_SECONDS", LONG)


@asynccontextmanager
async def connected(*servicers):
    async with asyncio.timeout(LONG), AsyncExitStack() as stack:
        addresses = []
        for servicer in servicers:
            server = grpc.aio.server()
            rpc.add_ParticipantServiceServicer_to_server(servicer, server)
            addresses.append(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
            await server.start()
            stack.push_async_callback(server.stop, None)
        tasks = Tasks()
        channel = Channel(ParticipantSettings(address="ipv4:" + ",".join(addresses)), tasks)
        stack.push_async_callback(channel.close)
        stack.push_async_callback(tasks.cancel)
        yield channel
        assert not tasks.crashed.is_set()


async def send(channel, *keys, seconds=LONG):
    request = wire.BatchRequest()
    for key in keys:
        request.commands.add().execute.command.key = key
    return [
        (position, response.done.label)
        async for replies in channel.send(request, ["execute"] * len(keys), seconds)
        for position, response in replies
    ]


async def warm(channel):
    while not channel._streams._idle:
        await send(channel, "warm")


def test_a_busy_participant_gets_its_batches_in_one_call():
    async def scenario():
        async with connected(echo := Echo()) as channel:
            await warm(channel)
            before = echo.calls.copy()
            assert await send(channel, "a") == [(0, "a")]
            assert await send(channel, "b", "c") == [(0, "b"), (1, "c")]
            assert echo.calls == before

    asyncio.run(scenario())


def test_a_stray_reply_is_never_taken_for_a_later_command_s():
    async def scenario():
        async with connected(Echo()) as channel:
            await warm(channel)
            assert await send(channel, "twice") == [(0, "twice")]
            assert await send(channel, "next") == [(0, "next")]

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("key", "seconds", "status"),
    [("hang", 0.05, "DEADLINE_EXCEEDED"), ("fail", LONG, "INTERNAL"), ("quit", LONG, None)],
)
def test_a_stream_that_fails_ends_and_the_next_batch_gets_another(key, seconds, status):
    async def scenario():
        async with connected(echo := Echo()) as channel:
            await warm(channel)
            if status:
                with pytest.raises(grpc.aio.AioRpcError) as raised:
                    await send(channel, key, seconds=seconds)
                assert raised.value.code().name == status
            else:
                assert await send(channel, key) == []
            await until(lambda: echo.open_streams == 0)
            assert await send(channel, "next") == [(0, "next")]

    asyncio.run(scenario())


def test_a_batch_times_out_while_its_stream_waits_for_a_connection():
    async def scenario(address):
        tasks = Tasks()
        channel = Channel(ParticipantSettings(address=address), tasks)
        channel._streams._is_offered = True
        channel._streams.note_answered(time.monotonic())
        async with asyncio.timeout(LONG):
            with pytest.raises(grpc.aio.AioRpcError) as raised:
                await send(channel, "a", seconds=0.05)
        assert (raised.value.code().name, channel._streams._count) == ("DEADLINE_EXCEEDED", 1)
        await tasks.cancel()
        await channel.close()

    with socket.create_server(("127.0.0.1", 0)) as frozen:
        asyncio.run(scenario(f"127.0.0.1:{frozen.getsockname()[1]}"))


def test_a_participant_without_it_is_asked_once_and_with_no_command():
    async def scenario():
        echo = Echo()
        echo.offers_stream = False
        async with connected(echo) as channel:
            while not echo.calls["Stream"]:
                await send(channel, "a")
            for _ in range(20):
                assert await send(channel, "a") == [(0, "a")]
            assert echo.calls == {"Stream": 1, "Execute": echo.commands["a"]}

    asyncio.run(scenario())


def test_a_command_for_a_replica_without_it_goes_in_a_call_of_its_own():
    async def scenario():
        async with connected(echo := Echo()) as channel:
            await warm(channel)
            await send(channel, "quit")
            echo.offers_stream = False
            assert await send(channel, "a") == [(0, "a")]
            assert echo.commands["a"] == 1

    asyncio.run(scenario())


def test_streams_end_by_themselves_so_that_replicas_share_the_load_and_can_stop(monkeypatch):
    async def scenario():
        async with connected(first := Echo(), second := Echo()) as channel:
            monkeypatch.setattr(streams, "BRISK_SECONDS", 0.25)
            monkeypatch.setattr(streams, "LIFE_SECONDS", 0.02)
            while min(first.calls["Stream"], second.calls["Stream"]) < 3:
                assert await send(channel, "a") == [(0, "a")]
            opened = first.calls["Stream"] + second.calls["Stream"]
            await until(lambda: first.ended_well + second.ended_well >= opened)

    asyncio.run(scenario())
