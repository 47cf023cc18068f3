"""One transaction on the real core, with its log in memory and a clock of its own."""

import math
import uuid
from collections.abc import Collection
from dataclasses import dataclass

from amends.client import Transaction as Result
from amends.client._calls import ALL_OUTPUTS
from amends.participant import Phase
from amends.participant.replies import Request, Response
from amends.v1 import participant_pb2 as wire
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core import answers, commands, records, requests, timers, views
from amends_coordinator.core.attempts import Attempt
from amends_coordinator.core.policy import Policy
from amends_coordinator.core.times import LONGEST_MS, milliseconds
from amends_coordinator.runtime.node import wall_clock
from amends_coordinator.testing.sweeping.faults import Point

_POLICY = Policy(chance=lambda: 0.0)
# From then on each wait is twice as long, so a deadline of years is a few dozen commands away.
_WAITS_AS_ASKED = 5


@dataclass(eq=False)
class Message:
    """A command on its way."""

    point: Point
    request: Request
    # None where nobody waits for the answer.
    attempt: Attempt | None


class Coordinator:
    """It saves only where it must, so a crash loses all the progress that a real one could."""

    def __init__(self, number: int, plan: pb.Plan, participants: Collection[str]) -> None:
        self.number = number
        self._now = wall_clock()
        # New keys for each run, since a reset need not clear the records of the last.
        uid = uuid.uuid4().hex
        self.tx = requests.start(f"sweep-{number + 1}", uid, plan, participants, _POLICY, self._now)
        self._parts = b""

    @property
    def is_retrying(self) -> bool:
        return any(a.due_ms and a.reason == pb.WAIT_REASON_ERROR for a in self.tx.active.values())

    def keys_at(self, participant: str) -> list[str]:
        steps = [step for step in self.tx.graph.steps if step.participant == participant]
        return [commands.step_key(self.tx.uid, step.index) for step in steps]

    def send(self) -> list[Message]:
        """Save what must be saved, and give the commands that are due."""
        messages = []
        while self.tx.needs_save or self.tx.ready:
            if self.tx.needs_save:
                self._save()
            for attempt in commands.take_attempts(self.tx, self._now):
                commands.stamp(attempt, self._now)
                messages.append(self._message(attempt))
        return messages

    def hear(self, message: Message, response: Response) -> None:
        attempt = message.attempt
        if attempt is None or attempt.tx is not self.tx:
            return
        outcome = response.WhichOneof("outcome")
        if outcome in ("pending", "retry_later"):
            body = getattr(response, outcome)
            delay = body.check_after if outcome == "pending" else body.delay
            # Whole seconds, since the wait for a lock has jitter, and a story must repeat.
            asked_ms = max(math.ceil(milliseconds(delay) / 1000), 1) * 1000
            doublings = max(attempt.activity.waits - _WAITS_AS_ASKED, 0)
            delay.FromMilliseconds(min(asked_ms << doublings, LONGEST_MS))
        answers.answer(attempt, response, self._now)

    def time_out(self, message: Message) -> None:
        error = wire.Error(code="deadline_exceeded", message="No answer came.")
        self.hear(message, wire.ExecuteResponse(error=error))

    def pass_deadline(self) -> None:
        self._move_to(self.tx.deadline_ms)

    def wait(self) -> None:
        self._move_to(timers.next_tick_ms(self.tx))

    def crash(self) -> None:
        self.tx = records.take_over(self._record, _POLICY, self._now)

    def result(self) -> Result:
        return Result(views.describe(records.read(self._record, _POLICY), ALL_OUTPUTS))

    def _move_to(self, time_ms: int) -> None:
        self._now = max(self._now, time_ms)
        timers.tick(self.tx, self._now)

    def _save(self) -> None:
        save = records.begin_save(self.tx, "sweep", self._now)
        self._parts += save.part or b""
        self._record = records.Record(save.row, self._parts + save.row.tail)
        records.saved(self.tx, save)

    def _message(self, attempt: Attempt) -> Message:
        envelope = wire.BatchCommand()
        commands.write_command(attempt, envelope)
        phase = Phase(envelope.WhichOneof("request") or "")
        request = getattr(envelope, phase)
        # However late it is, it then meets the record instead of being turned away at the door.
        request.command.ClearField("expire_time")
        return Message(Point(self.number, phase, request.command.step), request, attempt)
