"""One attempt at one node, blocking or on asyncio. All that differs between the two clients."""

import asyncio
import os
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc

from amends._shared.channels import COORDINATOR_CHANNEL, toward
from amends._shared.security import bearer, is_loopback
from amends.client._blocking import complete
from amends.client._call_queue import QUEUED_METHODS, CallQueue
from amends.client._errors import CallError
from amends.client._faults import Fault
from amends.v1.coordinator_pb2_grpc import CoordinatorServiceStub

T = TypeVar("T")

_ADDRESS = re.compile(r"unix:.+|(dns:(//[^/]*/)?)?[^\s/@]+:\d{1,5}")
_CLOSED = "The client is closed. Transactions that it started go on."

# Despite its name, this limits how long a connection may take: 20 s by default, which a frozen
# node uses up, since its kernel still accepts connections.
_CONNECT_TIMEOUT = ("grpc.min_reconnect_backoff_ms", 5000)


class Transport(ABC):
    """Channels to the nodes, each made on first use."""

    def __init__(
        self,
        addresses: str | Sequence[str],
        token: str | None,
        credentials: grpc.ChannelCredentials | None,
        insecure: bool,
    ) -> None:
        self.addresses = _parse_addresses(addresses)
        exposed = [address for address in self.addresses if not is_loopback(address)]
        if token and exposed and credentials is None and not insecure:
            raise ValueError(
                f"The token would travel to {exposed[0]} in clear text. Pass "
                "credentials=grpc.ssl_channel_credentials(...), or insecure=True where a "
                "service mesh encrypts the traffic."
            )
        self._metadata = bearer(token) if token else None
        self._credentials = credentials
        self._channels: list[Any] = []
        self._stubs: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._pid: int | None = None
        self._closed = False

    @abstractmethod
    async def call(self, address: str, method: str, request: Any, timeout: float) -> Any:
        """The response; or a `Fault`."""

    @abstractmethod
    def stream(
        self, address: str, method: str, request: Any, timeout: float
    ) -> AsyncGenerator[Any, None]: ...

    def ask(self, address: str, method: str, request: Any, timeout: float) -> Awaitable[Any]:
        """`call`, which a transport may batch. A response's transaction stands in for it."""
        return self._ask_alone(address, method, request, timeout)

    @abstractmethod
    async def together(self, calls: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        """Run coroutines at the same time. They return their errors, and do not raise them."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def _ask_alone(self, address: str, method: str, request: Any, timeout: float) -> Any:
        response = await self.call(address, method, request, timeout)
        return getattr(response, "transaction", response)

    def _stub(self, address: str, api: Any) -> Any:
        """`api` is `grpc` or `grpc.aio`."""
        self.check_usable()
        if address not in self._stubs:
            with self._lock:
                self.check_usable()
                if address not in self._stubs:
                    self._pid = os.getpid()
                    self._channels.append(channel := self._connect(address, api))
                    self._stubs[address] = CoordinatorServiceStub(channel)
        return self._stubs[address]

    def _connect(self, address: str, api: Any) -> Any:
        options = toward(address, [*COORDINATOR_CHANNEL, _CONNECT_TIMEOUT])
        if self._credentials is None:
            return api.insecure_channel(address, options)
        return api.secure_channel(address, self._credentials, options)

    def check_usable(self) -> None:
        if self._closed:
            raise CallError(_CLOSED)
        if self._forked():
            raise CallError(
                "This client was used before the process forked, and gRPC does not survive a "
                "fork. Make the first call only after the fork, in each worker. Creating the "
                "client earlier is fine."
            )

    def _forked(self) -> bool:
        return self._pid is not None and self._pid != os.getpid()

    def _take_channels(self) -> list[Any]:
        """Mark the transport closed, and give the channels that this process may close."""
        if self._forked():
            return []
        with self._lock:
            self._closed = True
            channels, self._channels = self._channels, []
        return channels

    def _fault(self, error: grpc.RpcError) -> Fault:
        fault = Fault.from_rpc(error)
        if self._metadata and not fault.reason:
            # A proxy may quote the header that it turned down.
            token = self._metadata[0][1].removeprefix("Bearer ")
            fault = Fault(fault.code, fault.message.replace(token, "<token>"))
        return fault


class BlockingTransport(Transport):
    """Its coroutines block and never suspend, so `Client` runs them with no event loop."""

    async def call(self, address: str, method: str, request: Any, timeout: float) -> Any:
        try:
            return self._invoke(address, method, request, timeout)
        except grpc.RpcError as error:
            raise self._fault(error) from None

    async def stream(
        self, address: str, method: str, request: Any, timeout: float
    ) -> AsyncGenerator[Any, None]:
        call = self._invoke(address, method, request, timeout)
        try:
            for response in call:
                yield response
        except grpc.RpcError as error:
            raise self._fault(error) from None
        finally:
            call.cancel()

    async def together(self, calls: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        with ThreadPoolExecutor(len(calls), "amends-client") as threads:
            return list(threads.map(complete, calls))

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def close(self) -> None:
        for channel in self._take_channels():
            channel.close()

    def _invoke(self, address: str, method: str, request: Any, timeout: float) -> Any:
        invoke = getattr(self._stub(address, grpc), method)
        try:
            return invoke(request, timeout=timeout, metadata=self._metadata)
        except ValueError:
            # Another thread has just closed the channel.
            self.check_usable()
            raise


class AsyncioTransport(Transport):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._queues = {address: CallQueue(self, address) for address in self.addresses}

    async def call(self, address: str, method: str, request: Any, timeout: float) -> Any:
        with self.reporting():
            return await self.invoke(address, method, request, timeout)

    async def stream(
        self, address: str, method: str, request: Any, timeout: float
    ) -> AsyncGenerator[Any, None]:
        call = self.invoke(address, method, request, timeout)
        try:
            with self.reporting():
                while (response := await call.read()) is not grpc.aio.EOF:
                    yield response
        finally:
            call.cancel()

    def ask(self, address: str, method: str, request: Any, timeout: float) -> Awaitable[Any]:
        if method in QUEUED_METHODS:
            return self._queues[address].add(self._own_loop(), method, request, timeout)
        return super().ask(address, method, request, timeout)

    async def together(self, calls: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        return await asyncio.gather(*calls)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        for channel in self._take_channels():
            await channel.close()
        if self._loop is asyncio.get_running_loop():
            for queue in self._queues.values():
                await queue.close(CallError(_CLOSED))

    def invoke(self, address: str, method: str, request: Any, timeout: float) -> Any:
        self._own_loop()
        invoke = getattr(self._stub(address, grpc.aio), method)
        return invoke(request, timeout=timeout, metadata=self._metadata)

    def _own_loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            self.check_usable()
            if self._loop is not None:
                raise CallError(
                    "This AsyncClient was first used on another event loop. Make one for each "
                    "loop, or use Client, which any thread may share."
                )
            self._loop = loop
        return loop

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Turns what a call raises into a `Fault`."""
        try:
            yield
        except grpc.RpcError as error:
            raise self._fault(error) from None
        except asyncio.CancelledError:
            # Closing a channel cancels its calls, though nobody cancelled the tasks that made them.
            task = asyncio.current_task()
            if task is not None and not task.cancelling():
                self.check_usable()
            raise


def _parse_addresses(addresses: str | Sequence[str]) -> tuple[str, ...]:
    listed = addresses.split(",") if isinstance(addresses, str) else addresses
    parsed = tuple(dict.fromkeys(address.strip() for address in listed if address.strip()))
    if not parsed:
        raise ValueError('Give the address of a coordinator, such as "127.0.0.1:7400".')
    for address in parsed:
        if not _ADDRESS.fullmatch(address):
            # Whatever stands before an "@" may be a password.
            raise ValueError(
                f"{address.rpartition('@')[2]!r} is not a coordinator's address. Write host:port, "
                'such as "127.0.0.1:7400", with no "http://" and no user.'
            )
    return parsed
