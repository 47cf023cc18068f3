"""The one transition table, for sagas and TCC alike."""

from enum import IntEnum, StrEnum
from typing import NamedTuple

from amends.v1 import transaction_pb2 as pb


class Stage(IntEnum):
    """The log stores these numbers."""

    EXECUTING = 1  # compensable steps, which in TCC are the tries
    PIVOTING = 2
    QUESTIONING = 3  # wishes to abort, but the pivot may have happened
    FOLLOWING_UP = 4  # retriable steps
    CONFIRMING = 5
    COMMITTED = 6
    UNDOING = 7
    NOTIFYING = 8  # on-abort steps
    RELEASING = 9  # their confirms
    ABORTED = 10


class Trigger(StrEnum):
    COMPLETE = "all done"
    FAILED = "refused"
    ABORT_WISHED = "deadline, request or retries spent"


class Move(NamedTuple):
    to: Stage
    # C1. The other moves only lead to commands that are safe to send again after a crash.
    save_first: bool


TRANSITIONS: dict[Stage, dict[Trigger, Move]] = {
    Stage.EXECUTING: {
        Trigger.COMPLETE: Move(Stage.PIVOTING, save_first=True),
        Trigger.FAILED: Move(Stage.UNDOING, save_first=True),
        Trigger.ABORT_WISHED: Move(Stage.UNDOING, save_first=True),
    },
    Stage.PIVOTING: {
        Trigger.COMPLETE: Move(Stage.FOLLOWING_UP, save_first=True),
        Trigger.FAILED: Move(Stage.UNDOING, save_first=True),
        Trigger.ABORT_WISHED: Move(Stage.QUESTIONING, save_first=True),
    },
    Stage.QUESTIONING: {
        Trigger.COMPLETE: Move(Stage.FOLLOWING_UP, save_first=True),
        Trigger.FAILED: Move(Stage.UNDOING, save_first=True),
    },
    Stage.FOLLOWING_UP: {Trigger.COMPLETE: Move(Stage.CONFIRMING, save_first=False)},
    Stage.CONFIRMING: {Trigger.COMPLETE: Move(Stage.COMMITTED, save_first=True)},
    Stage.COMMITTED: {},
    Stage.UNDOING: {Trigger.COMPLETE: Move(Stage.NOTIFYING, save_first=False)},
    Stage.NOTIFYING: {Trigger.COMPLETE: Move(Stage.RELEASING, save_first=False)},
    Stage.RELEASING: {Trigger.COMPLETE: Move(Stage.ABORTED, save_first=True)},
    Stage.ABORTED: {},
}


class Work(NamedTuple):
    """What a stage looks like from outside, and which commands it sends to which steps."""

    state: pb.State.ValueType
    phase: pb.Phase.ValueType = pb.PHASE_UNSPECIFIED
    kinds: tuple[pb.StepKind.ValueType, ...] = ()


_FORWARD = (pb.STEP_KIND_COMPENSABLE, pb.STEP_KIND_PIVOT, pb.STEP_KIND_RETRIABLE)

WORK: dict[Stage, Work] = {
    Stage.EXECUTING: Work(pb.STATE_RUNNING, pb.PHASE_EXECUTE, (pb.STEP_KIND_COMPENSABLE,)),
    Stage.PIVOTING: Work(pb.STATE_RUNNING, pb.PHASE_EXECUTE, (pb.STEP_KIND_PIVOT,)),
    Stage.QUESTIONING: Work(pb.STATE_RUNNING, pb.PHASE_COMPENSATE, (pb.STEP_KIND_PIVOT,)),
    Stage.FOLLOWING_UP: Work(pb.STATE_COMMITTING, pb.PHASE_EXECUTE, (pb.STEP_KIND_RETRIABLE,)),
    Stage.CONFIRMING: Work(pb.STATE_COMMITTING, pb.PHASE_CONFIRM, _FORWARD),
    Stage.COMMITTED: Work(pb.STATE_COMMITTED),
    Stage.UNDOING: Work(pb.STATE_ABORTING, pb.PHASE_COMPENSATE, (pb.STEP_KIND_COMPENSABLE,)),
    Stage.NOTIFYING: Work(pb.STATE_ABORTING, pb.PHASE_EXECUTE, (pb.STEP_KIND_ON_ABORT,)),
    Stage.RELEASING: Work(pb.STATE_ABORTING, pb.PHASE_CONFIRM, (pb.STEP_KIND_ON_ABORT,)),
    Stage.ABORTED: Work(pb.STATE_ABORTED),
}


def diagram() -> str:
    """The table as a Mermaid state diagram. A star marks a move that is saved before it acts."""
    lines = ["stateDiagram-v2", f"    [*] --> {Stage.EXECUTING.name}"]
    for stage, moves in TRANSITIONS.items():
        for trigger, move in moves.items():
            star = " *" if move.save_first else ""
            lines.append(f"    {stage.name} --> {move.to.name}: {trigger.value}{star}")
    return "\n".join(lines)
