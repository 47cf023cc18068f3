"""Counts what the runtime does, in plain integers that are read only when somebody asks.

OpenTelemetry's own instruments take a lock and hash their attributes at each measurement, and a
saga makes several. Only the event loop writes here. Other threads copy a dict before they read it.
"""

from collections import defaultdict

from amends_coordinator.core.attempts import Attempt
from amends_coordinator.core.machine import Transaction
from amends_coordinator.monitoring.histogram import CALL_BOUNDS_MS, TRANSACTION_BOUNDS_MS, Histogram
from amends_coordinator.monitoring.logs import log_stuck
from amends_coordinator.runtime.listener import Listener

# Callers choose the names of plans and actions, and may put ids in them by mistake.
MAX_PLANS = 100
MAX_COMMANDS = 300
OTHER = "(other)"


class PlanTally:
    __slots__ = ("aborted", "aborts", "committed", "started", "stuck")

    def __init__(self) -> None:
        self.started = self.stuck = 0
        self.committed = Histogram(TRANSACTION_BOUNDS_MS)
        self.aborted = Histogram(TRANSACTION_BOUNDS_MS)
        # By FailureKind.
        self.aborts: defaultdict[int, int] = defaultdict(int)


class CommandTally:
    __slots__ = ("durations", "outcomes", "retries")

    def __init__(self) -> None:
        self.durations = Histogram(CALL_BOUNDS_MS)
        self.outcomes: defaultdict[str, int] = defaultdict(int)
        self.retries = 0


class Tally(Listener):
    def __init__(self) -> None:
        self.plans: dict[str, PlanTally] = {}
        # By participant, action and phase.
        self.commands: dict[tuple[str, str, int], CommandTally] = {}
        self.commits = Histogram(CALL_BOUNDS_MS)
        self.saves = self.overloads = 0
        # Written by the thread that sends alerts, and by no other.
        self.alerts = {"delivered": 0, "failed": 0}

    def started(self, tx: Transaction) -> None:
        (self.plans.get(tx.name) or self._add_plan(tx.name)).started += 1

    def finished(self, tx: Transaction) -> None:
        plan = self.plans.get(tx.name) or self._add_plan(tx.name)
        if tx.failure:
            plan.aborts[tx.failure.kind] += 1
        (plan.aborted if tx.failure else plan.committed).add(tx.finished_ms - tx.started_ms)

    def became_stuck(self, tx: Transaction) -> None:
        (self.plans.get(tx.name) or self._add_plan(tx.name)).stuck += 1
        log_stuck(tx)

    def attempt_ended(self, attempt: Attempt, outcome: str, now: int) -> None:
        activity = attempt.activity
        key = (activity.step.participant, activity.step.action, attempt.phase)
        command = self.commands.get(key) or self._add_command(*key)
        command.outcomes[outcome] += 1
        command.durations.add(now - attempt.sent_ms)
        if activity.failures:
            command.retries += 1

    def wrote(self, saves: int, seconds: float) -> None:
        self.saves += saves
        self.commits.add(seconds * 1000)

    def refused_start(self) -> None:
        self.overloads += 1

    def _add_plan(self, name: str) -> PlanTally:
        if len(self.plans) >= MAX_PLANS:
            name = OTHER
        return self.plans.get(name) or self.plans.setdefault(name, PlanTally())

    def _add_command(self, participant: str, action: str, phase: int) -> CommandTally:
        # Participants come from the configuration, so there are few.
        key = (participant, action if len(self.commands) < MAX_COMMANDS else OTHER, phase)
        return self.commands.get(key) or self.commands.setdefault(key, CommandTally())
