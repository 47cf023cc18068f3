import uuid
from contextlib import ExitStack

import pytest

from amends import Client
from tests.cluster.nodes import Nodes
from tests.support.ledger import Ledger


@pytest.fixture(scope="package")
def ledger(tmp_path_factory):
    with Ledger(tmp_path_factory.mktemp("ledger")) as ledger:
        yield ledger


@pytest.fixture
def nodes(postgres, ledger, tmp_path):
    """A log of the test's own, with no node on it yet."""
    with Nodes(tmp_path, postgres.create_database(), ledger) as nodes:
        yield nodes


@pytest.fixture
def connect():
    """Gives a client of one node or of several."""
    with ExitStack() as stack:
        yield lambda *nodes: stack.enter_context(Client([node.address for node in nodes]))


@pytest.fixture
def id():
    return uuid.uuid4().hex
