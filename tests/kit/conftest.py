import pytest
from sqlalchemy import create_engine, event

from tests.kit.bank import Bank


@pytest.fixture
def sqlite(tmp_path):
    """A function from a name to an engine. No test here cuts the power, so none waits for disk."""
    engines = []

    def make(name):
        engine = create_engine(f"sqlite:///{tmp_path}/{name}.db")
        event.listen(engine, "connect", _never_sync)
        engines.append(engine)
        return engine

    yield make
    for engine in engines:
        engine.dispose()


def _never_sync(connection, _):
    connection.execute("PRAGMA journal_mode=MEMORY")
    connection.execute("PRAGMA synchronous=OFF")


@pytest.fixture
def bank(sqlite):
    return Bank(sqlite("bank"))
