"""The pytest plugin. Every pytest run imports it, so it loads nothing until a test asks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from amends_coordinator.testing.embedded import EmbeddedCoordinator


@pytest.fixture
def embedded_coordinator() -> Iterator[Callable[..., "EmbeddedCoordinator"]]:
    """Call it with a list of participants for an Amends coordinator that ends with the test."""
    from amends_coordinator.testing.embedded import EmbeddedCoordinator

    with ExitStack() as stack:

        def start(*arguments: Any, **settings: Any) -> EmbeddedCoordinator:
            return stack.enter_context(EmbeddedCoordinator(*arguments, **settings))

        yield start
