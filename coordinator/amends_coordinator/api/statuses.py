"""The gRPC status of each reason for turning a call down."""

from google.protobuf.any_pb2 import Any
from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode

from amends._shared.text import one_line
from amends_coordinator.core.errors import Reason, Rejected

# Metadata has a small limit, past which the status code itself changes.
_MAX_MESSAGE_BYTES = 1200

CODES = {
    Reason.INVALID_REQUEST: StatusCode.INVALID_ARGUMENT,
    Reason.INVALID_PLAN: StatusCode.INVALID_ARGUMENT,
    Reason.UNKNOWN_PARTICIPANT: StatusCode.INVALID_ARGUMENT,
    Reason.TRANSACTION_NOT_FOUND: StatusCode.NOT_FOUND,
    Reason.STEP_NOT_FOUND: StatusCode.NOT_FOUND,
    Reason.ID_REUSED: StatusCode.ALREADY_EXISTS,
    Reason.STEP_REUSED: StatusCode.ALREADY_EXISTS,
    Reason.NOT_OPEN: StatusCode.FAILED_PRECONDITION,
    Reason.NOT_RESOLVABLE: StatusCode.FAILED_PRECONDITION,
    Reason.RESTORED: StatusCode.FAILED_PRECONDITION,
    Reason.OVERLOADED: StatusCode.RESOURCE_EXHAUSTED,
    Reason.STOPPING: StatusCode.UNAVAILABLE,
    Reason.LOG_UNAVAILABLE: StatusCode.UNAVAILABLE,
    Reason.UNAUTHENTICATED: StatusCode.UNAUTHENTICATED,
    Reason.OPERATORS_ONLY: StatusCode.PERMISSION_DENIED,
}


def code_number(rejection: Rejected) -> int:
    number: int = CODES[rejection.reason].value[0]
    return number


def short_message(rejection: Rejected) -> str:
    text = one_line(str(rejection), _MAX_MESSAGE_BYTES)
    return text.encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore")


def rich_status(rejection: Rejected) -> status_pb2.Status:
    detail = Any()
    detail.Pack(error_details_pb2.ErrorInfo(domain="amends", reason=rejection.reason.value))
    return status_pb2.Status(
        code=code_number(rejection), message=short_message(rejection), details=[detail]
    )
