"""Tools for testing your own plans and participants."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from amends_coordinator.testing.embedded import EmbeddedCoordinator
    from amends_coordinator.testing.sweeping import SweepFailed, SweepReport, sweep

__all__ = ["EmbeddedCoordinator", "SweepFailed", "SweepReport", "sweep"]

# Names load on first use, since pytest imports this package at every start, for its plugin.
_MODULE_OF = {**dict.fromkeys(__all__, "sweeping"), "EmbeddedCoordinator": "embedded"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
