"""Calls that await a saved state. They see no other kind, whichever node saves it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core.errors import Rejected
from amends_coordinator.core.machine import Transaction
from amends_coordinator.core.requests import check_same_plan
from amends_coordinator.core.times import NEVER
from amends_coordinator.core.views import serialize

# A serialised `pb.Transaction`, or why there is none.
Result = bytes | Rejected
Condition = Callable[[Transaction], bool]


def at_once(_: Transaction) -> bool:
    return True


def is_finished(tx: Transaction) -> bool:
    return tx.finished_ms > 0


@dataclass(slots=True, eq=False, repr=False)
class Waiter:
    id: str
    view: pb.View
    until: Condition
    deliver: Callable[[Result], None]
    # From then on, any saved state will do.
    expiry_ms: int = NEVER
    # Applied to the transaction, again if need be, until a save holds it.
    change: Callable[[Transaction, int], None] | None = None
    # The copy that `change` was last applied to. No other copy's save holds it.
    changed: Transaction | None = None
    # For a start. The saved transaction must have this plan, unless it is the one with `uid`.
    plan: pb.Plan | None = None
    uid: str = ""
    # The change was turned down. That too is told only once the state behind it is saved.
    rejection: Rejected | None = None
    only: Sequence[str] | None = None
    # Its condition is worth a save of its own. Final states are saved at once in any case.
    is_urgent: bool = False
    seen_version: int = 0
    is_done: bool = False

    def apply(self, tx: Transaction, now: int) -> None:
        self.rejection = None
        if self.change:
            self.changed = tx
            try:
                self.change(tx, now)
            except Rejected as rejection:
                self.rejection = rejection

    def result_for(self, tx: Transaction) -> Result | None:
        if self.rejection:
            return self.rejection
        if self.plan is not None and tx.uid != self.uid:
            try:
                check_same_plan(tx, self.plan)
            except Rejected as rejection:
                return rejection
        return serialize(tx, self.view, self.only) if self.until(tx) else None


class Waiters:
    def __init__(self) -> None:
        self.by_id: dict[str, list[Waiter]] = {}
        self.count = self.urgent_count = 0

    def add(self, waiter: Waiter) -> None:
        self.by_id.setdefault(waiter.id, []).append(waiter)
        self.count += 1
        self.urgent_count += waiter.is_urgent

    def remove(self, waiter: Waiter) -> None:
        if waiter.is_done:
            return
        waiter.is_done = True
        self.count -= 1
        self.urgent_count -= waiter.is_urgent
        siblings = self.by_id[waiter.id]
        siblings.remove(waiter)
        if not siblings:
            del self.by_id[waiter.id]

    def answer(self, waiter: Waiter, result: Result) -> None:
        if not waiter.is_done:
            self.remove(waiter)
            waiter.deliver(result)

    def observe(self, waiter: Waiter, version: int, result: Result | None) -> None:
        """The waiter's change, if any, is in this saved version."""
        if version < waiter.seen_version:
            # A read that a save overtook.
            return
        waiter.change, waiter.changed, waiter.seen_version = None, None, version
        if result is not None:
            self.answer(waiter, result)

    def results_for(self, tx: Transaction) -> list[tuple[Waiter, Result | None]]:
        """What to tell whom if `tx` is saved as it is. A change still on its way is left out."""
        return [
            (waiter, waiter.result_for(tx))
            for waiter in self.by_id.get(tx.id, ())
            if not waiter.change or waiter.changed is tx
        ]

    def all(self) -> list[Waiter]:
        return [waiter for siblings in self.by_id.values() for waiter in siblings]
