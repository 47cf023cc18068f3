"""Test one participant's actions through the real guard, with no coordinator or network."""

from amends.testing._harness import Answer, Harness, Step

__all__ = ["Answer", "Harness", "Step"]
