"""The guard: what a command does, given the record of its key. Pure."""

from enum import Enum, auto

from amends.participant.record import Phase, Record, State


class Verdict(Enum):
    # Run the phase's handler.
    RUN = auto()
    # Store a tombstone, then answer "nothing to undo".
    BURY = auto()
    # The rest change nothing, and are the answer.
    DONE = auto()
    REFUSED = auto()
    # Refused, because the step was compensated first.
    CANCELLED = auto()
    CONFIRMED = auto()
    UNDONE = auto()
    NOTHING_TO_UNDO = auto()
    TOO_LATE = auto()
    RETRY_LATER = auto()
    CONFLICT = auto()


_RUN, _LATER, _CONFLICT = Verdict.RUN, Verdict.RETRY_LATER, Verdict.CONFLICT
_NOTHING = Verdict.NOTHING_TO_UNDO

# Rows with an attempt under way give the verdict for an interrupted one.
# fmt: off
_TABLE: dict[State | None, tuple[Verdict, Verdict, Verdict, Verdict]] = {
    #                   Execute            Confirm            Compensate      ... of a pivot
    None:              (_RUN,              _CONFLICT,         Verdict.BURY,   Verdict.BURY),
    State.ATTEMPTING:  (_RUN,              _LATER,            _RUN,           _LATER),
    State.PENDING:     (_RUN,              _LATER,            _RUN,           _LATER),
    State.DONE:        (Verdict.DONE,      _RUN,              _RUN,           Verdict.TOO_LATE),
    State.REFUSED:     (Verdict.REFUSED,   _CONFLICT,         _RUN,           _NOTHING),
    State.UNDOING:     (Verdict.CANCELLED, _CONFLICT,         _RUN,           _CONFLICT),
    State.CONFIRMING:  (Verdict.DONE,      _RUN,              _CONFLICT,      Verdict.TOO_LATE),
    State.CONFIRMED:   (Verdict.DONE,      Verdict.CONFIRMED, _CONFLICT,      Verdict.TOO_LATE),
    State.COMPENSATED: (Verdict.CANCELLED, _CONFLICT,         Verdict.UNDONE, Verdict.UNDONE),
    State.TOMBSTONE:   (Verdict.CANCELLED, _CONFLICT,         _NOTHING,       _NOTHING),
}
# fmt: on
_COLUMN = {Phase.EXECUTE: 0, Phase.CONFIRM: 1, Phase.COMPENSATE: 2}


def guard(record: Record | None, phase: Phase, *, pivot: bool, now_ms: int) -> Verdict:
    column = _COLUMN[phase] + (pivot and phase is Phase.COMPENSATE)
    if record is None:
        return _TABLE[None][column]
    verdict = _TABLE[record.state][column]
    if verdict is _RUN:
        if record.is_running(now_ms):
            return _LATER
        if record.state is State.REFUSED and not record.may_have_effect:
            return _NOTHING
    return verdict
