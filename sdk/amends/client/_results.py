"""A transaction, as a caller reads it. Nothing is converted until it is asked for."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self, TypeVar, overload

from google.protobuf.timestamp_pb2 import Timestamp

from amends._shared.codec import decode
from amends._shared.text import suggest
from amends.client import _enums as enums
from amends.client._enums import (
    Decision,
    EventKind,
    FailureKind,
    Mode,
    Phase,
    State,
    StepKind,
    StepState,
    WaitReason,
)
from amends.client._errors import Aborted, NoOutput, Undecided
from amends.v1 import transaction_pb2 as pb

T = TypeVar("T")

FINAL_STATES = frozenset({pb.STATE_COMMITTED, pb.STATE_ABORTED})
DONE_STATES = frozenset({pb.STEP_STATE_DONE, pb.STEP_STATE_CONFIRMING, pb.STEP_STATE_CONFIRMED})


def time_or_none(time: Timestamp) -> datetime | None:
    return time.ToDatetime(UTC) if time.seconds or time.nanos else None


@dataclass(frozen=True)
class Failure:
    """Why a transaction aborts."""

    kind: FailureKind
    # Empty where no one step is the cause.
    step: str
    # The participant's code, from its refusal or last error.
    code: str
    reason: str

    def __str__(self) -> str:
        cause = {
            FailureKind.REFUSED: f"{self.step} was refused",
            FailureKind.RETRIES_SPENT: f"{self.step} kept failing",
            FailureKind.DEADLINE: "the deadline passed",
            FailureKind.REQUESTED: "an abort was requested",
            FailureKind.TOO_LARGE: "outputs passed a size limit",
        }.get(self.kind, "it failed")
        code = f" ({self.code})" if self.code else ""
        adds_something = self.reason and self.reason.rstrip(".").lower() != cause
        return f"{cause}{code}: {self.reason}" if adds_something else f"{cause}{code}"


@dataclass(frozen=True)
class Event:
    """One entry of a transaction's history."""

    kind: EventKind
    time: datetime
    # Empty for an event of the whole transaction.
    step: str
    # The error, the refusal or the operator's note.
    detail: str
    actor: str
    phase: Phase | None
    # On an event that ends a phase: how many errors came before it.
    failed_attempts: int

    @classmethod
    def from_proto(cls, event: pb.Event) -> Self:
        return cls(
            kind=enums.EVENT_KINDS.get(event.kind, EventKind.OTHER),
            time=event.time.ToDatetime(UTC),
            step=event.step,
            detail=event.detail,
            actor=event.actor,
            phase=enums.PHASES.get(event.phase),
            failed_attempts=event.failed_attempts,
        )


@dataclass(frozen=True)
class Activity:
    """What a step that has a command under way, or one due, is doing."""

    phase: Phase
    start_time: datetime | None
    failed_attempts: int
    wait_reason: WaitReason | None
    last_error: str
    # None while a command is under way, or the participant is unreachable, busy or paused.
    next_attempt_time: datetime | None
    stuck: bool

    @classmethod
    def from_proto(cls, activity: pb.Activity) -> Self:
        return cls(
            phase=enums.PHASES[activity.phase],
            start_time=time_or_none(activity.start_time),
            failed_attempts=activity.failed_attempts,
            wait_reason=enums.WAIT_REASONS.get(activity.wait_reason),
            last_error=activity.last_error,
            next_attempt_time=time_or_none(activity.next_attempt_time),
            stuck=activity.stuck,
        )


@dataclass(frozen=True)
class StepStatus:
    name: str
    participant: str
    action: str
    kind: StepKind
    state: StepState
    label: str
    # The step was done, but its output was too large to keep.
    output_dropped: bool
    activity: Activity | None

    @classmethod
    def from_proto(cls, step: pb.StepStatus) -> Self:
        return cls(
            name=step.name,
            participant=step.participant,
            action=step.action,
            kind=enums.STEP_KINDS.get(step.kind, StepKind.COMPENSABLE),
            state=enums.STEP_STATES[step.state],
            label=step.label,
            output_dropped=step.output_dropped,
            activity=Activity.from_proto(step.activity) if step.HasField("activity") else None,
        )


class Transaction:
    """A transaction as it was last saved. It does not change: `client.get` gives a newer one."""

    __slots__ = ("_by_name", "_message", "_steps")

    def __init__(self, message: pb.Transaction) -> None:
        self._message = message
        self._by_name: dict[str, pb.StepStatus] | None = None
        self._steps: dict[str, StepStatus] | None = None

    @property
    def id(self) -> str:
        return self._message.id

    @property
    def uid(self) -> str:
        """Made by the coordinator. A step's idempotency key is "<uid>.<index>"."""
        return self._message.uid

    @property
    def name(self) -> str:
        return self._message.name

    @property
    def mode(self) -> Mode:
        return enums.MODES.get(self._message.mode, Mode.SAGA)

    @property
    def state(self) -> State:
        return enums.STATES[self._message.state]

    @property
    def decision(self) -> Decision:
        return enums.DECISIONS[self._message.decision]

    @property
    def finished(self) -> bool:
        return self._message.state in FINAL_STATES

    @property
    def committed(self) -> bool:
        """Whether the decision is to commit. Raises `Undecided` where there is none yet."""
        decision = self._message.decision
        if decision == pb.DECISION_UNDECIDED:
            raise Undecided(self)
        return decision == pb.DECISION_COMMIT

    @property
    def aborted(self) -> bool:
        """Whether the decision is to abort. Raises `Undecided` where there is none yet."""
        return not self.committed

    @property
    def failure(self) -> Failure | None:
        if not self._message.HasField("failure"):
            return None
        failure = self._message.failure
        kind = enums.FAILURE_KINDS.get(failure.kind, FailureKind.OTHER)
        return Failure(kind, failure.step, failure.code, failure.reason)

    @property
    def stuck(self) -> bool:
        return self._message.stuck

    @property
    def open(self) -> bool:
        return self._message.open

    @property
    def restored(self) -> bool:
        return self._message.restored

    @property
    def steps(self) -> dict[str, StepStatus]:
        """By name, in the plan's order."""
        if self._steps is None:
            self._steps = {step.name: StepStatus.from_proto(step) for step in self._message.steps}
        return self._steps

    @property
    def history(self) -> list[Event]:
        return [Event.from_proto(event) for event in self._message.history]

    @property
    def last_error(self) -> str:
        """The last error, or reason to wait, of the step that holds the transaction up."""
        step = self._blocker()
        return step.activity.last_error if step else ""

    @property
    def start_time(self) -> datetime:
        return self._message.start_time.ToDatetime(UTC)

    @property
    def deadline_time(self) -> datetime | None:
        return time_or_none(self._message.deadline_time)

    @property
    def finish_time(self) -> datetime | None:
        return time_or_none(self._message.finish_time)

    @property
    def trace_id(self) -> str:
        return self._message.trace_id

    @property
    def version(self) -> int:
        return self._message.version

    @overload
    def output(self, step: str, type: type[T]) -> T: ...
    @overload
    def output(self, step: str, type: Any = ...) -> Any: ...
    def output(self, step: str, type: Any = Any) -> Any:
        """A step's output, as `type`. Raises `NoOutput` where the step was not done."""
        return read_output(self._step(step), type)

    @overload
    def progress(self, step: str, type: type[T]) -> T | None: ...
    @overload
    def progress(self, step: str, type: Any = ...) -> Any: ...
    def progress(self, step: str, type: Any = Any) -> Any:
        """What a step reported with its last "pending" answer; None where it is not pending."""
        progress = self._step(step).activity.progress
        return decode(progress, type) if progress.WhichOneof("value") else None

    def raise_if_aborted(self) -> Self:
        if self._message.decision == pb.DECISION_ABORT:
            raise Aborted(self)
        return self

    def held_up_by(self) -> str:
        """A sentence on what an unfinished transaction is waiting for; or an empty string."""
        step = self._blocker()
        if step is None:
            return "It is open, and waits for a commit or an abort" if self.open else ""
        activity = Activity.from_proto(step.activity)
        if activity.wait_reason is WaitReason.RESOLVING:
            return f"{step.name} was resolved by hand, and waits for its last command to expire"
        reason = f" ({activity.wait_reason.replace('_', ' ')})" if activity.wait_reason else ""
        error = f": {activity.last_error}" if activity.last_error else ""
        return f"It waits to {activity.phase} {step.name}{reason}{error}"

    def to_proto(self) -> pb.Transaction:
        """The message behind this object; not a copy."""
        return self._message

    def __repr__(self) -> str:
        stuck = " stuck" if self.stuck else ""
        failure = f": {self.failure}" if self.failure else ""
        return f"<Transaction {self.id!r} {self.state}{stuck}{failure}>"

    def __reduce__(self) -> tuple[type[Self], tuple[pb.Transaction]]:
        return type(self), (self._message,)

    def _step(self, name: str) -> pb.StepStatus:
        if self._by_name is None:
            self._by_name = {step.name: step for step in self._message.steps}
        if name not in self._by_name:
            raise NoOutput(
                f"Transaction {self.id!r} has no step {name!r}. {suggest(name, self._by_name)}"
            )
        return self._by_name[name]

    def _blocker(self) -> pb.StepStatus | None:
        return max(
            (step for step in self._message.steps if step.HasField("activity")),
            key=lambda step: (step.activity.stuck, bool(step.activity.last_error)),
            default=None,
        )


def read_output(step: pb.StepStatus, type: Any) -> Any:
    if step.output_dropped:
        raise NoOutput(f"Step {step.name!r} was done, but its output was too large to keep.")
    if step.output_omitted:
        raise NoOutput(f"This answer leaves out the output of {step.name!r}. Use client.get().")
    if step.state not in DONE_STATES and not step.output.WhichOneof("value"):
        state = enums.STEP_STATES[step.state]
        raise NoOutput(f"Step {step.name!r} has no output: its state is {state}.")
    return decode(step.output, type)
