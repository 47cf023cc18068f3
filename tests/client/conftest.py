import pytest

from tests.client.fixtures import client, dead_address, id, running_bank, running_coordinator

__all__ = ["client", "dead_address", "id"]


@pytest.fixture(scope="package")
def bank(tmp_path_factory):
    with running_bank(tmp_path_factory.mktemp("bank")) as bank:
        yield bank


@pytest.fixture(scope="package")
def coordinator(tmp_path_factory, bank):
    with running_coordinator(tmp_path_factory.mktemp("coordinator"), bank) as coordinator:
        yield coordinator
