"""Sends commands, and turns whatever comes back into an `Answer`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Self

import grpc
from google.protobuf import text_format
from google.protobuf.message import Message

from amends._shared.channels import PARTICIPANT_CHANNEL, toward
from amends._shared.security import bearer
from amends._shared.text import one_line
from amends.v1 import participant_pb2 as pb
from amends.v1.participant_pb2_grpc import ParticipantServiceStub
from amends_coordinator.testing.conformance.subject import Subject

# Outcomes beside those of the contract.
NO_ANSWER = "no_answer"
NO_OUTCOME = "no_outcome"
DENIED = "denied"
UNIMPLEMENTED = "unimplemented"

# The contract counts every failed call as an error. These are told apart because they do not
# show that the participant looked at the command, and so must not pass where an error is due.
_STATUS_OUTCOMES = {
    grpc.StatusCode.UNAVAILABLE: NO_ANSWER,
    grpc.StatusCode.DEADLINE_EXCEEDED: NO_ANSWER,
    grpc.StatusCode.CANCELLED: NO_ANSWER,
    grpc.StatusCode.UNAUTHENTICATED: DENIED,
    grpc.StatusCode.PERMISSION_DENIED: DENIED,
    grpc.StatusCode.UNIMPLEMENTED: UNIMPLEMENTED,
}
_DETAIL_CHARS = 200


@dataclass(frozen=True)
class Answer:
    # The name of the response's `outcome` field, or one of those above.
    outcome: str
    body: Message | None = None
    status: str = ""

    @classmethod
    def of(cls, response: Message) -> Self:
        outcome = response.WhichOneof("outcome")
        return cls(outcome, getattr(response, outcome)) if outcome else cls(NO_OUTCOME)

    @classmethod
    def of_failure(cls, error: grpc.RpcError) -> Self:
        status = f"gRPC status {error.code().name}: {error.details()}"
        return cls(_STATUS_OUTCOMES.get(error.code(), "error"), status=status)

    def __str__(self) -> str:
        if self.body is None:
            return one_line(self.status) or "a response with no outcome set"
        fields = text_format.MessageToString(self.body, as_one_line=True, as_utf8=True)
        return f"{self.outcome} ({one_line(fields, _DETAIL_CHARS)})" if fields else self.outcome


class Wire:
    """A connection to the participant, with the same options as a coordinator's."""

    def __init__(self, subject: Subject, token: str | None) -> None:
        self._metadata = bearer(token) if token else None
        self._timeout = subject.timeout.total_seconds()
        self._channel = (
            grpc.secure_channel(
                subject.address, subject.credentials, toward(subject.address, PARTICIPANT_CHANNEL)
            )
            if subject.credentials
            else grpc.insecure_channel(
                subject.address, toward(subject.address, PARTICIPANT_CHANNEL)
            )
        )
        self._stub = ParticipantServiceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def send(self, commands: Sequence[pb.BatchCommand], gap_seconds: float = 0) -> list[Answer]:
        """Each as a unary call of its own, without waiting for the one before."""
        calls: list[Any] = []
        for command in commands:
            if calls and gap_seconds:
                time.sleep(gap_seconds)
            calls.append(self._begin(command))
        return [self._finish(call) for call in calls]

    def batch(self, commands: Sequence[pb.BatchCommand]) -> list[pb.BatchReply] | Answer:
        """The replies, or why the call failed."""
        request = pb.BatchRequest(commands=commands)
        replies: list[pb.BatchReply] = []
        try:
            for response in self._stub.Batch(request, self._timeout, self._metadata):
                replies += response.replies
                if len(replies) > len(commands):
                    break
        except grpc.RpcError as error:
            return Answer.of_failure(error)
        return replies

    def stream(self, *batches: Sequence[pb.BatchCommand]) -> list[pb.BatchReply] | Answer:
        """The same for several batches in one call, each sent when the last has its replies."""
        requests: SimpleQueue[pb.StreamRequest | None] = SimpleQueue()
        call = self._stub.Stream(iter(requests.get, None), self._timeout, self._metadata)
        replies: list[pb.BatchReply] = []
        sent = 0
        try:
            for commands in batches:
                requests.put(pb.StreamRequest(commands=commands))
                sent += len(commands)
                for response in call:
                    replies += response.replies
                    if len(replies) >= sent:
                        break
        except grpc.RpcError as error:
            return Answer.of_failure(error)
        finally:
            requests.put(None)
        return replies

    def forget(self, participant: str, keys: Sequence[str]) -> Answer | None:
        """Why the call failed, if it did."""
        request = pb.ForgetRequest(participant=participant, keys=keys)
        try:
            self._stub.Forget(request, self._timeout, self._metadata)
        except grpc.RpcError as error:
            return Answer.of_failure(error)
        return None

    def _begin(self, command: pb.BatchCommand) -> Any:
        phase = str(command.WhichOneof("request"))
        rpc = getattr(self._stub, phase.capitalize())
        return rpc.future(getattr(command, phase), self._timeout, self._metadata)

    @staticmethod
    def _finish(call: Any) -> Answer:
        try:
            return Answer.of(call.result())
        except grpc.RpcError as error:
            return Answer.of_failure(error)
