import pytest

from tests.support.mariadb import MariaDb
from tests.support.postgres import Postgres


@pytest.fixture(scope="session")
def postgres():
    """Shared by all tests, which must leave it running. Mark them `postgres`."""
    # No test cuts the power, so the wait for the disk would prove nothing.
    with Postgres(fsync="off") as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    """Shared like `postgres`. Mark its tests `mariadb`."""
    with MariaDb() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def database_kind(request):
    return request.param


@pytest.fixture
def new_database(database_kind, request, tmp_path):
    """A function that gives the URL of a new, empty database. The test runs on each kind."""
    if database_kind != "sqlite":
        return request.getfixturevalue(database_kind).create_database
    names = iter(range(1000))
    return lambda: f"sqlite:///{tmp_path}/{next(names)}.db"
