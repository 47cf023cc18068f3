import pytest

from tests.client.fixtures import client, id, running_bank

__all__ = ["client", "id"]


@pytest.fixture(scope="package")
def bank(tmp_path_factory):
    with running_bank(tmp_path_factory.mktemp("bank")) as bank:
        bank.broken = {"notify": "the <b>mail</b> server said secret-4711"}
        yield bank
