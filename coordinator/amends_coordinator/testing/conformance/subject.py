"""What the kit must be told about the participant under test."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from enum import StrEnum

import grpc

from amends.v1 import transaction_pb2 as pb

# In a JSON payload, it becomes text that is unique to each key.
PLACEHOLDER = "{{id}}"


class CannotCheck(Exception):
    """The participant cannot be reached, or the samples do not do what they should."""


class Role(StrEnum):
    """A use that plans make of the action."""

    SAGA = "saga"
    TCC = "tcc"
    PIVOT = "pivot"
    RETRIABLE = "retriable"
    ON_ABORT = "on-abort"

    @property
    def mode(self) -> pb.Mode.ValueType:
        return pb.MODE_TCC if self is Role.TCC else pb.MODE_SAGA

    @property
    def kind(self) -> pb.StepKind.ValueType:
        return _KINDS.get(self, pb.STEP_KIND_COMPENSABLE)


_KINDS = {
    Role.PIVOT: pb.STEP_KIND_PIVOT,
    Role.RETRIABLE: pb.STEP_KIND_RETRIABLE,
    Role.ON_ABORT: pb.STEP_KIND_ON_ABORT,
}

ALL_ROLES = frozenset(Role)
UNDOABLE = frozenset({Role.SAGA, Role.TCC})
PIVOT = frozenset({Role.PIVOT})
# The roles that may be refused, and that are sent Compensate.
ABORTABLE = UNDOABLE | PIVOT


class Sample(StrEnum):
    """Which payload a command carries. Each value is the name of its option."""

    GOOD = "payload"
    REFUSED = "refused-payload"
    PENDING = "pending-payload"


@dataclass(frozen=True, kw_only=True)
class Subject:
    """One action of a running participant, and the samples that drive it."""

    address: str
    participant: str
    action: str
    # The action must answer done to the first, refuse the second, and stay pending on the third.
    payload: pb.Payload = field(default_factory=pb.Payload)
    refused_payload: pb.Payload | None = None
    pending_payload: pb.Payload | None = None
    inputs: Mapping[str, pb.Payload] = field(default_factory=dict)
    roles: tuple[Role, ...] = (Role.SAGA, Role.PIVOT)
    # Reads the data that the action changes and its undo restores. The wire shows only answers.
    observe: Callable[[], object] | None = None
    race_rounds: int = 6
    # For one command to get a final answer, repeats included.
    timeout: timedelta = timedelta(seconds=10)
    token: str | None = field(default=None, repr=False)
    credentials: grpc.ChannelCredentials | None = None

    def sample(self, which: Sample) -> pb.Payload | None:
        return {
            Sample.GOOD: self.payload,
            Sample.REFUSED: self.refused_payload,
            Sample.PENDING: self.pending_payload,
        }[which]
