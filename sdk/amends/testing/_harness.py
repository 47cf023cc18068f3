"""`Harness`: the test plays the coordinator, one command at a time."""

import asyncio
import uuid
from collections.abc import Mapping
from typing import Any, Literal, Self, TypeVar, overload

from amends._shared.codec import decode, encode
from amends.participant.database import DatabaseLike
from amends.participant.participant import Participant
from amends.participant.replies import Request
from amends.testing._replica import Delivery, Replica, Twist, action_named
from amends.v1 import participant_pb2 as wire
from amends.v1 import transaction_pb2 as pb

T = TypeVar("T")
Kind = Literal["compensable", "try", "pivot", "retriable", "on_abort"]
CrashPoint = bool | Literal["before"]

_KINDS = {
    "compensable": pb.STEP_KIND_COMPENSABLE,
    "try": pb.STEP_KIND_COMPENSABLE,
    "pivot": pb.STEP_KIND_PIVOT,
    "retriable": pb.STEP_KIND_RETRIABLE,
    "on_abort": pb.STEP_KIND_ON_ABORT,
}
_TWISTS = {False: None, True: Twist.CRASH_AFTER_HANDLER, "before": Twist.CRASH_BEFORE_HANDLER}


class Answer:
    """What the participant told the coordinator."""

    def __init__(self, delivery: Delivery) -> None:
        field = delivery.response.WhichOneof("outcome") or "error"
        self._body = getattr(delivery.response, field)
        # The name of the reply's field in the contract, such as "done", or else "crashed".
        self.outcome: str = "crashed" if delivery.crashed else field
        # False where the record alone gave the answer.
        self.handler_ran = delivery.handler_ran
        self.code: str = getattr(self._body, "code", "")
        self.reason: str = getattr(self._body, "reason", "")
        self.label: str = getattr(self._body, "label", "")

    @overload
    def output(self, type: type[T]) -> T: ...
    @overload
    def output(self, type: Any = ...) -> Any: ...
    def output(self, type: Any = Any) -> Any:
        """What a done step returned, as `type`."""
        return decode(self._field("output"), type)

    def progress(self, type: Any = Any) -> Any:
        """What a pending step reported, as `type`."""
        return decode(self._field("progress"), type)

    def __repr__(self) -> str:
        return f"<Answer {': '.join(filter(None, (self.outcome, self.code, self.reason)))}>"

    def _field(self, name: str) -> pb.Payload:
        if not hasattr(self._body, name):
            raise AssertionError(f"{self!r} has no {name}.")
        payload: pb.Payload = getattr(self._body, name)
        return payload


class Step:
    """One step of one transaction. Send its commands in any order, as often as you like.

    With `crash=True` the process dies between the handler and its record, and is then back.
    An exception that the coordinator would get as an error is raised here.
    """

    def __init__(
        self, replica: Replica, command: wire.Command, inputs: Mapping[str, pb.Payload]
    ) -> None:
        self._replica = replica
        self._command = command
        self._inputs = inputs

    @property
    def key(self) -> str:
        """What the handlers see as `ctx.key`."""
        return self._command.key

    def execute(self, *, crash: CrashPoint = False, abort_requested: bool = False) -> Answer:
        """With `crash="before"`, the process dies when the handler has done nothing yet."""
        return self._send(self._execute_request(abort_requested), crash)

    def confirm(self, *, crash: bool = False) -> Answer:
        return self._send(wire.ConfirmRequest(command=self._command), crash)

    def compensate(self, *, crash: bool = False) -> Answer:
        return self._send(wire.CompensateRequest(command=self._command), crash)

    async def execute_async(
        self, *, crash: CrashPoint = False, abort_requested: bool = False
    ) -> Answer:
        return await self._send_async(self._execute_request(abort_requested), crash)

    async def confirm_async(self, *, crash: bool = False) -> Answer:
        return await self._send_async(wire.ConfirmRequest(command=self._command), crash)

    async def compensate_async(self, *, crash: bool = False) -> Answer:
        return await self._send_async(wire.CompensateRequest(command=self._command), crash)

    def _execute_request(self, abort_requested: bool) -> wire.ExecuteRequest:
        return wire.ExecuteRequest(
            command=self._command, inputs=self._inputs, abort_requested=abort_requested
        )

    def _send(self, request: Request, crash: CrashPoint) -> Answer:
        return _answer(self._replica.deliver(request, _twist(request, crash)))

    async def _send_async(self, request: Request, crash: CrashPoint) -> Answer:
        return _answer(await self._replica.deliver_async(request, _twist(request, crash)))


class Harness:
    """Runs a participant's actions on `database`, or by default on the one that it is bound to."""

    def __init__(self, participant: Participant, database: DatabaseLike | None = None) -> None:
        self._replica = Replica(participant, database)

    def step(
        self,
        action: str,
        payload: object = None,
        *,
        kind: Kind = "compensable",
        inputs: Mapping[str, object] | None = None,
        transaction_id: str | None = None,
    ) -> Step:
        """A step of a new transaction, with a key of its own. Nothing runs yet."""
        participant = self._replica.participant
        if action not in participant.actions:
            action = action.removeprefix(f"{participant.name}.")
        action_named(participant, action)
        if kind not in _KINDS:
            raise ValueError(f"kind= is one of {', '.join(_KINDS)}, not {kind!r}.")
        uid = uuid.uuid4().hex
        command = wire.Command(
            key=f"{uid}.0",
            transaction_id=transaction_id or uid,
            participant=participant.name,
            step=f"{participant.name}.{action}",
            kind=_KINDS[kind],
            action=action,
            mode=pb.MODE_TCC if kind == "try" else pb.MODE_SAGA,
            payload=encode(payload),
        )
        encoded = {name: encode(value) for name, value in (inputs or {}).items()}
        return Step(self._replica, command, encoded)

    def close(self) -> None:
        self._replica.participant.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)


def _twist(request: Request, crash: CrashPoint) -> Twist | None:
    if crash not in _TWISTS or (crash == "before" and not isinstance(request, wire.ExecuteRequest)):
        raise ValueError(f'crash= is True or False, or "before" in execute(), not {crash!r}.')
    return _TWISTS[crash]


def _answer(delivery: Delivery) -> Answer:
    if delivery.error is not None:
        raise delivery.error
    return Answer(delivery)
