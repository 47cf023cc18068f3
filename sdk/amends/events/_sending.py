"""Empties one lane of the outbox: claim a batch, send it, delete what has arrived."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import NamedTuple

from amends._shared.limits import MAX_BATCH_ITEMS
from amends._shared.text import one_line
from amends.client._blocking import complete
from amends.client._errors import InvalidRequest
from amends.client._faults import Fault
from amends.client._transports import BlockingTransport
from amends.events._ids import made_ms, now_ms
from amends.events._queue import Queue, Row, failed
from amends.events._running import Pace, Runtime, explain
from amends.v1.coordinator_pb2 import StartBatchRequest, StartRequest

logger = logging.getLogger("amends.events")

_ANSWER_SECONDS = 10.0
_TOO_OLD = (
    "The start is older than start_within. If it was sent before, the coordinator may have "
    "forgotten it, and would run it again."
)


class Failure(NamedTuple):
    reason: str
    # The receiver is down or full, so the message is not at fault.
    outage: bool = False
    # Sending it again will not help.
    final: bool = False


# For each row, None where it has arrived.
Send = Callable[[Sequence[Row]], Awaitable[Sequence[Failure | None]]]


class Sender:
    def __init__(self, runtime: Runtime, queue: Queue, pace: Pace, lease_ms: int, send: Send):
        self._runtime = runtime
        self._queue = queue
        self._pace = pace
        self._lease_ms = lease_ms
        self._send = send

    async def turn(self) -> None:
        rows = await self._runtime.in_database(self._queue.claim, MAX_BATCH_ITEMS, self._lease_ms)
        if not rows:
            await self._pace.wait()
            return
        self._pace.quicken()
        results = await self._send(rows)
        await self._runtime.in_database(self._settle, rows, results)
        if results[0] and all(failure and failure.outage for failure in results):
            raise ConnectionError(results[0].reason)

    def _settle(self, rows: Sequence[Row], results: Sequence[Failure | None]) -> None:
        pairs = list(zip(rows, results, strict=True))
        failures = [(row, failure) for row, failure in pairs if failure]
        with self._queue.database.transaction() as connection:
            self._queue.delete(connection, [row.id for row, failure in pairs if not failure])
            self._queue.change(
                connection,
                [
                    # After an outage, waiting rows should not each have a long backoff to sit out.
                    failed(row._replace(failures=min(row.failures, 3)), failure.reason)
                    if failure.outage
                    else failed(row, failure.reason, park=failure.final)
                    for row, failure in failures
                ],
            )
            connection.commit()
        for row, failure in failures:
            if failure.final:
                logger.error("The start of %r is parked. %s", row.subject, failure.reason)
            elif not failure.outage:
                logger.warning("%r is not delivered yet. %s", row.subject, failure.reason)


class Starter:
    """Sends starts to the coordinator.

    On a blocking channel, since the service may have an event loop of gRPC's own already, and
    gRPC bears only one.
    """

    def __init__(self, transport: BlockingTransport, start_within_ms: int) -> None:
        self._transport = transport
        self._start_within_ms = start_within_ms
        self._node = 0

    def send(self, rows: Sequence[Row]) -> list[Failure | None]:
        results: dict[str, Failure | None] = {}
        fresh, request = [], StartBatchRequest()
        for row in rows:
            if made_ms(row.id) < now_ms() - self._start_within_ms:
                results[row.id] = Failure(_TOO_OLD, final=True)
                continue
            try:
                request.starts.append(StartRequest.FromString(bytes(row.body)))
                fresh.append(row)
            except Exception:
                results[row.id] = Failure("The row does not hold a start.", final=True)
        unanswered = Failure("The coordinator did not answer.", outage=True)
        try:
            if fresh:
                complete(self._ask(request, fresh, results))
        except Fault as fault:
            # Not final, whatever it says: it may be about another start of the batch.
            unanswered = self._failure(fault)._replace(final=False)
            if fault.node_lost:
                self._node = (self._node + 1) % len(self._transport.addresses)
        return [results.get(row.id, unanswered) for row in rows]

    def close(self) -> None:
        complete(self._transport.close())

    async def _ask(
        self, request: StartBatchRequest, rows: list[Row], results: dict[str, Failure | None]
    ) -> None:
        address = self._transport.addresses[self._node]
        responses = self._transport.stream(address, "StartBatch", request, _ANSWER_SECONDS)
        async with aclosing(responses):
            async for response in responses:
                for result in response.results:
                    if result.HasField("transaction"):
                        results[rows[result.index].id] = None
                    elif result.HasField("error"):
                        fault = Fault.from_start(result.error)
                        results[rows[result.index].id] = self._failure(fault)

    def _failure(self, fault: Fault) -> Failure:
        address = self._transport.addresses[self._node]
        if fault.node_lost or fault.overloaded:
            return Failure(one_line(f"{address}: {fault.message}"), outage=True)
        error = fault.error(address)
        # A wrong address or token is an outage too. An unknown participant may be known after
        # the next deployment.
        is_bad_start = isinstance(error, InvalidRequest)
        is_final = is_bad_start and fault.reason != "UNKNOWN_PARTICIPANT"
        return Failure(one_line(str(error)), outage=not is_bad_start, final=is_final)


def each_at_once(publish: Callable[[Row], Awaitable[None]]) -> Send:
    async def attempt(row: Row) -> Failure | None:
        try:
            await publish(row)
        except Exception as error:
            return Failure(explain(error), outage=isinstance(error, OSError))
        return None

    return lambda rows: asyncio.gather(*map(attempt, rows))
