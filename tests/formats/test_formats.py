"""Each folder here holds what a released format stored. Never change or remove one."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from amends import Client
from tests.support.coordinator import Coordinator
from tests.support.ledger import Ledger

FORMATS = sorted(path.parent for path in Path(__file__).parent.glob("*/sqlite-log.sql"))
ENDINGS = {
    "finished": ("committed", ["do a"]),
    "pending": ("aborted", ["do a", "undo b", "undo a"]),
    "open": ("aborted", ["do a", "undo a"]),
    "pivoting": ("committed", ["do a", "do b"]),
    "confirming": ("committed", ["do a", "confirm a"]),
    "undoing": ("aborted", ["do a", "undo a"]),
}


def load_sqlite(dump, path):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(dump.read_text())


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_stored_data_opens_and_its_transactions_finish(
    folder, database_kind, new_database, request, tmp_path
):
    url, dump = new_database(), folder / f"{database_kind}-log.sql"
    if database_kind == "sqlite":
        load_sqlite(dump, url.removeprefix("sqlite:///"))
    else:
        with request.getfixturevalue("postgres").connect(url.rpartition("/")[2]) as connection:
            connection.execute(dump.read_text())
    load_sqlite(folder / f"{database_kind}-ledger.sql", tmp_path / "ledger.db")
    with (
        Ledger(tmp_path) as ledger,
        Coordinator(tmp_path, {"ledger": ledger.address}, url, retention="3650d") as coordinator,
        Client(coordinator.address) as client,
    ):
        assert {id: (client.wait(id).state, ledger.effects(id)) for id in ENDINGS} == ENDINGS
        finished = client.get("finished")
        assert finished.steps["a"].label == "large"
        assert finished.output("a", bytes) == f"{finished.uid}.0".encode()
