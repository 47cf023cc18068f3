from contextlib import ExitStack

import pytest
from sqlalchemy import create_engine

from amends import Client
from amends_demo import shop
from amends_demo.books import refill, sqlite_database
from docs.examples.bank import bank
from docs.examples.isolation import hotel, ledger
from docs.examples.provisioning.provisioning import provisioner
from tests.patterns import services
from tests.support.coordinator import Coordinator


@pytest.fixture(scope="package")
def shared_cloud():
    return services.WatchedCloud()


@pytest.fixture(scope="package")
def addresses(tmp_path_factory, shared_cloud):
    """Every participant, served in this process. Tests bind theirs to fresh databases."""
    folder = tmp_path_factory.mktemp("participants")
    participants = [
        *shop.PARTICIPANTS.values(),
        bank.north,
        bank.south,
        hotel.hotel,
        ledger.ledger,
        provisioner(shared_cloud),
        services.fraud,
        services.careless_hotel,
        services.careless_ledger,
    ]
    with ExitStack() as stack:
        served = {}
        for participant in participants:
            database = sqlite_database(folder, participant.name)
            stack.callback(database.dispose)
            participant.bind(database)
            participant.create_tables()
            served[participant.name] = stack.enter_context(participant.start("127.0.0.1:0")).address
        yield served


@pytest.fixture(scope="package")
def client(tmp_path_factory, addresses):
    with (
        Coordinator(tmp_path_factory.mktemp("coordinator"), participants=addresses) as coordinator,
        Client(coordinator.address) as client,
    ):
        yield client


@pytest.fixture
def give_database(addresses, new_database):
    """Binds participants to a new database that holds these tables and rows."""
    with ExitStack() as stack:

        def give(participants, tables, rows):
            database = create_engine(new_database())
            stack.callback(database.dispose)
            refill(database, tables, rows)
            for participant in participants:
                participant.bind(database)
            return database

        yield give
