"""Retries every stuck transaction that matches a filter, in the background and at a steady rate."""

import asyncio
from dataclasses import dataclass

from amends.v1 import coordinator_pb2 as api
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.api.access import Principal
from amends_coordinator.api.service import Service
from amends_coordinator.core.errors import Reason, Rejected
from amends_coordinator.runtime.tasks import Tasks

PER_SECOND = 100
_AT_ONCE = 20
_SHOWN_SECONDS = 60
_NO_OUTPUTS = pb.View(max_output_bytes=0)


@dataclass
class Progress:
    total: int
    retried: int = 0
    is_running: bool = True
    # Why it ended early.
    problem: str = ""


class BulkRetry:
    """One at a time, so that a mended participant gets no more than the rate."""

    def __init__(self, service: Service, tasks: Tasks) -> None:
        self._service = service
        self._tasks = tasks
        self.progress: Progress | None = None

    async def start(self, wanted: api.Filter, audit: api.Audit, who: Principal) -> None:
        who.require_operator("Retrying")
        summary = await self._service.summarize_stuck(api.SummarizeStuckRequest(filter=wanted), who)
        if self.progress and self.progress.is_running:
            raise Rejected(
                Reason.OVERLOADED, "Stuck transactions are being retried. Wait, or stop that first."
            )
        self.progress = Progress(summary.total)
        self._tasks.spawn(self._run(self.progress, wanted, audit, who))

    def stop(self, who: Principal) -> None:
        who.require_operator("Stopping a retry")
        if self.progress and self.progress.is_running:
            self.progress.problem = "An operator stopped it."

    async def _run(
        self, progress: Progress, wanted: api.Filter, audit: api.Audit, who: Principal
    ) -> None:
        async def retry(id: str) -> None:
            try:
                request = api.RetryRequest(id=id, audit=audit, view=_NO_OUTPUTS)
                await self._service.retry(request, who)
                progress.retried += 1
            except Rejected as rejection:
                progress.problem = str(rejection)

        request = api.ListRequest(filter=wanted, page_size=_AT_ONCE)
        while not progress.problem:
            try:
                page = await self._service.list(request, who)
            except Rejected as rejection:
                progress.problem = str(rejection)
                break
            pace = asyncio.sleep(len(page.transactions) / PER_SECOND)
            await asyncio.gather(pace, *(retry(each.id) for each in page.transactions))
            request.page_token = page.next_page_token
            if not request.page_token:
                break
        progress.is_running = False
        await asyncio.sleep(_SHOWN_SECONDS)
        if self.progress is progress:
            self.progress = None
