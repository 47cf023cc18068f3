"""One run: the plans from start to end, a command at a time, with the given faults."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from amends.participant import Phase
from amends.testing._replica import Delivery, Replica, Twist
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.testing.sweeping.coordinator import Coordinator, Message
from amends_coordinator.testing.sweeping.faults import SILENCES, Fault, Faults, Point, Trouble
from amends_coordinator.testing.sweeping.story import Story, subject, what_happened

# A command that fails this often with no fault to blame is taken to fail for ever.
_MAX_ERRORS = 3
_MAX_WAITS_AFTER_DECISION = 30
_TWISTS = {
    Trouble.REFUSED: Twist.REFUSE,
    Trouble.DIES_BEFORE_EFFECT: Twist.CRASH_BEFORE_HANDLER,
    Trouble.DIES_AFTER_EFFECT: Twist.CRASH_AFTER_HANDLER,
    Trouble.PARTICIPANT_CRASH: Twist.CRASH_AFTER_HANDLER,
}


class Broken(Exception):
    """The run shows a fault in the code under test. Its cause is that code's own exception."""


class Visit(NamedTuple):
    """What a run learnt about a point, for choosing the faults of later runs."""

    can_fail: bool
    is_external: bool
    handler_ran: bool
    # Other commands of its transaction were on their way too.
    has_company: bool


class Run:
    def __init__(
        self, plans: Sequence[pb.Plan], replicas: Mapping[str, Replica], faults: Faults
    ) -> None:
        self.faults = faults
        self.unused = set(faults)
        self.story = Story(len(plans))
        self.visits: dict[Point, Visit] = {}
        self.coordinators = [Coordinator(n, plan, replicas) for n, plan in enumerate(plans)]
        self._replicas = replicas
        self._on_the_way: list[Message] = []
        self._overtaken: list[Message] = []
        self._late: list[Message] = []
        # Plans that stand still, in the order in which they will go on.
        self._paused: list[int] = []
        self._errors: Counter[Point] = Counter()
        self._states = [pb.STATE_RUNNING for _ in plans]

    def advance(self) -> bool:
        """Play on until all have finished, or all wait for time to pass. Say whether they wait."""
        while message := self._next():
            self._deliver(message)
        if not all(coordinator.tx.finished_ms for coordinator in self.coordinators):
            return True
        for message in reversed(self._late):
            self._hand_over(message, "arrives late and ")
        self._late.clear()
        return False

    def pass_time(self) -> None:
        for coordinator in self.coordinators:
            if not coordinator.tx.finished_ms:
                coordinator.wait()

    def _next(self) -> Message | None:
        while True:
            for coordinator in self.coordinators:
                if coordinator.number not in self._paused and (message := self._take(coordinator)):
                    return message
            if not self._paused:
                return None
            del self._paused[0]

    def _take(self, coordinator: Coordinator) -> Message | None:
        number = coordinator.number
        while True:
            self._on_the_way += coordinator.send()
            self._tell_state(coordinator)
            for message in [m for m in self._on_the_way if m.point.plan == number]:
                if self._use(Trouble.PAUSED, message.point):
                    self._paused.append(number)
                    return None
                self._on_the_way.remove(message)
                if not self._use(Trouble.OVERTAKEN, message.point):
                    return message
                self.story.tell(number, f"{subject(message)} is held up on its way.")
                self._overtaken.append(message)
            for message in reversed(self._overtaken):
                if message.point.plan == number:
                    self._overtaken.remove(message)
                    return message
            if not coordinator.is_retrying:
                return None
            coordinator.wait()

    def _use(self, trouble: Trouble, point: Point) -> bool:
        """Whether that fault is to happen now. Each happens once."""
        fault = Fault(trouble, point)
        is_due = fault in self.unused
        self.unused.discard(fault)
        return is_due

    def _deliver(self, message: Message) -> None:
        point = message.point
        coordinator = self.coordinators[point.plan]
        troubles = {f.trouble for f in self.faults if f.point == point and self._use(*f)}
        twist = next((twist for trouble, twist in _TWISTS.items() if trouble in troubles), None)
        copy = replace(message, attempt=None)

        if Trouble.ARRIVES_TOO_LATE in troubles:
            self.story.tell(point.plan, f"{subject(message)} is held up on its way.")
            self._late.append(copy)
            delivery = Delivery()
        else:
            delivery = self._hand_over(message, twist=twist)
        self.visits.setdefault(point, self._visit(message, delivery))
        if Trouble.REPEATED in troubles:
            self._hand_over(copy, "arrives a second time and ")
        if Trouble.REPEATED_LATE in troubles:
            self._late.append(copy)

        if troubles & SILENCES:
            self.story.tell(point.plan, "no answer comes before the deadline.")
            coordinator.pass_deadline()
            coordinator.time_out(message)
        elif Trouble.COORDINATOR_CRASH in troubles:
            self.story.tell(point.plan, "the coordinator crashes before it hears, and restarts.")
            coordinator.crash()
        elif Trouble.REPLY_LOST in troubles:
            self.story.tell(point.plan, "the reply is lost.")
            coordinator.time_out(message)
        else:
            coordinator.hear(message, delivery.response)
            self._check_progress(coordinator, message, delivery)

    def _hand_over(self, message: Message, how: str = "", twist: Twist | None = None) -> Delivery:
        replica = self._replicas[message.request.command.participant]
        delivery = replica.deliver(message.request, twist)
        words = f"{subject(message)} {how}{what_happened(message, delivery)}."
        # The uid is new in each run, and a replay must read the same.
        uid = self.coordinators[message.point.plan].tx.uid
        self.story.tell(message.point.plan, words.replace(uid, "<uid>"))
        return delivery

    def _visit(self, message: Message, delivery: Delivery) -> Visit:
        command, point = message.request.command, message.point
        action = self._replicas[command.participant].participant.actions[command.action]
        return Visit(
            can_fail=point.phase is Phase.EXECUTE
            and command.kind in (pb.STEP_KIND_COMPENSABLE, pb.STEP_KIND_PIVOT),
            is_external=action.is_external,
            handler_ran=delivery.handler_ran,
            has_company=any(other.point.plan == point.plan for other in self._on_the_way),
        )

    def _check_progress(
        self, coordinator: Coordinator, message: Message, delivery: Delivery
    ) -> None:
        tx, point = coordinator.tx, message.point
        outcome = delivery.response.WhichOneof("outcome")
        if outcome in ("error", "conflict") and not delivery.crashed:
            self._errors[point] += 1
            gave_up = tx.failure and tx.failure.step == point.step and tx.failure.code
            is_forward = self.visits[point].can_fail
            if self._errors[point] >= _MAX_ERRORS or (gave_up and is_forward):
                end = "" if is_forward else ", so the transaction would be stuck"
                raise Broken(f"{subject(message)} keeps failing{end}.") from delivery.error
        waits = message.attempt.activity.waits if message.attempt else 0
        if waits >= _MAX_WAITS_AFTER_DECISION and not tx.can_abort:
            raise Broken(
                f"{subject(message)} never ends, so the transaction would be stuck. If it waits "
                "for an outside system, let that answer in on_wait=."
            )

    def _tell_state(self, coordinator: Coordinator) -> None:
        number, tx = coordinator.number, coordinator.tx
        state = tx.work.state
        if state == self._states[number]:
            return
        if self._states[number] == pb.STATE_RUNNING:
            commits = state in (pb.STATE_COMMITTING, pb.STATE_COMMITTED)
            is_late = tx.failure is not None and tx.failure.kind == pb.FAILURE_KIND_DEADLINE
            decision = "commit" if commits else "abort, for the deadline" if is_late else "abort"
            self.story.tell(number, f"the coordinator decides to {decision}.")
        self._states[number] = state
