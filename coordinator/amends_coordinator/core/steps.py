"""A step of a plan, and how far it has come."""

from amends.v1 import transaction_pb2 as pb
from amends.v1.participant_pb2 import Done
from amends_coordinator.core.record_pb2 import Verdict

NOT_IN_STAGE = -1


class Step:
    # Defaults stand on the class, so that a plain step costs few assignments.
    after: "tuple[Step, ...]" = ()
    uses: "dict[str, Step] | None" = None
    tested: "Step | None" = None
    timeout_ms = 0
    # Only settled states. A command under way shows in `activity`.
    state: pb.StepState.ValueType = pb.STEP_STATE_NOT_STARTED
    done: Done | None = None
    output_bytes = 0
    may_have_run = False
    # How many steps of the current stage it still waits for.
    blockers = NOT_IN_STAGE

    def __init__(self, index: int, spec: pb.Step) -> None:
        self.index = index
        self.spec = spec
        self.participant = spec.participant
        self.action = spec.action
        self.name = spec.name or f"{self.participant}.{self.action}"
        self.kind = spec.kind or pb.STEP_KIND_COMPENSABLE
        # Indexes, since a cycle of references would leave each plan to the garbage collector.
        self.followers: list[int] = []


class Activity:
    """One phase of one step, from its first command to the answer that settles it."""

    # Zero while a command is ready or under way.
    due_ms = 0
    failures = 0
    # How often it was told "pending" or "retry later".
    waits = 0
    reason: pb.WaitReason.ValueType = pb.WAIT_REASON_UNSPECIFIED
    last_error = ""
    progress: pb.Payload | None = None
    stuck_ms = 0
    # Since when its participant has been unreachable.
    outage_ms = 0
    verdict: Verdict | None = None
    in_flight = False
    # A wake came while a command was under way, so that command's answer may be stale.
    woken = False

    def __init__(self, step: Step, phase: pb.Phase.ValueType, since_ms: int) -> None:
        self.step = step
        self.phase = phase
        self.since_ms = since_ms

    @property
    def is_blocked(self) -> bool:
        """It waits for its participant to be usable again, rather than for a time."""
        return self.due_ms > 0 and self.reason in _BLOCKING


_BLOCKING = (pb.WAIT_REASON_UNREACHABLE, pb.WAIT_REASON_BUSY, pb.WAIT_REASON_PAUSED)
