import itertools

import pytest
from sqlalchemy import create_engine

from amends.events.nats import Nats
from tests.events.helpers import notes
from tests.support.nats import NatsServer

_prefixes = itertools.count()


@pytest.fixture(
    params=[
        "sqlite",
        pytest.param("postgres", marks=pytest.mark.postgres),
        pytest.param("mariadb", marks=pytest.mark.mariadb),
    ]
)
def database_kind(request):
    return request.param


@pytest.fixture
def engine(new_database):
    """An engine as a service would make it, with a `notes` table, on each kind of database."""
    yield from _engine_with_notes(new_database())


@pytest.fixture
def sqlite(tmp_path):
    yield from _engine_with_notes(f"sqlite:///{tmp_path}/service.db")


@pytest.fixture(scope="session")
def nats_server():
    """Shared by tests that leave it running. Mark them `nats`."""
    with NatsServer() as server:
        yield server


@pytest.fixture
def broker(nats_server):
    """Streams of the test's own on the shared server."""
    return Nats(nats_server.url, prefix=f"test{next(_prefixes)}")


def _engine_with_notes(url):
    options = {"timeout": 30} if str(url).startswith("sqlite") else {}
    engine = create_engine(url, connect_args=options)
    notes.create(engine)
    yield engine
    engine.dispose()
