"""Every call, written once. `AsyncClient` awaits these; `Client` runs them to their end."""

import builtins
import math
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from datetime import timedelta
from time import monotonic
from typing import Any, Unpack

from amends._shared.codec import encode
from amends._shared.limits import MAX_VIEW_BYTES
from amends._shared.telemetry import trace_fields
from amends.client._cluster import Cluster
from amends.client._durations import seconds_of
from amends.client._enums import RESOLUTIONS, Resolution, number_of
from amends.client._errors import (
    CallError,
    NotFound,
    Overloaded,
    StillRunning,
    Unavailable,
    WrongState,
)
from amends.client._listings import (
    Filter,
    ParticipantStatus,
    RetryReport,
    StuckGroup,
    StuckSummary,
    Summary,
    filter_message,
)
from amends.client._plans import Plan, plan_message
from amends.client._results import FINAL_STATES, Transaction
from amends.v1 import coordinator_pb2 as rpc
from amends.v1 import transaction_pb2 as pb

DEFAULT_TIMEOUT = timedelta(seconds=30)
ALL_OUTPUTS = pb.View(max_output_bytes=MAX_VIEW_BYTES)
_NO_OUTPUTS = pb.View(max_output_bytes=0)
_LARGEST_PAGE = 1000
_LARGEST_WAVE = 64
_WAVE_SECONDS = 0.1


class Calls:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    @property
    def addresses(self) -> tuple[str, ...]:
        return self._cluster.transport.addresses

    async def run(
        self,
        plan: Plan | pb.Plan,
        *,
        id: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
    ) -> Transaction:
        """Start a plan, and return it finished: committed or aborted.

        The same `id` and plan attach to the first run. After `timeout` this raises
        `StillRunning`, and the transaction goes on; None waits for as long as it takes.
        """
        until = end_of(timeout)
        message = await self._cluster.call("Start", start_request(plan, id), until)
        if message.state in FINAL_STATES:
            return Transaction(message)
        return require_finished(await follow(self._cluster, message, until))

    async def start(
        self,
        plan: Plan | pb.Plan,
        *,
        id: str | None = None,
        traceparent: str | None = None,
        tracestate: str = "",
    ) -> Transaction:
        """Start a plan, and return as soon as it is saved.

        It joins the current trace, or the one that `traceparent` names.
        """
        request = start_request(plan, id)
        if traceparent is not None:
            request.traceparent, request.tracestate = traceparent, tracestate
        return Transaction(await self._cluster.call("Start", request))

    async def get(self, id: str) -> Transaction:
        """The transaction as it is now."""
        request = rpc.GetRequest(id=checked(id), view=ALL_OUTPUTS)
        return Transaction(await self._cluster.call("Get", request))

    async def wait(self, id: str, *, timeout: timedelta | None = DEFAULT_TIMEOUT) -> Transaction:
        """The finished transaction. After `timeout` this raises `StillRunning`."""
        request = rpc.GetRequest(id=checked(id), view=ALL_OUTPUTS)
        return require_finished(await call_and_follow(self._cluster, "Get", request, timeout))

    async def watch(
        self, id: str, *, timeout: timedelta | None = None
    ) -> AsyncGenerator[Transaction, None]:
        """The transaction now and as it changes, up to its final state or `StillRunning`."""
        request = rpc.WatchRequest(id=checked(id), view=ALL_OUTPUTS)
        async with aclosing(self._cluster.watch(request, end_of(timeout))) as messages:
            async for message in messages:
                yield Transaction(message)
        require_finished(message)

    async def abort(
        self,
        id: str,
        *,
        note: str = "",
        actor: str = "",
        wait: timedelta | None = None,
        override_restored: bool = False,
    ) -> Transaction:
        """Ask for an abort, and read `decision` in the answer.

        It is COMMIT where the request came too late, and UNDECIDED while the outcome of the
        pivot is unknown. With `wait`, this waits up to that long for the final state.
        """
        request = rpc.AbortRequest(id=checked(id), override_restored=override_restored)
        return await self._decide("Abort", request, rpc.Audit(actor=actor, note=note), wait)

    async def commit(
        self,
        id: str,
        *,
        note: str = "",
        actor: str = "",
        wait: timedelta | None = None,
        override_restored: bool = False,
    ) -> Transaction:
        """Close an open transaction from outside its block, and read `decision` in the answer.

        A step that is still under way, or the pivot, can yet abort it.
        """
        request = rpc.CommitRequest(id=checked(id), override_restored=override_restored)
        return await self._decide("Commit", request, rpc.Audit(actor=actor, note=note), wait)

    async def wake(self, id: str, step: str = "") -> None:
        """Ask a step that answered "pending" or "retry later" again, now; by default, all."""
        await self._cluster.call("Wake", rpc.WakeRequest(id=checked(id), step=step))

    async def list(
        self, *, stuck: bool = False, limit: int | None = None, **filter: Unpack[Filter]
    ) -> AsyncGenerator[Summary, None]:
        """The transactions that match, newest first. Pages are fetched as they are needed."""
        request = rpc.ListRequest(filter=filter_message(filter, stuck=stuck))
        left = math.inf if limit is None else limit
        while left > 0:
            request.page_size = int(min(left, _LARGEST_PAGE))
            page = await self._cluster.call("List", request)
            for row in page.transactions:
                yield Summary.from_proto(row)
            if not page.next_page_token:
                return
            left -= len(page.transactions)
            request.page_token = page.next_page_token

    async def stuck_summary(self, **filter: Unpack[Filter]) -> StuckSummary:
        """The stuck transactions, counted by action, phase and last error."""
        request = rpc.SummarizeStuckRequest(filter=filter_message(filter, stuck=True))
        response = await self._cluster.call("SummarizeStuck", request)
        return StuckSummary([StuckGroup.from_proto(g) for g in response.groups], response.total)

    async def participants(self) -> builtins.list[ParticipantStatus]:
        response = await self._cluster.call("ListParticipants", rpc.ListParticipantsRequest())
        return [ParticipantStatus.from_proto(status) for status in response.participants]

    async def retry(self, id: str, *, note: str = "", actor: str = "") -> Transaction:
        """For operators: send every waiting command of a transaction now."""
        audit = rpc.Audit(actor=actor, note=note)
        request = rpc.RetryRequest(id=checked(id), audit=audit, view=ALL_OUTPUTS)
        return Transaction(await self._cluster.call("Retry", request))

    async def retry_stuck(
        self,
        *,
        rate: float = 100,
        limit: int | None = None,
        dry_run: bool = False,
        note: str = "",
        actor: str = "",
        on_progress: Callable[[RetryReport], object] | None = None,
        **filter: Unpack[Filter],
    ) -> RetryReport:
        """For operators: retry each stuck transaction that matches, at most `rate` a second.

        `on_progress` is called once they are listed, and then as the retries go on.
        """
        if not rate > 0:
            raise ValueError("rate= counts retries a second, and must be above zero.")
        # Listed first, so that one that is stuck again at once is still retried only once.
        report = RetryReport([row.id async for row in self.list(stuck=True, limit=limit, **filter)])
        if dry_run:
            return report
        tell = on_progress or (lambda report: None)
        tell(report)
        audit = rpc.Audit(actor=actor, note=note)
        # Retries go in waves, which share the coordinator's saves and hide the round trips.
        size = math.ceil(min(rate * _WAVE_SECONDS, _LARGEST_WAVE))
        transport, due = self._cluster.transport, monotonic()
        for first in range(0, len(report.matched), size):
            if (early := due - monotonic()) > 0:
                await transport.sleep(early)
            # Counted from now, so time lost in a stall is not made up for with a burst.
            due = monotonic() + size / rate
            wave = report.matched[first : first + size]
            errors = await transport.together([self._try_retry(id, audit) for id in wave])
            fatal = None
            for id, error in zip(wave, errors, strict=True):
                if error is None:
                    report.retried += 1
                elif isinstance(error, NotFound | WrongState):
                    report.failed[id] = str(error)
                else:
                    fatal = error
            tell(report)
            if fatal:
                raise fatal
        return report

    async def resolve(
        self,
        id: str,
        step: str,
        resolution: Resolution | str,
        *,
        note: str,
        output: object = None,
        label: str = "",
        actor: str = "",
    ) -> Transaction:
        """For operators: settle a step by hand.

        Its commands stop at once, and the outcome takes effect when the last one has expired.
        """
        request = rpc.ResolveRequest(
            id=checked(id),
            step=step,
            resolution=number_of(resolution, RESOLUTIONS),
            output=None if output is None else encode(output),
            label=label,
            audit=rpc.Audit(actor=actor, note=note),
            view=ALL_OUTPUTS,
        )
        return Transaction(await self._cluster.call("Resolve", request))

    async def pause(
        self, participant: str, *, note: str = "", actor: str = ""
    ) -> ParticipantStatus:
        """For operators: stop sending to a participant. Deadlines keep running."""
        request = rpc.PauseRequest(participant=participant, audit=rpc.Audit(actor=actor, note=note))
        response = await self._cluster.call("Pause", request)
        return ParticipantStatus.from_proto(response.participant)

    async def resume(
        self, participant: str, *, note: str = "", actor: str = ""
    ) -> ParticipantStatus:
        """For operators: send to a paused participant again."""
        audit = rpc.Audit(actor=actor, note=note)
        request = rpc.ResumeRequest(participant=participant, audit=audit)
        response = await self._cluster.call("Resume", request)
        return ParticipantStatus.from_proto(response.participant)

    async def close(self) -> None:
        """Close the connections. Transactions that were started go on."""
        await self._cluster.transport.close()

    async def _try_retry(self, id: str, audit: rpc.Audit) -> CallError | None:
        try:
            await self._cluster.call(
                "Retry", rpc.RetryRequest(id=id, audit=audit, view=_NO_OUTPUTS)
            )
        except CallError as error:
            return error
        return None

    async def _decide(
        self, method: str, request: Any, audit: rpc.Audit, wait: timedelta | None
    ) -> Transaction:
        request.audit.CopyFrom(audit)
        request.view.CopyFrom(ALL_OUTPUTS)
        if wait is None:
            return Transaction(await self._cluster.call(method, request))
        seconds_of(wait, "wait")
        return Transaction(await call_and_follow(self._cluster, method, request, wait))


def checked(id: str) -> str:
    if not isinstance(id, str):
        raise TypeError(f'A transaction\'s id is a string, such as "order-17", not {id!r}.')
    return id


def end_of(timeout: timedelta | None) -> float:
    return math.inf if timeout is None else monotonic() + seconds_of(timeout, "timeout")


def start_request(plan: Plan | pb.Plan, id: str | None) -> rpc.StartRequest:
    request = rpc.StartRequest(id=str(uuid.uuid4()) if id is None else checked(id))
    request.plan.CopyFrom(plan_message(plan))
    request.view.CopyFrom(ALL_OUTPUTS)
    traceparent, tracestate = trace_fields()
    if traceparent:
        request.traceparent, request.tracestate = traceparent, tracestate
    return request


async def follow(cluster: Cluster, message: pb.Transaction, until: float) -> pb.Transaction:
    """The final state; or, at `until`, the latest."""
    while message.state not in FINAL_STATES and monotonic() < until:
        request = rpc.GetRequest(id=message.id, view=ALL_OUTPUTS)
        try:
            message = await cluster.call("Get", request, until)
        except (Overloaded, Unavailable) as error:
            raise Unavailable(
                f"Transaction {message.id!r} is saved and goes on, but its result did not arrive. "
                f"Wait for that id again. {error}",
                error.reason,
            ) from None
    return message


async def call_and_follow(
    cluster: Cluster, method: str, request: Any, timeout: timedelta | None
) -> pb.Transaction:
    until = end_of(timeout)
    return await follow(cluster, await cluster.call(method, request, until), until)


def require_finished(message: pb.Transaction) -> Transaction:
    if message.state not in FINAL_STATES:
        raise StillRunning(Transaction(message))
    return Transaction(message)
