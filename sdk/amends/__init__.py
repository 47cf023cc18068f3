"""Sagas and try-confirm-cancel across services: the SDK for callers and participants."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    pass

# Names load on first use, so that a caller does not pay for importing SQLAlchemy.
_EXPORTS: dict[str, tuple[str, ...]] = {}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

__all__: list[str] = []


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'amends' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_MODULE_OF[name]), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
