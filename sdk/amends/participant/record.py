"""The record of one step, and every way in which it changes. Pure: no I/O, clock or randomness.

`guard` says whether a handler may run. These functions say what is stored before and after.
"""

from enum import Enum, StrEnum, auto
from typing import NamedTuple

from amends.v1.transaction_pb2 import STEP_KIND_COMPENSABLE, STEP_KIND_PIVOT


class Phase(StrEnum):
    EXECUTE = "execute"
    CONFIRM = "confirm"
    COMPENSATE = "compensate"


class State(StrEnum):
    ATTEMPTING = "attempting"
    PENDING = "pending"
    DONE = "done"
    REFUSED = "refused"
    CONFIRMING = "confirming"
    CONFIRMED = "confirmed"
    UNDOING = "undoing"
    COMPENSATED = "compensated"
    TOMBSTONE = "tombstone"


class Record(NamedTuple):
    state: State
    # The serialized Done or Refused. Empty for a Done that has no field set.
    answer: bytes | None = None
    inputs: bytes | None = None
    # The Payload of the last "pending" answer. None only if there never was one.
    progress: bytes | None = None
    # An external attempt is running until its lease lapses, and interrupted from then on.
    attempt: str | None = None
    lease_until_ms: int | None = None
    # Some attempt was interrupted, so it may have had an effect that no answer tells of.
    interrupted: bool = False
    # An undo has succeeded. It outlasts the state, which a late attempt turns back to undoing.
    undone: bool = False
    locks: tuple[str, ...] = ()

    def is_running(self, now_ms: int) -> bool:
        return self.lease_until_ms is not None and now_ms < self.lease_until_ms

    @property
    def was_pending(self) -> bool:
        return self.progress is not None

    @property
    def may_have_effect(self) -> bool:
        """Whether attempts before a refusal may have left something for the undo."""
        return self.interrupted or self.was_pending


TOMBSTONE = Record(State.TOMBSTONE)

_UNDER_WAY = {
    Phase.EXECUTE: State.ATTEMPTING,
    Phase.CONFIRM: State.CONFIRMING,
    Phase.COMPENSATE: State.UNDOING,
}
_UNFINISHED = frozenset(_UNDER_WAY.values())


def begun(record: Record | None, phase: Phase, inputs: bytes | None = None) -> Record:
    """The record as a handler sees it. Every later change starts from this one."""
    if record is None:
        return Record(_UNDER_WAY[phase], None, inputs)
    return record._replace(
        state=_UNDER_WAY[phase],
        # From here on an answer is always a Done.
        answer=None if record.state is State.REFUSED else record.answer,
        attempt=None,
        lease_until_ms=None,
        interrupted=record.interrupted or record.state in _UNFINISHED,
    )


def leased(record: Record, attempt: str, until_ms: int) -> Record:
    """What an external action commits before its handler runs."""
    return record._replace(attempt=attempt, lease_until_ms=until_ms)


def interrupted(record: Record) -> Record:
    """After an external handler raised anything but a refusal that counts."""
    return _ended(record, record.state)


def done(record: Record, answer: bytes) -> Record:
    # Positional, since every step comes this way and `_replace` takes five times as long.
    _, _, inputs, progress, _, _, was_interrupted, undone, locks = record
    return Record(State.DONE, answer, inputs, progress, None, None, was_interrupted, undone, locks)


def pending(record: Record, progress: bytes) -> Record:
    return _ended(record, State.PENDING)._replace(progress=progress)


def refused(record: Record, kind: int, answer: bytes) -> Record:
    """Locks stay only where an undo will follow, which frees them."""
    undo_follows = kind != STEP_KIND_PIVOT and record.may_have_effect
    locks = record.locks if undo_follows else ()
    return _ended(record, State.REFUSED)._replace(answer=answer, locks=locks)


def confirmed(record: Record) -> Record:
    return _ended(record, State.CONFIRMED)._replace(locks=())


def compensated(record: Record) -> Record:
    return _ended(record, State.COMPENSATED)._replace(undone=True, locks=())


def _ended(record: Record, state: State) -> Record:
    return record._replace(state=state, attempt=None, lease_until_ms=None)


class Ending(Enum):
    """What an external attempt may do when it ends (P1)."""

    STORE = auto()
    # A newer attempt took over. Store nothing, and answer from the record.
    DISCARD = auto()
    # Its effect may have come after the undo. Store `reopened`, then compensate until undone.
    UNDO_AGAIN = auto()


def ending(record: Record | None, phase: Phase, attempt: str) -> Ending:
    if record is None:
        return Ending.DISCARD
    if record.attempt == attempt:
        return Ending.STORE
    if phase is Phase.EXECUTE and record.state in (State.UNDOING, State.COMPENSATED):
        return Ending.UNDO_AGAIN
    return Ending.DISCARD


def reopened(record: Record) -> Record:
    """An interrupted undo. One that is running now began too early, so it no longer counts."""
    return _ended(record, State.UNDOING)


def refusal_problem(record: Record, phase: Phase, kind: int, no_effect: bool) -> str | None:
    """Why a handler's refusal is an error, or None where it counts (P3)."""
    if phase is not Phase.EXECUTE:
        return f"A {phase} handler cannot refuse: the outcome is settled."
    if kind not in (STEP_KIND_COMPENSABLE, STEP_KIND_PIVOT):
        return "A retriable or on-abort step cannot refuse: the outcome is settled."
    if kind == STEP_KIND_PIVOT and record.interrupted and not no_effect:
        return (
            "This pivot cannot refuse, since an interrupted attempt may have had its effect. "
            "Ask the outside system, and pass no_effect=True if it has not acted and never will."
        )
    return None


def refusal_keeps_writes(record: Record, kind: int) -> bool:
    """A pivot has no undo, so after "pending" its refusal withdraws the request itself (P3)."""
    return kind == STEP_KIND_PIVOT and record.was_pending


def may_give_up_on_lock(record: Record, kind: int) -> bool:
    """Whether waiting too long for a lock may refuse the step. Otherwise it goes on waiting."""
    return kind == STEP_KIND_COMPENSABLE or (kind == STEP_KIND_PIVOT and not record.was_pending)
