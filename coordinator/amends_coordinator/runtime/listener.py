"""What the runtime tells metrics and logs. These run on the hot path: count, and return."""

from amends_coordinator.core.attempts import Attempt
from amends_coordinator.core.machine import Transaction


class Listener:
    def started(self, tx: Transaction) -> None:
        """Its start is durable."""

    def finished(self, tx: Transaction) -> None:
        """Its final state is durable."""

    def became_stuck(self, tx: Transaction) -> None:
        """That it is stuck is durable."""

    def attempt_ended(self, attempt: Attempt, outcome: str, now: int) -> None:
        """A command that was sent. `outcome` is the name of the reply's field, or "error"."""

    def wrote(self, saves: int, seconds: float) -> None:
        """One commit of the log."""

    def refused_start(self) -> None:
        """A start was turned down for overload."""
