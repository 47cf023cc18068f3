"""The commands that checks send, and how a report names them."""

import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from enum import StrEnum

from amends.participant import Phase
from amends.v1 import participant_pb2 as pb
from amends.v1.transaction_pb2 import Payload
from amends_coordinator.testing.conformance.subject import PLACEHOLDER, Role, Sample, Subject

# Far enough either way that the two machines' clocks need not agree.
_LIFE = timedelta(hours=1)


class Flaw(StrEnum):
    EXPIRED = "expired"
    UNKNOWN_ACTION = "for an unknown action"
    WRONG_PARTICIPANT = "for another participant"


def new_uid() -> str:
    return secrets.token_hex(13)


@dataclass(frozen=True)
class Key:
    # What the report calls it.
    name: str
    text: str
    transaction_id: str
    sample: Sample
    unique: str = field(default_factory=new_uid)


@dataclass(frozen=True)
class Command:
    phase: Phase
    key: Key
    # In place of the key's own.
    sample: Sample | None = None
    flaw: Flaw | None = None

    def __str__(self) -> str:
        text = f"{self.phase.capitalize()} {self.key.name}"
        if self.sample or self.key.sample is not Sample.GOOD:
            text += f" with --{self.sample or self.key.sample}"
        return f"{text} ({self.flaw})" if self.flaw else text

    def message(self, subject: Subject, role: Role) -> pb.BatchCommand:
        command = pb.Command(
            key=self.key.text,
            transaction_id=self.key.transaction_id,
            participant=subject.participant,
            step=f"{subject.participant}.{subject.action}",
            kind=role.kind,
            action=subject.action,
            mode=role.mode,
            payload=self._filled(subject.sample(self.sample or self.key.sample) or Payload()),
        )
        life = -_LIFE if self.flaw is Flaw.EXPIRED else _LIFE
        command.expire_time.FromDatetime(datetime.now(UTC) + life)
        if self.flaw is Flaw.UNKNOWN_ACTION:
            command.action = "conformance-unknown"
        if self.flaw is Flaw.WRONG_PARTICIPANT:
            command.participant = "conformance-nobody"
        if self.phase is Phase.CONFIRM:
            return pb.BatchCommand(confirm=pb.ConfirmRequest(command=command))
        if self.phase is Phase.COMPENSATE:
            return pb.BatchCommand(compensate=pb.CompensateRequest(command=command))
        inputs = {name: self._filled(value) for name, value in subject.inputs.items()}
        return pb.BatchCommand(execute=pb.ExecuteRequest(command=command, inputs=inputs))

    def _filled(self, payload: Payload) -> Payload:
        if not payload.json:
            return payload
        return Payload(json=payload.json.replace(PLACEHOLDER, self.key.unique))
