"""The two clients: the same calls, on a blocking transport or on asyncio."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Self

import grpc

from amends.client._blocking import Shell, blocking, blocking_iterator
from amends.client._calls import DEFAULT_TIMEOUT, Calls
from amends.client._cluster import Cluster
from amends.client._durations import seconds_of
from amends.client._open import AsyncOpenTransaction, OpenTransaction
from amends.client._plans import Plan
from amends.client._transports import AsyncioTransport, BlockingTransport
from amends.v1 import transaction_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:7400"


class AsyncClient(Calls):
    """`Client`, awaited. Starts that are made together share one call, so share one client.

    It belongs to the event loop that first uses it.
    """

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        token: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        insecure: bool = False,
        retry_for: timedelta = DEFAULT_TIMEOUT,
    ) -> None:
        transport = AsyncioTransport(address, token, credentials, insecure)
        super().__init__(Cluster(transport, seconds_of(retry_for, "retry_for")))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def open(
        self,
        plan: Plan | pb.Plan,
        *,
        id: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
    ) -> AsyncOpenTransaction:
        """For `async with`: a transaction that takes steps until its commit. See `Client.open`."""
        return AsyncOpenTransaction(self._cluster, plan, id, timeout)


class Client(Shell[Calls]):
    """Talks to a coordinator. Threads may share it, and it connects on its first call.

    `address` is one node or several: when one fails, a call is repeated on the next, up to its
    own timeout or else for `retry_for`. A `token` leaves this machine only under TLS, through
    `credentials`, unless `insecure` says that something else encrypts the traffic.
    """

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        token: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        insecure: bool = False,
        retry_for: timedelta = DEFAULT_TIMEOUT,
    ) -> None:
        transport = BlockingTransport(address, token, credentials, insecure)
        self._cluster = Cluster(transport, seconds_of(retry_for, "retry_for"))
        self._inner = Calls(self._cluster)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def addresses(self) -> tuple[str, ...]:
        return self._inner.addresses

    def open(
        self,
        plan: Plan | pb.Plan,
        *,
        id: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
    ) -> OpenTransaction:
        """For `with`: a transaction that takes steps until its commit.

        Leaving the block without a commit aborts it. Running the block again with the same `id`
        replays the steps that have run. `timeout` limits each wait in the block.
        """
        return OpenTransaction(AsyncOpenTransaction(self._cluster, plan, id, timeout))

    run = blocking(Calls.run)
    start = blocking(Calls.start)
    get = blocking(Calls.get)
    wait = blocking(Calls.wait)
    watch = blocking_iterator(Calls.watch)
    abort = blocking(Calls.abort)
    commit = blocking(Calls.commit)
    wake = blocking(Calls.wake)
    list = blocking_iterator(Calls.list)
    stuck_summary = blocking(Calls.stuck_summary)
    participants = blocking(Calls.participants)
    retry = blocking(Calls.retry)
    retry_stuck = blocking(Calls.retry_stuck)
    resolve = blocking(Calls.resolve)
    pause = blocking(Calls.pause)
    resume = blocking(Calls.resume)
    close = blocking(Calls.close)
