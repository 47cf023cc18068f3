"""Sagas and try-confirm-cancel across services: the SDK for callers and participants."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from amends._shared.exporting import configure_tracing
    from amends._shared.security import Tls
    from amends.client import (
        Aborted,
        AmendsError,
        AsyncClient,
        CallError,
        Client,
        Decision,
        IdReused,
        InvalidPlan,
        InvalidRequest,
        NoOutput,
        NotAllowed,
        NotFound,
        Overloaded,
        Plan,
        Resolution,
        Retry,
        Saga,
        State,
        StillRunning,
        Tcc,
        Transaction,
        Unavailable,
        Undecided,
        WrongState,
    )
    from amends.participant import (
        AsyncContext,
        Context,
        Done,
        Participant,
        Pending,
        Refuse,
        RetryLater,
        SetupError,
        add_tables,
        is_locked,
        lock_holder,
    )

__all__ = [
    "Aborted",
    "AmendsError",
    "AsyncClient",
    "AsyncContext",
    "CallError",
    "Client",
    "Context",
    "Decision",
    "Done",
    "IdReused",
    "InvalidPlan",
    "InvalidRequest",
    "NoOutput",
    "NotAllowed",
    "NotFound",
    "Overloaded",
    "Participant",
    "Pending",
    "Plan",
    "Refuse",
    "Resolution",
    "Retry",
    "RetryLater",
    "Saga",
    "SetupError",
    "State",
    "StillRunning",
    "Tcc",
    "Tls",
    "Transaction",
    "Unavailable",
    "Undecided",
    "WrongState",
    "add_tables",
    "configure_tracing",
    "is_locked",
    "lock_holder",
]

# Names load on first use, so that a caller does not pay for importing SQLAlchemy.
_MODULE_OF = {
    **dict.fromkeys(__all__, "amends.client"),
    **dict.fromkeys(
        ("Context", "Done", "Participant", "Pending", "Refuse", "RetryLater", "add_tables"),
        "amends.participant",
    ),
    **dict.fromkeys(
        ("AsyncContext", "SetupError", "is_locked", "lock_holder"), "amends.participant"
    ),
    "Tls": "amends._shared.security",
    "configure_tracing": "amends._shared.exporting",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'amends' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_MODULE_OF[name]), name)
        return value


def __dir__() -> list[str]:
    return list(__all__)
