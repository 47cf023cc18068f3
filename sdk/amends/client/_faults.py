"""What a failed attempt means: whether to repeat it, and what to raise if not."""

from contextlib import suppress
from typing import Any, Self

import grpc
from grpc import StatusCode

from amends.client import _errors as errors
from amends.v1.coordinator_pb2 import StartError

_CODES = {code.value[0]: code for code in StatusCode}

_BY_REASON: dict[str, type[errors.CallError]] = {
    "INVALID_PLAN": errors.InvalidPlan,
    "UNKNOWN_PARTICIPANT": errors.InvalidPlan,
}
_BY_CODE: dict[StatusCode, type[errors.CallError]] = {
    StatusCode.INVALID_ARGUMENT: errors.InvalidRequest,
    StatusCode.RESOURCE_EXHAUSTED: errors.InvalidRequest,
    StatusCode.ALREADY_EXISTS: errors.IdReused,
    StatusCode.NOT_FOUND: errors.NotFound,
    StatusCode.FAILED_PRECONDITION: errors.WrongState,
    StatusCode.UNAUTHENTICATED: errors.NotAllowed,
    StatusCode.PERMISSION_DENIED: errors.NotAllowed,
}

# A node that stops cancels the calls that it still holds.
_NODE_LOST = (StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.DEADLINE_EXCEEDED)
# gRPC tells these cases apart in its text alone.
_STREAM_CUT = ("Stream removed", "RST_STREAM")
_NOT_CONNECTED = ("failed to connect to all addresses", "DNS resolution", "errors resolving")
_TOO_LARGE = "larger than max"


class Fault(Exception):
    """One failed attempt. Callers never see it."""

    def __init__(self, code: StatusCode, message: str, reason: str = "") -> None:
        super().__init__(code, message, reason)
        self.code = code
        self.message = message
        self.reason = reason

    @classmethod
    def from_rpc(cls, error: grpc.RpcError) -> Self:
        return cls(error.code(), error.details() or "", _reason_of(error))

    @classmethod
    def from_start(cls, error: StartError) -> Self:
        return cls(_CODES.get(error.code, StatusCode.UNKNOWN), error.message, error.reason)

    @property
    def node_lost(self) -> bool:
        """The outcome is unknown, and another node may do better."""
        return self.code in _NODE_LOST or self._grpc_says(*_STREAM_CUT)

    @property
    def never_sent(self) -> bool:
        return self.code is StatusCode.UNAVAILABLE and self._grpc_says(*_NOT_CONNECTED)

    @property
    def overloaded(self) -> bool:
        return self.code is StatusCode.RESOURCE_EXHAUSTED and not self._grpc_says(_TOO_LARGE)

    def error(self, address: str) -> errors.CallError:
        """For a fault that a repeat would not mend."""
        kind = _BY_REASON.get(self.reason) or _BY_CODE.get(self.code, errors.CallError)
        if self.reason:
            return kind(self.message, self.reason)
        if self.code is StatusCode.UNIMPLEMENTED:
            return kind(
                f"The server at {address} is not an Amends coordinator. "
                "Give the address of `amends serve`, not that of a participant."
            )
        if self._grpc_says(_TOO_LARGE):
            return kind(
                f"The request is too large: a plan holds at most 16 MiB. {self.message}. "
                "Keep large data elsewhere, and pass a reference to it."
            )
        return kind(f"The call to {address} failed with {self.code.name}: {self.message}")

    def _grpc_says(self, *phrases: str) -> bool:
        # With a reason, the text is the coordinator's, and may quote anything.
        return not self.reason and any(phrase in self.message for phrase in phrases)


def _reason_of(error: Any) -> str:
    from google.rpc.error_details_pb2 import ErrorInfo  # type: ignore[import-untyped,unused-ignore]
    from grpc_status import rpc_status

    info = ErrorInfo()
    # ValueError: a proxy changed the status but kept the details.
    with suppress(ValueError):
        if status := rpc_status.from_call(error):
            for detail in status.details:
                if detail.Unpack(info) and info.domain == "amends":
                    return str(info.reason)
    return ""
