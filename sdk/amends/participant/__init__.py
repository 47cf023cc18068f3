"""The SDK for a service that takes part in sagas and TCC transactions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from amends.participant.actions import Action
    from amends.participant.context import AsyncContext, Context
    from amends.participant.errors import Crash, SetupError
    from amends.participant.locks import is_locked, lock_holder
    from amends.participant.outcomes import Done, Pending, Refuse, RetryLater
    from amends.participant.participant import Participant
    from amends.participant.record import Phase
    from amends.participant.server import Server
    from amends.participant.tables import add_tables

__all__ = [
    "Action",
    "AsyncContext",
    "Context",
    "Crash",
    "Done",
    "Participant",
    "Pending",
    "Phase",
    "Refuse",
    "RetryLater",
    "Server",
    "SetupError",
    "add_tables",
    "is_locked",
    "lock_holder",
]

# Names load on first use, so that the pure guard can be imported without SQLAlchemy or gRPC.
_MODULE_OF = {
    "Action": "actions",
    "Participant": "participant",
    "Phase": "record",
    "Server": "server",
    "add_tables": "tables",
    **dict.fromkeys(("AsyncContext", "Context"), "context"),
    **dict.fromkeys(("Crash", "SetupError"), "errors"),
    **dict.fromkeys(("is_locked", "lock_holder"), "locks"),
    **dict.fromkeys(("Done", "Pending", "Refuse", "RetryLater"), "outcomes"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        return value
