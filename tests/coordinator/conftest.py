import uuid

import grpc
import pytest

from amends import Client
from amends.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from tests.support.coordinator import Coordinator
from tests.support.ledger import Ledger


@pytest.fixture(scope="package")
def ledger(tmp_path_factory):
    with Ledger(tmp_path_factory.mktemp("ledger")) as ledger:
        yield ledger


@pytest.fixture(
    scope="module", params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)]
)
def coordinator(request, ledger, tmp_path_factory):
    """Shared by a module's tests. One that kills it must start it again."""
    is_postgres = request.param == "postgres"
    with Coordinator(
        tmp_path_factory.mktemp("coordinator"),
        {"ledger": ledger.address},
        request.getfixturevalue("postgres").create_database() if is_postgres else None,
        retry_initial_backoff="5ms",
        retry_max_backoff="20ms",
        retry_max_attempts=4,
        stuck_probe="1h",
        lease="1s",
    ) as coordinator:
        yield coordinator


@pytest.fixture
def client(coordinator):
    with Client(coordinator.address) as client:
        yield client


@pytest.fixture
def stub(coordinator):
    with grpc.insecure_channel(coordinator.address) as channel:
        yield CoordinatorServiceStub(channel)


@pytest.fixture
def id():
    return uuid.uuid4().hex
