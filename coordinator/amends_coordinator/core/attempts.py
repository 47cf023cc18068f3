"""One sending of one command."""

from amends_coordinator.core.machine import Transaction
from amends_coordinator.core.steps import Activity


class Attempt:
    __slots__ = ("activity", "expiry_ms", "phase", "sent_ms", "timeout_ms", "tx")

    def __init__(self, tx: Transaction, activity: Activity, timeout_ms: int) -> None:
        self.tx = tx
        self.activity = activity
        self.phase = activity.phase
        self.timeout_ms = timeout_ms
        self.sent_ms = self.expiry_ms = 0
