"""The pages. They ask the API's service, as whoever is reading."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from amends._shared.security import is_loopback
from amends.v1 import coordinator_pb2 as api
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.api.service import Service
from amends_coordinator.cli.reports import trace_address
from amends_coordinator.core.errors import Reason, Rejected
from amends_coordinator.dashboard import forms, graph
from amends_coordinator.dashboard.actions import NOTICES
from amends_coordinator.dashboard.bulk import PER_SECOND, BulkRetry
from amends_coordinator.dashboard.rendering import link, render
from amends_coordinator.dashboard.timeline import Timeline
from amends_coordinator.dashboard.trends import WINDOWS, Trends
from amends_coordinator.runtime.node import Node
from amends_coordinator.store.census import take_census

_STEPS_A_PAGE = 100
_EVENTS_A_PAGE = 200
_HELD_UP_SHOWN = 10
_LATEST = 8
_WAKEABLE = (pb.WAIT_REASON_PENDING, pb.WAIT_REASON_RETRY_LATER)
_FOR_CALLERS = pb.View(include_graph=True, max_output_bytes=0)
_FOR_OPERATORS = pb.View(include_graph=True, include_payloads=True)
_STATUSES = {
    Reason.TRANSACTION_NOT_FOUND: 404,
    Reason.OPERATORS_ONLY: 403,
    Reason.OVERLOADED: 429,
    Reason.STOPPING: 503,
    Reason.LOG_UNAVAILABLE: 503,
}


class Pages:
    def __init__(self, node: Node, service: Service, trends: Trends, bulk: BulkRetry) -> None:
        self._node = node
        self._service = service
        self._trends = trends
        self._bulk = bulk

    async def overview(self, request: Request) -> Response:
        node, service, who = self._node, self._service, request.state.who
        window = request.query_params.get("window", "")
        window = window if window in WINDOWS else next(iter(WINDOWS))
        census = await node.queries.run(take_census, node.log)
        stuck = await service.summarize_stuck(api.SummarizeStuckRequest(), who)
        latest = await service.list(api.ListRequest(page_size=_LATEST), who)
        listed = await service.list_participants(api.ListParticipantsRequest(), who)
        trend = self._trends.over(window)
        return await _page(
            request,
            "overview.html",
            census=census,
            stuck=stuck,
            latest=latest.transactions,
            participants=listed.participants,
            trend=trend,
            tallest=max(bar.finished for bar in trend.bars),
            window=window,
            windows=WINDOWS,
            node_count=len(node.living_nodes),
            is_healthy=node.is_healthy,
            progress=self._bulk.progress,
            rate=PER_SECOND,
        )

    async def find(self, request: Request) -> Response:
        """Go straight to the transaction with that id, or else list the ids that begin so."""
        typed = request.query_params.get("q", "")
        for id in dict.fromkeys([typed, typed.strip()]):
            if id:
                first = api.ListRequest(filter=api.Filter(id_prefix=id), page_size=1)
                found = await self._service.list(first, request.state.who)
                if [each.id for each in found.transactions] == [id]:
                    return RedirectResponse(link("/transaction", id=id), 303)
        return RedirectResponse(link("/search", id=typed.strip()), 303)

    async def search(self, request: Request) -> Response:
        typed, who = forms.typed_filter(request.query_params), request.state.who
        found, stuck_total, problem, status = api.ListResponse(), 0, "", 200
        try:
            wanted = forms.filter_of(typed)
            token = request.query_params.get("page", "")
            found = await self._service.list(api.ListRequest(filter=wanted, page_token=token), who)
            if wanted.stuck:
                asked = api.SummarizeStuckRequest(filter=wanted)
                stuck_total = (await self._service.summarize_stuck(asked, who)).total
        except Rejected as rejection:
            problem, status = str(rejection), _STATUSES.get(rejection.reason, 400)
        # An age such as "2h" is another time at each request, and a page token is for one filter.
        fixed = typed if problem else forms.with_fixed_times(typed, wanted)
        return await _page(
            request,
            "search.html",
            status,
            typed=typed,
            found=found.transactions,
            next_page=found.next_page_token
            and link("/search", **fixed, page=found.next_page_token),
            stuck_total=stuck_total,
            problem=problem,
            states=forms.STATE_CHOICES,
            phases=forms.PHASE_CHOICES,
            progress=self._bulk.progress,
            rate=PER_SECOND,
        )

    async def transaction(self, request: Request) -> Response:
        query, who, settings = request.query_params, request.state.who, self._node.settings
        view = _FOR_OPERATORS if who.is_operator else _FOR_CALLERS
        got = await self._service.get(api.GetRequest(id=query.get("id", ""), view=view), who)
        tx, now = got.transaction, self._node.driver.clock()
        trace = trace_address(
            tx.trace_id, settings.trace_url, is_local=is_loopback(settings.listen)
        )

        def respond() -> Response:
            active = [step for step in tx.steps if step.HasField("activity")]
            active.sort(key=lambda step: (not step.activity.stuck, not step.activity.wait_reason))
            return render(
                request,
                "transaction.html",
                tx=tx,
                notice=NOTICES.get(query.get("notice", "")),
                trace=trace,
                active=active[:_HELD_UP_SHOWN],
                active_count=len(active),
                can_wake=any(step.activity.wait_reason in _WAKEABLE for step in active),
                drawing=graph.draw(tx.steps),
                box_size=(graph.BOX_WIDTH, graph.BOX_HEIGHT),
                timeline=Timeline(tx, now),
                steps=_Part(tx.steps, _STEPS_A_PAGE, query.get("steps", "")),
                events=_Part(tx.history, _EVENTS_A_PAGE, query.get("events", ""), from_end=True),
            )

        return await asyncio.to_thread(respond)


class _Part:
    """One page of a long list."""

    def __init__(
        self, items: Sequence[Any], size: int, asked: str, *, from_end: bool = False
    ) -> None:
        self.count = max(math.ceil(len(items) / size), 1)
        self.number = self.count if from_end else 1
        if asked.isdecimal() and len(asked) < 10:
            self.number = min(max(int(asked), 1), self.count)
        self.offset = (self.number - 1) * size
        self.items = items[self.offset : self.offset + size]


async def show_problem(request: Request, error: Exception) -> Response:
    if isinstance(error, Rejected):
        status, problem = _STATUSES.get(error.reason, 400), str(error)
    else:
        status = error.status_code if isinstance(error, HTTPException) else 500
        problem = "There is no such page."
    return render(request, "problem.html", status, problem=problem)


async def _page(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    """In a thread, so that transactions go on meanwhile."""
    return await asyncio.to_thread(render, request, template, status, **values)
