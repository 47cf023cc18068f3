"""`sweep`: runs a plan through its failures and crashes, and tells the shortest that breaks it."""

from amends_coordinator.testing.sweeping.search import SweepFailed, SweepReport, sweep

__all__ = ["SweepFailed", "SweepReport", "sweep"]
