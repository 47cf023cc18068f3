import pytest

from tests.participant.rig import Rig, Storage

KINDS = [
    "sqlite",
    pytest.param("postgres", marks=pytest.mark.postgres),
    pytest.param("mariadb", marks=pytest.mark.mariadb),
]


@pytest.fixture(params=KINDS)
def database_kind(request):
    return request.param


@pytest.fixture(scope="session")
def storages():
    """One database of each kind for the whole suite, emptied before each test."""
    made = {}
    yield made
    for storage in made.values():
        storage.engine.dispose()


@pytest.fixture
def storage(database_kind, storages, request, tmp_path_factory):
    if database_kind not in storages:
        if database_kind == "sqlite":
            url = f"sqlite:///{tmp_path_factory.mktemp('participant')}/service.db"
        else:
            url = request.getfixturevalue(database_kind).create_database()
        storages[database_kind] = Storage(database_kind, url)
    return storages[database_kind].emptied()


@pytest.fixture
def rig(storage):
    with Rig(storage, storage.url) as made:
        yield made


@pytest.fixture
def async_rig(storage):
    with Rig(storage, storage.async_url) as made:
        yield made


@pytest.fixture(params=["sync", "async"])
def any_rig(request, storage):
    """On a sync engine, and on an async one."""
    with Rig(storage, storage.url if request.param == "sync" else storage.async_url) as made:
        yield made
