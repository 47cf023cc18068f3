"""Why a call is turned down. The contract lists the status code of each reason."""

from enum import StrEnum


class Reason(StrEnum):
    INVALID_REQUEST = "INVALID_REQUEST"
    INVALID_PLAN = "INVALID_PLAN"
    UNKNOWN_PARTICIPANT = "UNKNOWN_PARTICIPANT"
    TRANSACTION_NOT_FOUND = "TRANSACTION_NOT_FOUND"
    STEP_NOT_FOUND = "STEP_NOT_FOUND"
    ID_REUSED = "ID_REUSED"
    STEP_REUSED = "STEP_REUSED"
    NOT_OPEN = "NOT_OPEN"
    NOT_RESOLVABLE = "NOT_RESOLVABLE"
    RESTORED = "RESTORED"
    OVERLOADED = "OVERLOADED"
    STOPPING = "STOPPING"
    LOG_UNAVAILABLE = "LOG_UNAVAILABLE"
    UNAUTHENTICATED = "UNAUTHENTICATED"
    OPERATORS_ONLY = "OPERATORS_ONLY"


class Rejected(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
