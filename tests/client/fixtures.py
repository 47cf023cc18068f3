"""One bank and one coordinator, shared by the tests of a folder."""

import socket
import uuid
from contextlib import contextmanager

import pytest

from amends import Client
from tests.client.bank import Bank
from tests.support.coordinator import Coordinator


@contextmanager
def running_bank(folder):
    with Bank(folder).serving() as bank:
        yield bank


@contextmanager
def running_coordinator(folder, bank):
    # The first error makes a transaction stuck, and only an operator's retry moves it again.
    settings = {"retry_max_attempts": 1, "stuck_probe": "1h", "clock_skew": "1s"}
    with Coordinator(folder, participants={"bank": bank.address}, **settings) as coordinator:
        yield coordinator


@pytest.fixture
def client(coordinator):
    with Client(coordinator.address) as client:
        yield client


@pytest.fixture
def id():
    return f"t-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def dead_address():
    """A port that is ours, and that refuses connections."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"
