"""Every metric, with its present values. Prometheus and OTLP are two forms of this one list."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from sqlalchemy.exc import SQLAlchemyError

from amends._shared import telemetry as names
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core.words import FAILURES, PHASES, STATES
from amends_coordinator.monitoring.histogram import Histogram
from amends_coordinator.monitoring.tally import Tally
from amends_coordinator.runtime.node import Node
from amends_coordinator.store.census import Census, take_census

_STATE = "amends.state"
_PLAN = (names.PLAN_NAME,)
_ACTION = (names.PARTICIPANT, names.ACTION)
_COMMAND = (*_ACTION, names.PHASE)
_CENSUS_SECONDS = 2.0

Labels = tuple[str, ...]


class Family(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    name: str
    description: str
    attributes: Labels
    points: Mapping[Labels, float | Histogram]
    unit: Literal["", "s"] = ""


class Metrics:
    """Read it from any thread but the event loop's, since it asks the log."""

    def __init__(self, node: Node, tally: Tally) -> None:
        self.start_ns = time.time_ns()
        self._node = node
        self._tally = tally
        self._census_turn = threading.Lock()

    def read(self) -> list[Family]:
        return [*self._transactions(), *self._commands(), *self._backlog(), *self._health()]

    def _transactions(self) -> Iterator[Family]:
        plans = self._tally.plans.copy().items()
        durations: dict[Labels, Histogram] = {}
        for name, plan in plans:
            durations[name, "committed"], durations[name, "aborted"] = plan.committed, plan.aborted
        yield Family(
            "counter",
            "amends.transactions.started",
            "Transactions whose start was saved.",
            _PLAN,
            {(name,): plan.started for name, plan in plans},
        )
        yield Family(
            "counter",
            "amends.transactions.finished",
            "Transactions whose final state was saved.",
            (*_PLAN, names.OUTCOME),
            {labels: sum(each.counts) for labels, each in durations.items()},
        )
        yield Family(
            "counter",
            "amends.transactions.aborted",
            "Aborted transactions, by cause.",
            (*_PLAN, names.FAILURE_KIND),
            {
                (name, FAILURES[kind]): plan.aborts.get(kind, 0)
                for name, plan in plans
                for kind in FAILURES
                if kind
            },
        )
        yield Family(
            "counter",
            "amends.transactions.became_stuck",
            "Times that a transaction became stuck.",
            _PLAN,
            {(name,): plan.stuck for name, plan in plans},
        )
        yield Family(
            "histogram",
            "amends.transaction.duration",
            "From a transaction's start to its final state.",
            (*_PLAN, names.OUTCOME),
            durations,
            "s",
        )

    def _commands(self) -> Iterator[Family]:
        commands = {
            (participant, action, PHASES[phase]): command
            for (participant, action, phase), command in self._tally.commands.copy().items()
        }
        # Zero from the first, since a rate misses the step from no series to one.
        ended: Counter[Labels] = Counter({(*labels, "error"): 0 for labels in commands})
        for labels, command in commands.items():
            ended.update({(*labels, end): n for end, n in command.outcomes.copy().items()})
        yield Family(
            "counter",
            "amends.commands",
            "Commands sent to participants, by their answer.",
            (*_COMMAND, names.OUTCOME),
            ended,
        )
        yield Family(
            "counter",
            "amends.command.retries",
            "Commands that were sent after an error in the same step and phase.",
            _COMMAND,
            {labels: command.retries for labels, command in commands.items()},
        )
        yield Family(
            "counter",
            "amends.compensations",
            "Compensations that a participant answered with undone.",
            _ACTION,
            {
                (participant, action): command.outcomes.get("undone", 0)
                for (participant, action, phase), command in commands.items()
                if phase == PHASES[pb.PHASE_COMPENSATE]
            },
        )
        yield Family(
            "histogram",
            "amends.command.duration",
            "From sending a command to its answer or failure.",
            _COMMAND,
            {labels: command.durations for labels, command in commands.items()},
            "s",
        )

    def _backlog(self) -> Iterator[Family]:
        """Left out while the log cannot be read: a stale zero would hide trouble."""
        if (census := self._take_census()) is None:
            return
        age_ms = self._node.driver.clock() - census.oldest[0] if census.oldest else 0
        yield Family(
            "gauge",
            "amends.transactions.unfinished",
            "Unfinished transactions in the log.",
            (_STATE,),
            {(STATES[state],): count for state, count in census.by_state.items()},
        )
        yield _single(
            "gauge", "amends.transactions.stuck", "Stuck transactions in the log.", census.stuck
        )
        yield _single(
            "gauge",
            "amends.oldest_unfinished.age",
            "The age of the oldest unfinished transaction in the log, or 0.",
            max(age_ms, 0) / 1000,
            "s",
        )

    def _health(self) -> Iterator[Family]:
        node, tally = self._node, self._tally
        known = node.desk.participants
        links = {(name,): link for name, link in node.driver.links.copy().items() if name in known}
        by_participant: dict[tuple[str, str], dict[Labels, int]] = {
            ("reachable", "1 unless this node fails to connect to the participant."): {
                labels: int(link.is_reachable) for labels, link in links.items()
            },
            ("paused", "1 while an operator has paused the participant."): {
                labels: int(bool(link.pause and link.pause.paused))
                for labels, link in links.items()
            },
            ("in_flight", "Commands that await the participant's answer."): {
                labels: link.in_flight for labels, link in links.items()
            },
            ("queued", "Commands that wait their turn to be sent."): {
                labels: len(link.queue) for labels, link in links.items()
            },
        }
        for (name, text), points in by_participant.items():
            yield Family("gauge", f"amends.participant.{name}", text, (names.PARTICIPANT,), points)
        yield _single(
            "histogram", "amends.save.duration", "One commit of the log.", tally.commits, "s"
        )
        yield _single("counter", "amends.saves", "Saves; one commit holds many.", tally.saves)
        yield _single(
            "counter", "amends.overloads", "Calls turned down for overload.", tally.overloads
        )
        yield _single(
            "gauge", "amends.node.held", "Transactions in memory.", len(node.driver.holds)
        )
        yield _single(
            "gauge", "amends.node.healthy", "1 while it can use its log.", int(node.is_healthy)
        )
        yield Family(
            "counter",
            "amends.alerts",
            "Posts to the alert webhook.",
            (names.OUTCOME,),
            {(outcome,): count for outcome, count in tally.alerts.items()},
        )

    def _take_census(self) -> Census | None:
        # One at a time, so that readers cannot use up the log's connections.
        if not (self._node.is_healthy and self._census_turn.acquire(timeout=_CENSUS_SECONDS)):
            return None
        try:
            return take_census(self._node.log)
        except SQLAlchemyError:
            return None
        finally:
            self._census_turn.release()


def _single(
    kind: Literal["counter", "gauge", "histogram"],
    name: str,
    description: str,
    value: float | Histogram,
    unit: Literal["", "s"] = "",
) -> Family:
    return Family(kind, name, description, (), {(): value}, unit)
