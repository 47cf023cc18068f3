"""One command on its way through the participant."""

import re
from typing import Any, Protocol

from opentelemetry.trace import Span

from amends._shared.limits import MAX_KEY_CHARS, MAX_NAME_CHARS
from amends._shared.text import one_line
from amends.participant.actions import Action
from amends.participant.errors import CommandError
from amends.participant.record import Phase
from amends.participant.replies import Request, Response
from amends.v1 import participant_pb2 as pb
from amends.v1.transaction_pb2 import Mode, StepKind

_PHASE_OF = {
    pb.ExecuteRequest: Phase.EXECUTE,
    pb.ConfirmRequest: Phase.CONFIRM,
    pb.CompensateRequest: Phase.COMPENSATE,
}
_KINDS = frozenset(StepKind.values()) - {0}
_MODES = frozenset(Mode.values()) - {0}
is_key = re.compile(f"[!-~]{{1,{MAX_KEY_CHARS}}}").fullmatch


class Caller(Protocol):
    """Whoever waits for the answers of some jobs."""

    @property
    def has_left(self) -> bool: ...

    def answer(self, job: "Job", response: Response) -> None:
        """Called once for each job, from any thread."""


class Job:
    caller: Caller
    action: Action[..., Any] | None = None
    span: Span | None = None
    # Whether the answer came from an earlier command's record.
    replayed = False

    def __init__(self, request: Request, index: int = 0) -> None:
        self.request = request
        self.index = index
        self.phase = _PHASE_OF[type(request)]
        self.command = request.command

    def check(self, participant: str) -> None:
        command = self.command
        if not is_key(command.key):
            raise CommandError(
                "bad_command", f"A command's key is 1 to {MAX_KEY_CHARS} visible ASCII characters."
            )
        if command.kind not in _KINDS or command.mode not in _MODES:
            raise CommandError("bad_command", "A command must have a known kind and mode.")
        if command.participant != participant:
            raise wrong_participant(command.participant, participant)

    def check_expiry(self, now_ms: int) -> None:
        expiry = self.command.expire_time
        has_passed = expiry.seconds * 1000 + expiry.nanos // 1_000_000 <= now_ms
        if has_passed and self.command.HasField("expire_time"):
            raise CommandError(
                "expired",
                "The command expired before it could run. If this goes on, the participant is "
                "overloaded, or its clock is ahead of the coordinator's.",
            )

    def inputs(self) -> bytes | None:
        """As the record stores them."""
        request = self.request
        if not (isinstance(request, pb.ExecuteRequest) and request.inputs):
            return None
        return pb.ExecuteRequest(inputs=request.inputs).SerializeToString()


def wrong_participant(asked: str, participant: str) -> CommandError:
    return CommandError(
        "wrong_participant",
        f"This is the participant {participant!r}, not {one_line(asked, MAX_NAME_CHARS)!r}. "
        "Check that name's address in the coordinator's configuration.",
    )
