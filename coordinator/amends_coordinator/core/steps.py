"""A step of a plan, and how far it has come."""

from dataclasses import dataclass

from amends.v1 import transaction_pb2 as pb
from amends.v1.participant_pb2 import Done
from amends_coordinator.core.record_pb2 import Verdict

NOT_IN_STAGE = -1


@dataclass(slots=True, init=False, eq=False, repr=False)
class Step:
    index: int
    spec: pb.Step
    participant: str
    action: str
    name: str
    kind: pb.StepKind.ValueType
    after: "tuple[Step, ...]"
    # Indexes, since a cycle of references would leave each plan to the garbage collector.
    followers: list[int]
    uses: "dict[str, Step] | None"
    tested: "Step | None"
    timeout_ms: int
    # Only settled states. A command under way shows in `activity`.
    state: pb.StepState.ValueType
    done: Done | None
    output_bytes: int
    may_have_run: bool
    # How many steps of the current stage it still waits for.
    blockers: int

    def __init__(self, index: int, spec: pb.Step) -> None:
        self.index = index
        self.spec = spec
        self.participant = spec.participant
        self.action = spec.action
        self.name = spec.name or f"{self.participant}.{self.action}"
        self.kind = spec.kind or pb.STEP_KIND_COMPENSABLE
        self.after, self.followers = (), []
        self.uses = self.tested = self.done = None
        self.timeout_ms = self.output_bytes = 0
        self.state = pb.STEP_STATE_NOT_STARTED
        self.may_have_run = False
        self.blockers = NOT_IN_STAGE

    def copy_for(self, spec: pb.Step, earlier: "list[Step]") -> "Step":
        """Of a step that has not begun, for a graph that takes no more. `earlier` are copies."""
        copy = object.__new__(Step)
        copy.index, copy.spec, copy.kind = self.index, spec, self.kind
        copy.participant, copy.action, copy.name = self.participant, self.action, self.name
        copy.after = tuple([earlier[step.index] for step in self.after]) if self.after else ()
        copy.followers, copy.timeout_ms = self.followers, self.timeout_ms
        copy.uses = self.uses and {key: earlier[step.index] for key, step in self.uses.items()}
        copy.tested = self.tested and earlier[self.tested.index]
        copy.state, copy.done, copy.output_bytes = self.state, None, 0
        copy.may_have_run, copy.blockers = False, NOT_IN_STAGE
        return copy


@dataclass(slots=True, eq=False, repr=False)
class Activity:
    """One phase of one step, from its first command to the answer that settles it."""

    step: Step
    phase: pb.Phase.ValueType
    since_ms: int
    # Zero while a command is ready or under way.
    due_ms: int = 0
    failures: int = 0
    # How often it was told "pending" or "retry later".
    waits: int = 0
    reason: pb.WaitReason.ValueType = pb.WAIT_REASON_UNSPECIFIED
    last_error: str = ""
    progress: pb.Payload | None = None
    stuck_ms: int = 0
    # Since when its participant has been unreachable.
    outage_ms: int = 0
    verdict: Verdict | None = None
    in_flight: bool = False
    # A wake came while a command was under way, so that command's answer may be stale.
    woken: bool = False

    @property
    def is_blocked(self) -> bool:
        """It waits for its participant to be usable again, rather than for a time."""
        return self.due_ms > 0 and self.reason in _BLOCKING


_BLOCKING = (pb.WAIT_REASON_UNREACHABLE, pb.WAIT_REASON_BUSY, pb.WAIT_REASON_PAUSED)
