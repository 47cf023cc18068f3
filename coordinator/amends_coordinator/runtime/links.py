"""The queue of commands for one participant. Each has its own, so a slow one starves no other."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import grpc
from opentelemetry.trace import Span

from amends._shared.batching import Line, take_batch
from amends._shared.limits import MAX_BATCH_ITEMS
from amends._shared.telemetry import trace_fields
from amends._shared.text import one_line
from amends.v1 import participant_pb2 as wire
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core import answers
from amends_coordinator.core.attempts import Attempt
from amends_coordinator.core.commands import command_bytes, stamp, write_command
from amends_coordinator.core.words import PHASES
from amends_coordinator.runtime.backlog import Backlog
from amends_coordinator.runtime.channel import Channel
from amends_coordinator.runtime.holds import Hold
from amends_coordinator.runtime.listener import Listener
from amends_coordinator.runtime.tasks import Tasks
from amends_coordinator.runtime.tracing import Tracing, end_attempt
from amends_coordinator.runtime.turns import line_up
from amends_coordinator.settings import ParticipantSettings
from amends_coordinator.store.cluster import Pause

logger = logging.getLogger("amends")

# With this many queued, starts that need the participant are refused. At twice as many, the
# commands of transactions that have begun wait in the log.
FULL_QUEUE = 2048
# So that a participant which dies at each command is not sent them in a tight loop.
_RECONNECT_PAUSE_SECONDS = 0.1
# Calls on a channel that the configuration has replaced get this long to end.
_OLD_CHANNEL_SECONDS = 60.0
_WORTH_SENDING_FIRST = 64
# Of the event loop: one begins the call, and in the next gRPC sends it.
_TURNS_TO_SEND = 2

Job = tuple[Hold, Attempt]


@dataclass
class Surroundings:
    clock: Callable[[], int]
    tasks: Tasks
    tracing: Tracing
    listener: Listener
    holds: Mapping[str, Hold]
    # Called after anything happens to a transaction.
    drive: Callable[[Hold, int], None]


class Link:
    def __init__(self, name: str, around: Surroundings) -> None:
        """Until it is configured, it stands for a participant that this node does not know."""
        self.name = name
        self.settings: ParticipantSettings | None = None
        self.token: str | None = None
        self.channel: Channel | None = None
        self.pause: Pause | None = None
        # Why it cannot be reached, or nothing.
        self.outage = f"The participant {name!r} is not in this node's configuration."
        self.queue: Line[Job] = Line()
        self.in_flight = 0
        # Transactions in memory that wait for it to be usable.
        self.blocked: dict[Hold, None] = {}
        self._around = around
        self._loop = asyncio.get_running_loop()
        self._is_flush_due = False
        self._is_held = False
        self._backlog = Backlog()
        self._gathering: asyncio.TimerHandle | None = None
        self._can_batch = True
        self._limit = 0
        self._reconnecting: asyncio.Task[None] | None = None

    def configure(self, settings: ParticipantSettings) -> None:
        old, self.channel = self.channel, Channel(settings, self._around.tasks)
        self.settings, self._limit = settings, settings.max_in_flight
        self.token = settings.read_token()
        self.outage, self._can_batch = "", True
        if self._reconnecting:
            self._reconnecting.cancel()
        if old:
            self._around.tasks.spawn(old.close(_OLD_CHANNEL_SECONDS))

    @property
    def room(self) -> int:
        """How many waiting transactions it could take on now."""
        if self.outage or (self.pause and self.pause.paused):
            return 0
        return max(FULL_QUEUE // 2 - len(self.queue), 0)

    @property
    def is_reachable(self) -> bool:
        return not self.outage and self.channel is not None and not self.channel.is_failing

    @property
    def patience_ms(self) -> int:
        """How long the saves of its transactions may wait for company."""
        return self._backlog.wait_ms if self.in_flight else 0

    def send(self, hold: Hold, attempt: Attempt, now: int) -> None:
        if self._is_held_up(hold, attempt, now):
            return
        if len(self.queue) >= 2 * FULL_QUEUE:
            self._defer(hold, attempt, pb.WAIT_REASON_BUSY, f"{self.name!r} is busy.", now)
            return
        self.queue.join((hold, attempt), hold.tx.is_under_way)
        self._flush_soon()

    def release_blocked(self, now: int) -> None:
        while self.blocked and self.room:
            hold = next(iter(self.blocked))
            del self.blocked[hold]
            if hold.is_live and not hold.is_parking:
                answers.unblock(hold.tx, self.name)
                self._around.drive(hold, now)

    def hold_back(self, is_held: bool) -> None:
        self._is_held = is_held
        self._flush_soon()

    def stop_sending(self, now: int) -> None:
        self._limit = 0
        while self.queue:
            hold, attempt = self.queue.popleft()
            answers.withdraw(attempt, now)
            self._around.drive(hold, now)

    def _is_held_up(self, hold: Hold, attempt: Attempt, now: int) -> bool:
        if (pause := self.pause) and pause.paused:
            detail = f"{self.name!r} was paused by {pause.actor or 'an operator'}. {pause.note}"
            self._defer(hold, attempt, pb.WAIT_REASON_PAUSED, detail.strip(), now)
        elif self.outage:
            self._defer(hold, attempt, pb.WAIT_REASON_UNREACHABLE, self.outage, now)
        else:
            return False
        return True

    def _defer(
        self, hold: Hold, attempt: Attempt, reason: pb.WaitReason.ValueType, detail: str, now: int
    ) -> None:
        answers.defer(attempt, reason, detail, now)
        if hold.is_live:
            self.blocked[hold] = None

    def _flush_soon(self) -> None:
        if self._is_flush_due:
            return
        # Once it has less in hand than could go to it, it might run dry.
        is_well_fed = self.in_flight > min(len(self.queue), self._limit - self.in_flight)
        if not (is_well_fed and self._backlog.wait_ms):
            self._is_flush_due = True
            self._loop.call_soon(self._flush)
        elif not self._gathering:
            self._gathering = self._loop.call_later(self._backlog.wait_ms / 1000, self._flush)

    def _flush(self) -> None:
        self._is_flush_due = False
        if self._gathering:
            self._gathering.cancel()
            self._gathering = None
        if self._is_held:
            return
        now = self._around.clock()
        while self.queue and self.channel and (free := self._limit - self.in_flight) > 0:
            most = min(free, MAX_BATCH_ITEMS) if self._can_batch else 1
            # A call has one deadline, so only commands with the same timeout can share it.
            by_timeout: dict[int, list[Job]] = {}
            for job in take_batch(self.queue, _size, most):
                hold, attempt = job
                if not (hold.is_live and stamp(attempt, now)):
                    answers.withdraw(attempt, now)
                elif not self._is_held_up(hold, attempt, now):
                    by_timeout.setdefault(attempt.timeout_ms, []).append(job)
                    continue
                self._around.drive(hold, now)
            for timeout_ms, jobs in by_timeout.items():
                self.in_flight += len(jobs)
                self._around.tasks.spawn(self._call(self.channel, jobs, timeout_ms))

    def _request(self, jobs: list[Job]) -> tuple[wire.BatchRequest, dict[int, Span]]:
        request, spans = wire.BatchRequest(), {}
        add = request.commands.add
        for index, (hold, attempt) in enumerate(jobs):
            if hold.span and (span := self._around.tracing.begin_attempt(hold, attempt)):
                spans[index] = span
                write_command(attempt, add(), *trace_fields(span))
            elif traceparent := hold.tx.traceparent:
                write_command(attempt, add(), traceparent, hold.tx.origin.tracestate)
            else:
                write_command(attempt, add())
        return request, spans

    async def _call(self, channel: Channel, jobs: list[Job], timeout_ms: int) -> None:
        around = self._around
        request, spans = self._request(jobs)
        kinds = [PHASES[attempt.phase] for _, attempt in jobs]
        waiting = dict(enumerate(jobs))
        error = wire.Error(code="no_answer", message="The batch ended with no answer for it.")
        status = grpc.StatusCode.OK
        try:
            async for replies in channel.send(request, kinds, timeout_ms / 1000):
                now = around.clock()
                if replies:
                    # The last, since those that continue a transaction pass the queue.
                    self._backlog.observe(jobs[replies[-1][0]][1], now)
                landed = [
                    (at, reply, job) for at, reply in replies if (job := waiting.pop(at, None))
                ]
                self.in_flight -= len(landed)
                if not self.in_flight and len(self.queue) >= len(landed) >= _WORTH_SENDING_FIRST:
                    now = await self._send_first()
                for index, response, (hold, attempt) in landed:
                    outcome = self._landed(attempt, response, spans.pop(index, None), now)
                    if outcome == "retry_later":
                        line_up(around.holds, hold, attempt.activity, response.retry_later)
                    answers.answer(attempt, response, now)
                    around.drive(hold, now)
                if self.queue:
                    self._flush_soon()
        except grpc.aio.UsageError:
            error.message = "The participant's address changed."
        except grpc.aio.AioRpcError as failure:
            status, error = failure.code(), self._explain(failure, timeout_ms)
        except asyncio.CancelledError:
            # Closing a channel cancels its calls, and so does the node when it stops.
            if channel is self.channel:
                for span in spans.values():
                    span.end()
                raise
        if waiting:
            self._fail(waiting, spans, status, error, is_batch=len(jobs) > 1)

    async def _send_first(self) -> int:
        """So that the participant has work while its last answers are taken in. Gives the time."""
        self._flush()
        for _ in range(_TURNS_TO_SEND):
            await asyncio.sleep(0)
        return self._around.clock()

    def _landed(
        self, attempt: Attempt, response: answers.Response, span: Span | None, now: int
    ) -> str:
        outcome = response.WhichOneof("outcome") or "error"
        self._around.listener.attempt_ended(attempt, outcome, now)
        if span:
            end_attempt(span, response)
        return outcome

    def _fail(
        self,
        waiting: dict[int, Job],
        spans: dict[int, Span],
        status: grpc.StatusCode,
        error: wire.Error,
        *,
        is_batch: bool,
    ) -> None:
        now, response = self._around.clock(), wire.ExecuteResponse(error=error)
        lacks_batch = is_batch and status == grpc.StatusCode.UNIMPLEMENTED
        self._can_batch &= not lacks_batch
        channel = self.channel
        is_down = status == grpc.StatusCode.UNAVAILABLE and channel and not channel.is_connected
        if is_down and channel and not self.outage:
            self.outage = one_line(f"unreachable: {error.message}")
            logger.warning("Participant %r is unreachable: %s", self.name, error.message)
            self._reconnecting = self._around.tasks.spawn(self._reconnect(channel))
        self.in_flight -= len(waiting)
        for index, (hold, attempt) in waiting.items():
            if lacks_batch:
                # Nothing ran, so it was no attempt, and its span is never ended.
                answers.withdraw(attempt, now)
            else:
                self._landed(attempt, response, spans.get(index), now)
                if is_down:
                    self._defer(hold, attempt, pb.WAIT_REASON_UNREACHABLE, self.outage, now)
                else:
                    answers.answer(attempt, response, now)
            self._around.drive(hold, now)
        self._flush_soon()

    def _explain(self, failure: grpc.aio.AioRpcError, timeout_ms: int) -> wire.Error:
        status = failure.code()
        where = f"{self.name!r} at {self.settings.address if self.settings else '?'}"
        if status == grpc.StatusCode.DEADLINE_EXCEEDED:
            message = f"{where} gave no answer within {timeout_ms / 1000:g} s."
        elif status == grpc.StatusCode.UNIMPLEMENTED:
            message = f"{where} is not an Amends participant. Check its address."
        elif status == grpc.StatusCode.UNAVAILABLE:
            message = f"Is {where} running? {failure.details()}"
        else:
            message = f"{where} answered: {failure.details()}"
        return wire.Error(code=status.name.lower(), message=one_line(message))

    async def _reconnect(self, channel: Channel) -> None:
        await asyncio.sleep(_RECONNECT_PAUSE_SECONDS)
        await channel.connect()
        logger.info("Participant %r is reachable again.", self.name)
        # What came back may be another release.
        self.outage, self._can_batch = "", True
        self.release_blocked(self._around.clock())


def _size(job: Job) -> int:
    return command_bytes(job[1])
