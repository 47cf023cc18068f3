import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from amends import Saga
from amends_coordinator.core import records, requests
from amends_coordinator.runtime.saver import Saver
from amends_coordinator.runtime.threads import LogUnavailable
from amends_coordinator.store import cluster, retention, tables
from amends_coordinator.store.errors import LogError
from amends_coordinator.store.log import Log
from amends_coordinator.store.schema import VERSION_TABLE
from tests.coordinator.script import AUDIT, POLICY

NOW = 1_000_000


@pytest.fixture
def log(new_database):
    with Log(new_database()) as log:
        yield log


def started(id, payload=b"", uid="uid"):
    return requests.start(id, uid, Saga("plan").step("p.a", payload).to_proto(), {"p"}, POLICY, NOW)


def store(log, tx, holder="node", token=1):
    save = records.begin_save(tx, holder, NOW)
    if log.write([save], token):
        return False
    records.saved(tx, save)
    return True


def loaded(log, id):
    return records.take_over(log.load([id])[id], POLICY, NOW)


@pytest.mark.postgres
def test_the_event_loop_saves_large_batches_and_outlives_its_connection(postgres):
    payloads = {str(number): bytes([number]) * 1_000_000 for number in range(16)}
    saves = [records.begin_save(started(*each), "node", NOW) for each in payloads.items()]

    async def scenario():
        saver = Saver(log)
        assert await saver.write(saves[:1], 1) == set()
        with postgres.connect() as connection:
            pid = saver._idle[0]._libpq.backend_pid
            connection.execute("SELECT pg_terminate_backend(%s, 60000)", [pid])
        with pytest.raises(LogUnavailable):
            await saver.write(saves, 2)
        assert await saver.write(saves, 2) == {"0"}
        saver.close()

    with Log(postgres.create_database()) as log:
        asyncio.run(scenario())
        for id, payload in payloads.items():
            assert loaded(log, id).graph.steps[0].spec.payload.raw == payload


def test_the_migrations_make_exactly_the_tables_that_the_code_declares(log):
    with log.backend.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []
    names = [column.name for column in tables.transactions.columns]
    assert tuple(names[: len(records.Row._fields)]) == records.Row._fields


def test_a_log_from_a_newer_release_is_refused(new_database):
    url = new_database()
    with Log(url) as log:
        log.change(sa.text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))
    with pytest.raises(LogError, match=r"format 9999.*upgrade"):
        Log(url)


@pytest.mark.parametrize("id", ["a", "A ", "\"'\\%_é😀", "😀" * 255])
@pytest.mark.parametrize("payload", [b"\0\xff", bytes(range(256)) * 40])
def test_a_record_comes_back_as_it_was_saved(log, id, payload):
    save = records.begin_save(started(id, payload), "node", NOW)
    assert log.write([save], 1) == set()
    assert log.load([id, "other"]) == {
        id: records.Record(save.row, (save.part or b"") + save.row.tail),
        "other": None,
    }


def test_of_two_nodes_that_save_one_version_only_the_first_wins(log):
    store(log, started("id"))
    first, second = loaded(log, "id"), loaded(log, "id")
    for tx in (first, second):
        requests.retry(tx, AUDIT, NOW)
        tx.unsaved.append(tx.origin.__class__(tracestate=f"{id(tx)}" * 999).SerializeToString())
    assert store(log, first, token=2)
    assert not store(log, second, token=3)
    assert loaded(log, "id").origin.tracestate.startswith(str(id(first)))


def test_a_write_can_be_repeated_and_names_only_its_losers(log):
    store(log, started("taken"))
    saves = [records.begin_save(started(id, bytes(9999)), "n", NOW) for id in ("new", "taken")]
    assert log.write(saves, 7) == {"taken"}
    assert log.write(saves, 7) == {"taken"}
    assert len(log.read(sa.select(tables.parts))) == 1


def test_a_stale_holder_cannot_write_over_a_new_transaction_with_the_same_id(log):
    stale = started("id", bytes(9999), uid="old")
    store(log, stale)
    log.change(sa.update(tables.transactions).values(retained_ms=1))
    retention.delete(log, ["id"], 2)
    assert log.read(sa.select(tables.parts)) == []
    store(log, started("id", uid="new"), token=2)
    retention.delete(log, ["id"], 2)
    assert not store(log, stale, token=3)
    assert loaded(log, "id").uid == "new"


@pytest.mark.postgres
def test_a_held_transaction_is_due_only_once_its_holder_has_no_lease(postgres):
    with Log(postgres.create_database()) as log:
        store(log, started("id"), holder="first")
        assert cluster.renew_lease(log, "first", 600_000) == ["first"]
        assert log.due("second", NOW + 10_000, 10) == []
        cluster.renew_lease(log, "first", -1)
        assert log.due("second", NOW + 10_000, 10) == ["id"]


@pytest.mark.postgres
def test_nodes_that_start_together_migrate_once(postgres):
    url, together = postgres.create_database(), threading.Barrier(4)

    def start(_):
        together.wait()
        with Log(url) as log:
            return log.load(["id"])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(start, range(4))) == [{"id": None}] * 4


def test_saves_wait_for_the_disk(new_database, database_kind, request):
    url = new_database()
    if database_kind == "postgres":
        with request.getfixturevalue("postgres").connect() as connection:
            connection.execute(
                f"ALTER DATABASE {url.rsplit('/', 1)[1]} SET synchronous_commit = off"
            )
    question, answer = {
        "sqlite": ("PRAGMA synchronous", 2),
        "postgres": ("SHOW synchronous_commit", "on"),
    }[database_kind]
    with Log(url) as log:
        assert log.read(sa.text(question))[0][0] == answer


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("sqlite://", "plain file"),
        ("sqlite:////no/such/folder/log.db", "does not exist"),
        ("mysql://user:hunter2@host/db", "must be a URL such as"),
        ("hunter2", "must be a URL such as"),
    ],
)
def test_a_database_that_cannot_hold_the_log_is_named_without_its_password(url, words):
    with pytest.raises(LogError, match=words) as raised:
        Log(url)
    assert "hunter2" not in str(raised.value)
