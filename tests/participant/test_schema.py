import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import Column, MetaData, String, create_engine, inspect, select, text

from amends import Participant, SetupError, add_tables
from amends.participant.database import Database
from amends.participant.schema import Schema, versions
from amends.participant.tables import SCHEMA
from tests.participant.rig import at_once, compensate, only, outcome


@pytest.fixture
def engine(new_database):
    made = create_engine(new_database())
    yield made
    made.dispose()


def own_metadata():
    metadata = MetaData()
    add_tables(metadata)
    add_tables(metadata)
    return metadata


def columns(engine):
    inspector = inspect(engine)
    return {
        table: [
            (column["name"], repr(column["type"]), column["nullable"])
            for column in inspector.get_columns(table)
        ]
        + inspector.get_pk_constraint(table)["constrained_columns"]
        for table in inspector.get_table_names()
    }


def test_the_migrations_make_exactly_the_declared_tables(engine):
    Participant("bank", engine).create_tables()
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), own_metadata()) == []
    migrated = columns(engine)
    own_metadata().drop_all(engine)
    own_metadata().create_all(engine)
    assert migrated == columns(engine) != {}


def test_tables_from_the_service_s_own_migrations_work_and_can_be_handed_over(engine):
    own_metadata().create_all(engine)
    with Participant("bank", engine) as bank:
        assert outcome(bank.handle(compensate())) == "nothing_to_undo"
        bank.create_tables()
        assert bank.record("a.0").state == "tombstone"


def test_many_replicas_can_create_the_tables_at_once(new_database):
    url = new_database()
    at_once(Participant.create_tables, [Participant("bank", url) for _ in range(6)])
    with Participant("bank", url) as bank, bank.engine.connect() as connection:
        assert connection.execute(select(versions)).all() == [("participant", 1)]


def test_a_later_release_upgrades_once_and_this_one_then_refuses_the_tables(engine):
    bank, runs = Participant("bank", engine), []
    bank.create_tables()
    later = own_metadata()
    later.tables["amends_steps"].append_column(Column("note", String(8)))

    def add_note(connection):
        runs.append(connection.execute(text("ALTER TABLE amends_steps ADD note VARCHAR(8)")))

    newer = Schema("participant", later, [*SCHEMA.migrations, add_note])
    with pytest.raises(SetupError, match="lacks note"):
        newer.check(Database(engine))
    newer.upgrade(Database(engine))
    newer.upgrade(Database(engine))
    assert len(runs) == 1
    for call in (bank.create_tables, lambda: bank.start("127.0.0.1:0")):
        with pytest.raises(SetupError, match=r"at version 2.*Upgrade amends"):
            call()


@only("sqlite")
def test_missing_tables_are_named_at_start(engine):
    with pytest.raises(SetupError, match=r"amends_\w+ is missing.*create_tables"):
        Participant("bank", engine).start("127.0.0.1:0")


@pytest.mark.parametrize("how", ["argument", "option"])
def test_an_autocommit_engine_is_turned_down(storage, how):
    if how == "argument":
        engine = create_engine(storage.url, isolation_level="AUTOCOMMIT")
    else:
        engine = create_engine(storage.url).execution_options(isolation_level="AUTOCOMMIT")
    with pytest.raises(SetupError, match="autocommit mode"):
        Participant("bank", engine).start("127.0.0.1:0")


def test_creating_tables_leaves_no_connection_for_a_fork_to_inherit(engine):
    Participant("bank", engine).create_tables()
    assert engine.pool.checkedin() == engine.pool.checkedout() == 0
