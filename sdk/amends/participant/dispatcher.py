"""Queues commands, and runs each as soon as a worker of its kind is free."""

import asyncio
import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from amends._shared.batching import Line
from amends._shared.limits import MAX_BATCH_ITEMS
from amends.participant.chain import Chain
from amends.participant.errors import CommandError, SetupError, describe
from amends.participant.handling import Handling
from amends.participant.job import Caller, Job
from amends.participant.outcomes import RetryLater
from amends.participant.record import Phase, Record
from amends.participant.replies import Request, Response
from amends.participant.runner import Runner
from amends.participant.spans import Spans, end_span

_log = logging.getLogger("amends.participant")

# Commands past this many in the queues are answered "retry later".
MAX_QUEUED = 8192
MAX_EXTERNAL_ATTEMPTS = MAX_BATCH_ITEMS
_MAX_SHARING = 64


class _Lane:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.queue: Line[Job] = Line()
        self.workers = 0

    def take(self) -> Job | None:
        try:
            return self.queue.popleft()
        except IndexError:
            return None

    def take_if_full(self) -> Job | None:
        """Only a job that no other worker is on its way to."""
        return self.take() if self.workers == self.limit else None


class _OneAnswer:
    def __init__(self) -> None:
        self.future: Future[Response] = Future()

    @property
    def has_left(self) -> bool:
        return self.future.cancelled()

    def answer(self, job: Job, response: Response) -> None:
        if self.future.set_running_or_notify_cancel():
            self.future.set_result(response)


class Dispatcher:
    def __init__(self, handling: Handling) -> None:
        settings = handling.settings
        self.name = settings.name
        self.scheduler = handling.scheduler
        self._handling = handling
        self._runner = Runner(handling)
        self._spans = Spans(settings.name, settings.tracer_provider)
        self._process = os.getpid()
        # Apart, so that slow calls to the outside never hold up steps that need only the database.
        self._transactional = _Lane(1 if handling.database.kind == "sqlite" else settings.workers)
        self._external = _Lane(MAX_EXTERNAL_ATTEMPTS)
        self._lock = threading.Lock()
        self._all_ended = threading.Condition(self._lock)

    def submit(self, jobs: Sequence[Job], caller: Caller, *, may_block: bool = False) -> None:
        """With `may_block`, a lone job runs on this thread, which saves two thread switches."""
        if os.getpid() != self._process:
            raise SetupError(
                f"The participant {self.name!r} was already running when this process forked. "
                "Start it after the fork, such as in gunicorn's post_worker_init hook."
            )
        is_traced = self._spans.is_on()
        room = MAX_QUEUED - len(self._transactional.queue) - len(self._external.queue)
        transactional: list[Job] = []
        external: list[Job] = []
        for job in jobs:
            job.caller = caller
            action = job.action = self._handling.actions.get(job.command.action)
            if is_traced or job.command.traceparent:
                job.span = self._spans.start(job)
            try:
                job.check(self.name)
                if action is None and job.phase is not Phase.COMPENSATE:
                    self._handling.action_of(job)
                if (room := room - 1) < 0:
                    raise RetryLater("The participant is overloaded.")
            except (CommandError, RetryLater) as error:
                self._answer(job, self._runner.failure(job, error))
            else:
                (external if action and action.is_external else transactional).append(job)
        may_block = may_block and len(jobs) == 1 and not self.scheduler.is_async
        for lane, queued in ((self._transactional, transactional), (self._external, external)):
            if queued:
                self._enqueue(lane, queued, may_block)

    def load(self) -> int:
        """How many commands are running or queued."""
        first, second = self._transactional, self._external
        return first.workers + len(first.queue) + second.workers + len(second.queue)

    def handle(self, request: Request) -> Response:
        self._check_may_block()
        caller = _OneAnswer()
        self.submit([Job(request)], caller, may_block=True)
        return caller.future.result()

    async def handle_async(self, request: Request) -> Response:
        self.scheduler.adopt_running_loop()
        caller = _OneAnswer()
        self.submit([Job(request)], caller)
        return await asyncio.wrap_future(caller.future)

    def forget(self, keys: Sequence[str]) -> Future[None]:
        return self.scheduler.start(partial(self._runner.forget, keys))

    def record(self, key: str) -> Record | None:
        def read() -> Record | None:
            with self._handling.database.transaction() as connection:
                return self._handling.store.find(connection, key).record

        self._check_may_block()
        return self.scheduler.start(read).result()

    def close(self, grace_seconds: float) -> None:
        """Wait that long for commands that are running, then give back threads and connections."""
        database, scheduler = self._handling.database, self.scheduler
        self._check_may_block()
        with self._lock:
            lanes = (self._transactional, self._external)
            self._all_ended.wait_for(lambda: not any(x.workers for x in lanes), grace_seconds)
        scheduler.closing.set()
        # Connections that were opened on our own loop are of no use to any other.
        if database.owns_engine or (database.is_async and scheduler.has_own_loop):
            scheduler.start(database.sync_engine.dispose).result()
        scheduler.close()

    def _check_may_block(self) -> None:
        if self.scheduler.is_on_loop():
            raise SetupError(
                "This call would block the event loop that the participant runs on. "
                "Use handle_async(), or call it through asyncio.to_thread()."
            )

    def _enqueue(self, lane: _Lane, jobs: list[Job], may_block: bool) -> None:
        with self._lock:
            new_workers = min(len(jobs), lane.limit - lane.workers)
            lane.workers += new_workers
            runs_here = may_block and new_workers == 1
            if not runs_here:
                for job in jobs:
                    lane.queue.join(job, job.command.continues)
        if runs_here:
            try:
                self._run(lane, jobs)
            finally:
                # Others may have queued behind this job, and our caller must not wait for them.
                if self._stays(lane):
                    self.scheduler.start(partial(self._work, lane))
            return
        for _ in range(new_workers):
            self.scheduler.start(partial(self._work, lane))

    def _stays(self, lane: _Lane) -> bool:
        """Whether there is work for a worker. If not, it no longer counts as one."""
        with self._lock:
            if lane.queue:
                return True
            lane.workers -= 1
            if not lane.workers:
                self._all_ended.notify_all()
            return False

    def _work(self, lane: _Lane) -> None:
        queue = lane.queue
        may_share = self._runner.may_share if lane is self._transactional else lambda _: False
        chain = Chain(self._handling, lane.take_if_full)
        while True:
            if (job := chain.next_job() or lane.take()) is None:
                if self._stays(lane):
                    continue
                return
            jobs = [job]
            # Only SQLite shares, and its lane has one worker, so nobody else takes from the queue.
            if may_share(jobs[0]):
                while queue and len(jobs) < _MAX_SHARING and may_share(queue[0]):
                    jobs.append(queue.popleft())
            try:
                self._run(lane, jobs, chain)
            except Exception as error:
                # Such as from a span processor. The calls time out, and the worker must go on.
                _log.error("Could not answer a command: %s", describe(error).message)

    def _run(self, lane: _Lane, jobs: list[Job], chain: Chain | None = None) -> None:
        wanted = []
        for job in jobs:
            if job.caller.has_left or self.scheduler.closing.is_set():
                later = RetryLater("The call ended before the command's turn came.")
                self._answer(job, self._runner.failure(job, later))
            else:
                wanted.append(job)
        if len(wanted) == 1:
            self._answer(wanted[0], self._runner.run(wanted[0], chain))
        elif wanted:
            responses = self._runner.run_together(wanted)
            lane.queue.extendleft(reversed(wanted[len(responses) :]))
            for job, response in zip(wanted, responses, strict=False):
                self._answer(job, response)

    def _answer(self, job: Job, response: Response) -> None:
        if job.span is not None:
            end_span(job.span, job, response)
        job.caller.answer(job, response)
