"""The contract's calls, apart from gRPC, so that the dashboard and tests share them."""

import asyncio
import builtins
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any, TypeVar

from google.protobuf.duration_pb2 import Duration

from amends._shared.limits import MAX_BATCH_ITEMS, MAX_STEPS
from amends.v1 import coordinator_pb2 as api
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.api.access import Principal
from amends_coordinator.api.starts import BatchResults
from amends_coordinator.core import checks, requests
from amends_coordinator.core.errors import Reason, Rejected
from amends_coordinator.core.machine import Transaction
from amends_coordinator.core.steps import Step
from amends_coordinator.core.times import milliseconds, timestamp
from amends_coordinator.runtime.node import Node
from amends_coordinator.runtime.waiters import Condition, Result, Waiter, at_once, is_finished
from amends_coordinator.store import cluster, listing

T = TypeVar("T")
Deliver = Callable[[Result], None]
# Takes a call's request, and gives the waiter that will deliver its result.
Begin = Callable[[Any, Principal, Deliver], Waiter]
Change = Callable[[Transaction, int], None]
_NO_WAIT = Duration()
_NO_OUTPUTS = pb.View(max_output_bytes=0)


class Service:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._desk = node.desk
        self._waiters = node.driver.waiters
        self._clock = node.driver.clock

    async def start(self, request: api.StartRequest, who: Principal) -> api.StartResponse:
        if refusal := self._desk.shed(request):
            raise Rejected(refusal.reason, str(refusal))
        return api.StartResponse(transaction=await self._answer(self._begin_start, request, who))

    def start_batch(
        self, request: api.StartBatchRequest, who: Principal
    ) -> AsyncIterator[api.StartBatchResponse]:
        return self._answer_batch(api.StartBatchResponse, "results", who, request.starts)

    def exchange(
        self, request: api.ExchangeRequest, who: Principal, first_index: int
    ) -> AsyncIterator[api.ExchangeResponse]:
        """One of a call's batches."""
        others: builtins.list[tuple[Begin, Any]] = [
            (self._begin_extend, each) for each in request.extends
        ]
        others += [(self._begin_commit, each) for each in request.commits]
        return self._answer_batch(
            api.ExchangeResponse, "replies", who, request.starts, others, first_index
        )

    async def get(self, request: api.GetRequest, who: Principal) -> api.GetResponse:
        return api.GetResponse(
            transaction=await self._ask(request.id, who, request.view, request.wait)
        )

    async def watch(
        self, request: api.WatchRequest, who: Principal
    ) -> AsyncIterator[api.WatchResponse]:
        last = await self._ask(request.id, who, request.view)
        yield api.WatchResponse(transaction=last)
        while not last.HasField("finish_time"):
            answer = _Answer()
            waiter = Waiter(
                request.id, request.view, partial(_is_after, last.version), answer.deliver
            )
            self._desk.submit(waiter)
            last = await self._outcome(waiter, answer)
            yield api.WatchResponse(transaction=last)

    async def list(self, request: api.ListRequest, who: Principal) -> api.ListResponse:
        return await self._node.queries.run(listing.list_transactions, self._node.log, request)

    async def extend(self, request: api.ExtendRequest, who: Principal) -> api.ExtendResponse:
        return api.ExtendResponse(transaction=await self._answer(self._begin_extend, request, who))

    async def commit(self, request: api.CommitRequest, who: Principal) -> api.CommitResponse:
        return api.CommitResponse(transaction=await self._answer(self._begin_commit, request, who))

    async def abort(self, request: api.AbortRequest, who: Principal) -> api.AbortResponse:
        begin = partial(self._begin_deciding, requests.abort)
        return api.AbortResponse(transaction=await self._answer(begin, request, who))

    async def wake(self, request: api.WakeRequest, who: Principal) -> api.WakeResponse:
        await self._ask(
            request.id, who, _NO_OUTPUTS, change=lambda tx, _: requests.wake(tx, request.step)
        )
        return api.WakeResponse()

    async def summarize_stuck(
        self, request: api.SummarizeStuckRequest, who: Principal
    ) -> api.SummarizeStuckResponse:
        return await self._node.queries.run(listing.summarize_stuck, self._node.log, request.filter)

    async def list_participants(
        self, request: api.ListParticipantsRequest, who: Principal
    ) -> api.ListParticipantsResponse:
        statuses = map(self._participant_status, sorted(self._desk.participants))
        return api.ListParticipantsResponse(participants=statuses)

    async def retry(self, request: api.RetryRequest, who: Principal) -> api.RetryResponse:
        who.require_operator("Retrying")

        def change(tx: Transaction, now: int) -> None:
            requests.retry(tx, who.sign(request.audit), now)

        return api.RetryResponse(
            transaction=await self._ask(request.id, who, request.view, change=change)
        )

    async def resolve(self, request: api.ResolveRequest, who: Principal) -> api.ResolveResponse:
        who.require_operator("Resolving")
        request.audit.CopyFrom(who.sign(request.audit))
        result = await self._ask(
            request.id, who, request.view, change=lambda tx, now: requests.resolve(tx, request, now)
        )
        return api.ResolveResponse(transaction=result)

    async def pause(self, request: api.PauseRequest, who: Principal) -> api.PauseResponse:
        return api.PauseResponse(participant=await self._set_paused(request, who, paused=True))

    async def resume(self, request: api.ResumeRequest, who: Principal) -> api.ResumeResponse:
        return api.ResumeResponse(participant=await self._set_paused(request, who, paused=False))

    async def _answer(self, begin: Begin, request: Any, who: Principal) -> pb.Transaction:
        answer = _Answer()
        return await self._outcome(begin(request, who, answer.deliver), answer)

    async def _answer_batch(
        self,
        response_type: Callable[[], T],
        field: str,
        who: Principal,
        starts: Sequence[api.StartRequest],
        others: Sequence[tuple[Begin, Any]] = (),
        first_index: int = 0,
    ) -> AsyncIterator[T]:
        count = len(starts) + len(others)
        if count > MAX_BATCH_ITEMS:
            raise Rejected(Reason.INVALID_REQUEST, f"A batch has at most {MAX_BATCH_ITEMS} calls.")
        results, waiters, refusals = BatchResults(count), [], {}
        begin_start = self._begin_start
        calls = chain(zip(repeat(begin_start), starts), others)
        try:
            for index, (begin, request) in enumerate(calls, first_index):
                if begin is begin_start and (refusal := self._desk.shed(request)):
                    refusals[index] = refusal
                    continue
                try:
                    waiters.append(begin(request, who, partial(results.add, index)))
                except Rejected as rejection:
                    results.add(index, rejection)
            if 0 < len(refusals) == count:
                # A result for each would take a flooded node more time than its real work.
                raise Rejected(refusals[first_index].reason, str(refusals[first_index]))
            for index, refusal in refusals.items():
                results.add(index, refusal)
            while results.remaining:
                response = response_type()
                await results.take(getattr(response, field))
                yield response
        finally:
            for waiter in waiters:
                self._waiters.remove(waiter)

    def _begin_start(self, request: api.StartRequest, who: Principal, deliver: Deliver) -> Waiter:
        waiter = self._waiter(request.id, who, request.view, request.wait, deliver)
        self._desk.start(waiter, request.plan, request.traceparent, request.tracestate)
        return waiter

    def _begin_extend(self, request: api.ExtendRequest, who: Principal, deliver: Deliver) -> Waiter:
        if len(request.steps) > MAX_STEPS:
            raise Rejected(Reason.INVALID_PLAN, f"A plan has at most {MAX_STEPS:,} steps.")
        names = [Step(0, spec).name for spec in request.steps]
        waiter = self._waiter(request.id, who, request.view, request.wait, deliver)
        waiter.change = lambda tx, now: requests.extend(
            tx, request.steps, self._desk.participants, now
        )
        waiter.only = names
        if waiter.until is is_finished:
            waiter.until, waiter.is_urgent = _have_settled(names), True
        self._desk.submit(waiter)
        return waiter

    def _begin_commit(self, request: api.CommitRequest, who: Principal, deliver: Deliver) -> Waiter:
        return self._begin_deciding(requests.commit, request, who, deliver)

    def _begin_deciding(
        self,
        decide: Callable[..., None],
        request: api.CommitRequest | api.AbortRequest,
        who: Principal,
        deliver: Deliver,
    ) -> Waiter:
        if request.override_restored:
            who.require_operator("Deciding a restored transaction")
        waiter = self._waiter(request.id, who, request.view, request.wait, deliver)
        waiter.change = lambda tx, now: decide(
            tx, who.sign(request.audit), now, override_restored=request.override_restored
        )
        self._desk.submit(waiter)
        return waiter

    def _waiter(
        self,
        transaction_id: str,
        who: Principal,
        view: pb.View,
        wait: Duration,
        deliver: Deliver,
    ) -> Waiter:
        if view.include_payloads:
            who.require_operator("Reading payloads")
        if (wait_ms := milliseconds(wait)) <= 0:
            return Waiter(transaction_id, view, at_once, deliver)
        return Waiter(transaction_id, view, is_finished, deliver, self._clock() + wait_ms)

    async def _ask(
        self,
        transaction_id: str,
        who: Principal,
        view: pb.View,
        wait: Duration = _NO_WAIT,
        change: Change | None = None,
    ) -> pb.Transaction:
        answer = _Answer()
        waiter = self._waiter(transaction_id, who, view, wait, answer.deliver)
        waiter.change = change
        self._desk.submit(waiter)
        return await self._outcome(waiter, answer)

    async def _outcome(self, waiter: Waiter, answer: "_Answer") -> pb.Transaction:
        try:
            result = await answer.future
        finally:
            self._waiters.remove(waiter)
        if isinstance(result, Rejected):
            # A fresh one, since several calls can be given the same.
            raise Rejected(result.reason, str(result))
        return pb.Transaction.FromString(result)

    async def _set_paused(
        self, request: api.PauseRequest | api.ResumeRequest, who: Principal, *, paused: bool
    ) -> api.ParticipantStatus:
        who.require_operator("Pausing" if paused else "Resuming")
        checks.check_participant(request.participant, self._desk.participants)
        audit = who.sign(request.audit)
        pause = cluster.Pause(request.participant, paused, audit.actor, audit.note, self._clock())
        await self._node.queries.run(cluster.write_pause, self._node.log, pause)
        await self._node.read_pauses()
        return self._participant_status(request.participant)

    def _participant_status(self, name: str) -> api.ParticipantStatus:
        link = self._node.driver.link(name)
        status = api.ParticipantStatus(
            name=name,
            reachable=link.is_reachable,
            commands_in_flight=link.in_flight,
            commands_queued=len(link.queue),
        )
        if pause := link.pause:
            status.paused = pause.paused
            status.audit.actor, status.audit.note = pause.actor, pause.note
            status.audit_time.CopyFrom(timestamp(pause.changed_ms))
        return status


class _Answer:
    def __init__(self) -> None:
        self.future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()

    def deliver(self, result: Result) -> None:
        # The call may have been cancelled, and its task not yet have run.
        if not self.future.done():
            self.future.set_result(result)


def _is_after(version: int, tx: Transaction) -> bool:
    return tx.version + tx.saving > version


def _have_settled(names: list[str]) -> Condition:
    def condition(tx: Transaction) -> bool:
        if tx.failure:
            return True
        # From the end, where the unsettled ones usually are.
        for name in reversed(names):
            step = tx.graph.by_name.get(name)
            if step is None or (
                step.kind == pb.STEP_KIND_COMPENSABLE and step.state == pb.STEP_STATE_NOT_STARTED
            ):
                return False
        return True

    return condition
