"""The contract's enums, as strings that read well in logs and JSON."""

from enum import StrEnum, auto
from typing import Any, TypeVar

from amends.v1 import coordinator_pb2
from amends.v1 import transaction_pb2 as pb


class Mode(StrEnum):
    SAGA = auto()
    TCC = auto()


class State(StrEnum):
    RUNNING = auto()
    COMMITTING = auto()
    ABORTING = auto()
    COMMITTED = auto()
    ABORTED = auto()


class Decision(StrEnum):
    UNDECIDED = auto()
    COMMIT = auto()
    ABORT = auto()


class Phase(StrEnum):
    EXECUTE = auto()
    CONFIRM = auto()
    COMPENSATE = auto()


class StepKind(StrEnum):
    COMPENSABLE = auto()
    PIVOT = auto()
    RETRIABLE = auto()
    ON_ABORT = auto()


class StepState(StrEnum):
    NOT_STARTED = auto()
    EXECUTING = auto()
    DONE = auto()
    FAILED = auto()
    SKIPPED = auto()
    CONFIRMING = auto()
    CONFIRMED = auto()
    COMPENSATING = auto()
    COMPENSATED = auto()


class WaitReason(StrEnum):
    ERROR = auto()
    PENDING = auto()
    RETRY_LATER = auto()
    UNREACHABLE = auto()
    BUSY = auto()
    PAUSED = auto()
    RESOLVING = auto()


class EventKind(StrEnum):
    STARTED = auto()
    DONE = auto()
    FAILED = auto()
    SKIPPED = auto()
    COMPENSATED = auto()
    CONFIRMED = auto()
    COMMITTED = auto()
    ABORTED = auto()
    ATTEMPT_FAILED = auto()
    PENDING = auto()
    STUCK = auto()
    DEADLINE_PASSED = auto()
    ABORT_REQUESTED = auto()
    COMMIT_REQUESTED = auto()
    RETRY_REQUESTED = auto()
    RESOLVE_REQUESTED = auto()
    PAUSED = auto()
    RESTORED = auto()
    # From a coordinator that is newer than this SDK.
    OTHER = auto()


class FailureKind(StrEnum):
    REFUSED = auto()
    RETRIES_SPENT = auto()
    DEADLINE = auto()
    REQUESTED = auto()
    TOO_LARGE = auto()
    # From a coordinator that is newer than this SDK.
    OTHER = auto()


class Resolution(StrEnum):
    DONE = auto()
    FAILED = auto()
    COMPENSATED = auto()
    CONFIRMED = auto()


E = TypeVar("E", bound=StrEnum)


def _by_number(members: type[E], contract: Any) -> dict[int, E]:
    prefix = contract.Name(0).removesuffix("UNSPECIFIED")
    return {number: members[name.removeprefix(prefix)] for name, number in contract.items()[1:]}


MODES = _by_number(Mode, pb.Mode)
STATES = _by_number(State, pb.State)
DECISIONS = _by_number(Decision, pb.Decision)
PHASES = _by_number(Phase, pb.Phase)
STEP_KINDS = _by_number(StepKind, pb.StepKind)
STEP_STATES = _by_number(StepState, pb.StepState)
WAIT_REASONS = _by_number(WaitReason, pb.WaitReason)
EVENT_KINDS = _by_number(EventKind, pb.EventKind)
FAILURE_KINDS = _by_number(FailureKind, pb.FailureKind)
RESOLUTIONS = _by_number(Resolution, coordinator_pb2.Resolution)


def number_of(member: str, table: dict[int, E]) -> Any:
    """The contract's number for a member, or for its string."""
    for number, known in table.items():
        if known == member:
            return number
    raise ValueError(f"{member!r} is not one of: {', '.join(table.values())}.")
