"""What a sweep can do to a command, and how that is written down for a replay."""

from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import NamedTuple

from amends.participant import Phase

_OTHER = "other "


class Trouble(StrEnum):
    # Failure points. Each makes the transaction wish to abort.
    REFUSED = "refused"
    ARRIVES_TOO_LATE = "arrives-too-late"
    NEVER_ANSWERED = "never-answered"
    DIES_BEFORE_EFFECT = "dies-before-effect"
    DIES_AFTER_EFFECT = "dies-after-effect"
    # Crash points.
    PARTICIPANT_CRASH = "participant-crash"
    COORDINATOR_CRASH = "coordinator-crash"
    # The network.
    REPLY_LOST = "reply-lost"
    REPEATED = "repeated"
    REPEATED_LATE = "repeated-late"
    OVERTAKEN = "overtaken"
    # The other transaction goes first.
    PAUSED = "paused"


# After these, nothing is heard of the step until the deadline has passed.
SILENCES = frozenset(
    {
        Trouble.ARRIVES_TOO_LATE,
        Trouble.NEVER_ANSWERED,
        Trouble.DIES_BEFORE_EFFECT,
        Trouble.DIES_AFTER_EFFECT,
    }
)
FAILURES = SILENCES | {Trouble.REFUSED}
CRASHES = frozenset({Trouble.PARTICIPANT_CRASH, Trouble.COORDINATOR_CRASH})


class Point(NamedTuple):
    """The first command of one phase of one step. No other fault can change which that is."""

    # 0 for the plan, and 1 for the one alongside it.
    plan: int
    phase: Phase
    step: str


class Fault(NamedTuple):
    trouble: Trouble
    point: Point

    def __str__(self) -> str:
        plan, phase, step = self.point
        return f"{_OTHER if plan else ''}{self.trouble} {phase} {step}"


Faults = tuple[Fault, ...]


def parse(text: str, steps: Sequence[Collection[str]]) -> Fault:
    """`steps` has the step names of each plan."""
    plan = int(text.startswith(_OTHER))
    try:
        trouble, phase, step = text.removeprefix(_OTHER).split(" ", 2)
        fault = Fault(Trouble(trouble), Point(plan, Phase(phase), step))
    except ValueError:
        raise ValueError(
            f'Cannot replay {text!r}. Write "TROUBLE PHASE STEP", where the trouble is one of '
            f"{', '.join(Trouble)}, and the phase one of {', '.join(Phase)}."
        ) from None
    if plan >= len(steps) or step not in steps[plan]:
        whose = "the plan given as alongside=" if plan else "the plan"
        raise ValueError(f"Cannot replay {text!r}: {whose} has no step {step!r}.")
    if fault.trouble in FAILURES and fault.point.phase is not Phase.EXECUTE:
        raise ValueError(f"Cannot replay {text!r}: only an execute can fail in that way.")
    return fault
