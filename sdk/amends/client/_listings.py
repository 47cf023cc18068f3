"""What operators search with, and what they get back."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Self, TypedDict

from amends._shared.text import suggest
from amends.client import _enums as enums
from amends.client._enums import Mode, Phase, State
from amends.client._results import time_or_none
from amends.v1 import coordinator_pb2 as rpc


class Filter(TypedDict, total=False):
    """Keyword arguments that a transaction must all match. None matches anything."""

    # One state, or any of several.
    state: str | Iterable[str] | None
    # The plan's name.
    name: str | None
    id_prefix: str | None
    started_after: datetime | None
    started_before: datetime | None
    # These four test the step that holds an unfinished transaction up.
    participant: str | None
    action: str | None
    phase: str | None
    error_contains: str | None


def filter_message(filter: Filter, *, stuck: bool) -> rpc.Filter:
    known = Filter.__optional_keys__
    for key in filter.keys() - known:
        raise TypeError(f"There is no filter {key!r}. {suggest(key, known)}")
    states, phase = filter.get("state") or (), filter.get("phase")
    states = (states,) if isinstance(states, str) else states
    message = rpc.Filter(
        stuck=stuck,
        states=[enums.number_of(state, enums.STATES) for state in states],
        name=filter.get("name") or "",
        id_prefix=filter.get("id_prefix") or "",
        participant=filter.get("participant") or "",
        action=filter.get("action") or "",
        error_contains=filter.get("error_contains") or "",
    )
    if phase:
        message.phase = enums.number_of(phase, enums.PHASES)
    # As everywhere in Python, a time with no zone is local; protobuf would take it for UTC.
    if after := filter.get("started_after"):
        message.started_after.FromDatetime(after.astimezone(UTC))
    if before := filter.get("started_before"):
        message.started_before.FromDatetime(before.astimezone(UTC))
    return message


@dataclass(frozen=True)
class Summary:
    """One row of a list of transactions."""

    id: str
    name: str
    mode: Mode
    state: State
    stuck: bool
    start_time: datetime
    finish_time: datetime | None
    # The step that holds an unfinished transaction up; empty where there is none.
    step: str
    participant: str
    action: str
    phase: Phase | None
    # That step's last error; for an aborted transaction, its failure.
    last_error: str

    @classmethod
    def from_proto(cls, row: rpc.TransactionSummary) -> Self:
        return cls(
            id=row.id,
            name=row.name,
            mode=enums.MODES.get(row.mode, Mode.SAGA),
            state=enums.STATES[row.state],
            stuck=row.stuck,
            start_time=row.start_time.ToDatetime(UTC),
            finish_time=time_or_none(row.finish_time),
            step=row.step,
            participant=row.participant,
            action=row.action,
            phase=enums.PHASES.get(row.phase),
            last_error=row.last_error,
        )


@dataclass(frozen=True)
class StuckGroup:
    """Transactions that are stuck at the same action and phase, with much the same error."""

    participant: str
    action: str
    phase: Phase | None
    last_error: str
    count: int
    example_id: str
    # When the first of them became stuck.
    stuck_time: datetime | None

    @classmethod
    def from_proto(cls, group: rpc.StuckGroup) -> Self:
        return cls(
            participant=group.participant,
            action=group.action,
            phase=enums.PHASES.get(group.phase),
            last_error=group.last_error,
            count=group.count,
            example_id=group.example_id,
            stuck_time=time_or_none(group.stuck_time),
        )


@dataclass(frozen=True)
class StuckSummary:
    # The 100 largest, largest first.
    groups: list[StuckGroup]
    # Counts the members of all groups, listed or not.
    total: int


@dataclass
class RetryReport:
    """How far `retry_stuck` has come."""

    matched: list[str]
    retried: int = 0
    # The coordinator's message for each id that it would not retry.
    failed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ParticipantStatus:
    """A participant, as the node that answered sees it."""

    name: str
    reachable: bool
    paused: bool
    # Who last paused or resumed it, why and when.
    actor: str
    note: str
    audit_time: datetime | None
    commands_in_flight: int
    commands_queued: int

    @classmethod
    def from_proto(cls, status: rpc.ParticipantStatus) -> Self:
        return cls(
            name=status.name,
            reachable=status.reachable,
            paused=status.paused,
            actor=status.audit.actor,
            note=status.audit.note,
            audit_time=time_or_none(status.audit_time),
            commands_in_flight=status.commands_in_flight,
            commands_queued=status.commands_queued,
        )
