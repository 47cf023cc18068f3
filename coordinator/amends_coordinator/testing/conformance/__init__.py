"""Checks a participant in any language against the contract, over gRPC.

It runs the participant's real actions, so point it at a test instance only.
"""

from amends_coordinator.testing.conformance.runner import Result, Status, check_participant
from amends_coordinator.testing.conformance.subject import CannotCheck, Role, Subject

__all__ = ["CannotCheck", "Result", "Role", "Status", "Subject", "check_participant"]
