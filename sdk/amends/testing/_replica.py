"""A copy of a participant in which a test can plant a refusal or a crash."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from amends._shared.text import suggest
from amends.participant.actions import Action, Handler
from amends.participant.database import DatabaseLike
from amends.participant.errors import Crash
from amends.participant.outcomes import Refuse
from amends.participant.participant import Participant
from amends.participant.record import Phase
from amends.participant.replies import Request, Response
from amends.v1 import participant_pb2 as wire


class Twist(Enum):
    REFUSE = auto()
    CRASH_BEFORE_HANDLER = auto()
    CRASH_AFTER_HANDLER = auto()


@dataclass
class Delivery:
    """What became of one command."""

    twist: Twist | None = None
    response: Response = field(default_factory=wire.ExecuteResponse)
    # False where the record alone gave the answer.
    handler_ran: bool = False
    crashed: bool = False
    error: BaseException | None = None


class Replica:
    """Takes one command at a time. The participant that it copies is left as it is."""

    def __init__(self, participant: Participant, database: DatabaseLike | None = None) -> None:
        self._delivery = Delivery()
        self._ahead_seconds = 0.0
        self.participant = copy_for_test(
            participant,
            database,
            clock=lambda: time.time() + self._ahead_seconds,
            after_handler=self._after_handler,
            on_error=self._on_error,
        )

    def deliver(self, request: Request, twist: Twist | None = None) -> Delivery:
        with self._delivering(request, twist) as delivery:
            delivery.response = self.participant.handle(request)
        return delivery

    async def deliver_async(self, request: Request, twist: Twist | None = None) -> Delivery:
        with self._delivering(request, twist) as delivery:
            delivery.response = await self.participant.handle_async(request)
        return delivery

    @contextmanager
    def _delivering(self, request: Request, twist: Twist | None) -> Iterator[Delivery]:
        delivery = self._delivery = Delivery(twist)
        if twist is Twist.REFUSE:
            with refusing(self.participant, request.command.action):
                yield delivery
        elif twist is Twist.CRASH_BEFORE_HANDLER:
            with _standing_in(self.participant, request.command.action, self._crash):
                yield delivery
        else:
            yield delivery
        if delivery.crashed:
            # By the time that a dead process is back, the lease of its attempt has lapsed.
            self._ahead_seconds += self.participant._settings.lease.total_seconds() + 1

    def _after_handler(self, phase: Phase, command: wire.Command) -> None:
        self._delivery.handler_ran = True
        if self._delivery.twist is Twist.CRASH_AFTER_HANDLER:
            self._crash()

    def _on_error(self, error: BaseException) -> None:
        self._delivery.error = error

    def _crash(self, _: object = None) -> None:
        self._delivery.crashed = True
        raise Crash


def copy_for_test(
    participant: Participant, database: DatabaseLike | None, **hooks: Any
) -> Participant:
    """With its tables made, its errors in full, and a list of actions that is its own."""
    if not isinstance(participant, Participant):
        raise TypeError(f"Expected a Participant, not a {type(participant).__name__}.")
    twin = participant.copy(database, reveal_errors=True, **hooks)
    twin._actions = dict(participant.actions)
    twin.create_tables()
    return twin


def action_named(participant: Participant, name: str) -> Action[..., Any]:
    if name not in participant.actions:
        raise ValueError(
            f"The participant {participant.name!r} has no action {name!r}. "
            f"{suggest(name, participant.actions)}"
        )
    return participant.actions[name]


@contextmanager
def refusing(twin: Participant, action: str, code: str = "refused_by_test") -> Iterator[None]:
    """The guard stores this refusal like any other. The action's own step handler does not run."""

    def refuse(_: object) -> None:
        raise Refuse("The test made this step refuse.", code=code, no_effect=True)

    with _standing_in(twin, action, refuse):
        yield


@contextmanager
def _standing_in(twin: Participant, name: str, step: Callable[[Any], None]) -> Iterator[None]:
    action = action_named(twin, name)
    stand_in = twin._actions[name] = copy.copy(action)
    stand_in.handlers = {**action.handlers, Phase.EXECUTE: Handler(step)}
    try:
        yield
    finally:
        twin._actions[name] = action
