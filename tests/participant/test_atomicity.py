"""A handler cannot part its effects from the record, and neither can the database's faults."""

import asyncio
import random
import threading
from contextlib import suppress

import grpc
import pytest
from sqlalchemy import create_engine, event, select, text
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from amends import Refuse
from amends.participant import libpq
from tests.participant.rig import (
    LONG,
    PIVOT,
    Account,
    Effect,
    Gate,
    Rig,
    at_once,
    compensate,
    execute,
    only,
    outcome,
    write,
)
from tests.support.waiting import wait_until

HARMLESS = {
    "commit": lambda session: session.commit(),
    "close": lambda session: session.close(),
    "reset": lambda session: session.reset(),
    "connection commit": lambda session: session.connection().commit(),
    "connection close": lambda session: session.connection().close(),
    "session transaction commit": lambda session: session.get_transaction().commit(),
    "open savepoint": lambda session: session.begin_nested(),
}
FATAL = {
    "rollback": lambda session: session.rollback(),
    "rollback if begun": lambda session: session.in_transaction() and session.rollback(),
    "session invalidate": lambda session: session.invalidate(),
    "invalidate": lambda session: session.connection().invalidate(),
    "connection rollback": lambda session: session.connection().rollback(),
    "transaction commit": lambda session: session.connection().get_transaction().commit(),
    "COMMIT": lambda session: session.execute(text("COMMIT")),
    "driver rollback": lambda session: session.connection().exec_driver_sql(" rollback"),
}


def write_as_text(session, what):
    session.execute(text("INSERT INTO effects (what) VALUES (:what)"), {"what": what})


# Plain SQL takes a way of its own through the session.
either_way = pytest.mark.parametrize("first_write", [write, write_as_text])


def meddling_action(rig, first_write):
    @rig.bank.transactional("pay")
    def pay(ctx, order):
        first_write(ctx.session, "before")
        with suppress(Exception):
            {**HARMLESS, **FATAL}[order["how"]](ctx.session)
        with suppress(Exception):
            ctx.session.add(Effect(what="after"))
        if order.get("refuse"):
            raise Refuse


@either_way
def test_a_handler_that_commits_or_closes_still_commits_with_its_record_or_not_at_all(
    any_rig, first_write
):
    meddling_action(any_rig, first_write)
    for how in HARMLESS:
        any_rig.storage.emptied()
        refusing = execute("a.0", payload={"how": how, "refuse": True}, kind=PIVOT)
        assert (any_rig.says(refusing), any_rig.effects()) == ("refused", []), how
        passing = execute("b.0", payload={"how": how}, kind=PIVOT)
        assert (any_rig.says(passing), any_rig.effects()) == ("done", ["before", "after"]), how


@either_way
def test_a_handler_that_ends_its_transaction_fails_with_no_effect(any_rig, first_write):
    meddling_action(any_rig, first_write)
    for how in FATAL:
        assert any_rig.says(execute(payload={"how": how}, kind=PIVOT)) == "error", how
        assert any_rig.effects() == any_rig.states() == [], how
    assert any_rig.storage.open_transactions() == 0


@only("sqlite")
def test_plain_sql_sees_the_session_s_objects_and_reaches_its_listeners(rig):
    @rig.bank.transactional("pay", read_only=True)
    def pay(ctx):
        ctx.session.rollback()
        write_as_text(ctx.session, "first")
        ctx.session.add(Effect(what="second"))
        ctx.session.flush()
        write_as_text(ctx.session, "third")

    def note(session, transaction, connection):
        write(connection, "begun")

    assert rig.says(execute("a.0")) == "done"
    event.listen(Session, "after_begin", note)
    rig.callback(event.remove, Session, "after_begin", note)
    assert rig.says(execute("b.0")) == "done"
    assert rig.effects() == ["first", "second", "third", "begun", "first", "second", "third"]


def test_a_handler_can_roll_back_a_failed_flush_and_refuse_after_plain_sql(any_rig):
    @any_rig.bank.transactional("pay")
    def pay(ctx):
        ctx.session.execute(text("INSERT INTO effects (id, what) VALUES (1, 'first')"))
        ctx.session.add(Effect(id=1, what="again"))
        try:
            ctx.session.flush()
        except IntegrityError:
            ctx.session.rollback()
            raise Refuse("exists") from None

    assert (any_rig.says(execute(kind=PIVOT)), any_rig.effects()) == ("refused", [])


@only("postgres")
def test_a_handler_that_closes_the_pool_s_connection_harms_no_step_that_gets_it_next(rig):
    closed, begun = Gate(), Gate()

    @rig.bank.transactional("close", read_only=True)
    def close(ctx):
        ctx.session.connection().connection.close()
        closed.pass_through()

    @rig.bank.transactional("pay", read_only=True)
    def pay(ctx):
        write(ctx.session, "before")
        begun.pass_through()
        write(ctx.session, "after")

    closing = rig.in_background(execute("a.0", "close"))
    closed.wait_until_reached()
    paying = rig.in_background(execute("b.0"))
    begun.wait_until_reached()
    closed.open()
    assert outcome(closing.result(LONG)) == "error"
    begun.open()
    assert outcome(paying.result(LONG)) == "done"
    assert (rig.states(), rig.effects()) == (["done"], ["before", "after"])


def add_duplicate(session):
    session.execute(Account.__table__.insert().values(name="a", version=1))
    session.execute(Account.__table__.insert().values(name="a", version=1))


def test_a_handler_can_refuse_or_recover_after_a_database_error(any_rig):
    @any_rig.bank.transactional("pay")
    def pay(ctx, recover):
        write(ctx.session, "pay")
        if recover:
            with suppress(IntegrityError), ctx.session.begin_nested():
                add_duplicate(ctx.session)
            return
        try:
            add_duplicate(ctx.session)
        except IntegrityError:
            raise Refuse("exists") from None

    assert any_rig.says(execute("a.0", payload=False, kind=PIVOT)) == "refused"
    assert any_rig.says(execute("b.0", payload=True, kind=PIVOT)) == "done"
    assert (any_rig.effects(), any_rig.storage.read(select(Account.name))) == (["pay"], [])


@only("postgres")
def test_a_swallowed_error_that_spoiled_the_transaction_is_not_done(any_rig):
    @any_rig.bank.transactional("pay")
    def pay(ctx):
        with suppress(IntegrityError):
            add_duplicate(ctx.session)

    assert any_rig.send(execute(kind=PIVOT)).error.code == "transaction_lost"


@only("postgres")
def test_a_commit_that_fails_is_not_done(any_rig):
    @any_rig.bank.transactional("pay")
    def pay(ctx):
        ctx.session.execute(text("CREATE TEMP TABLE t (n int UNIQUE INITIALLY DEFERRED)"))
        ctx.session.execute(text("INSERT INTO t VALUES (1), (1)"))

    assert any_rig.send(execute(kind=PIVOT)).error.code == "IntegrityError"
    assert any_rig.states() == []


@only("mariadb")
def test_a_statement_that_commits_implicitly_leaves_an_interrupted_attempt(rig):
    @rig.bank.transactional("pay")
    def pay(ctx):
        write(ctx.session, "pay")
        ctx.session.execute(text("DROP TABLE IF EXISTS absent"))

    pay.compensate(lambda ctx: write(ctx.session, "refund"))
    assert rig.send(execute()).error.code == "transaction_lost"
    assert rig.says(compensate()) == "undone"
    assert rig.effects() == ["pay", "refund"]


@only("sqlite")
def test_a_session_that_outlives_its_handler_is_useless(rig):
    kept = []
    rig.bank.transactional("pay", read_only=True)(lambda ctx: kept.append(ctx.session))
    rig.send(execute())
    with pytest.raises(Exception, match="after its handler had ended"):
        write(kept[0], "late")


def test_the_service_s_own_sessionmaker_and_default_engine_are_used_as_they_are(storage):
    class OwnSession(Session):
        pass

    engine = create_engine(storage.url)
    with Rig(storage, sessionmaker(engine, class_=OwnSession, info={"tenant": 7})) as rig:
        rig.callback(engine.dispose)

        @rig.bank.transactional("pay")
        def pay(ctx, refuse):
            with ctx.session.begin_nested():
                write(ctx.session, f"{isinstance(ctx.session, OwnSession)} {ctx.session.info}")
            ctx.session.commit()
            if refuse:
                raise Refuse

        assert rig.says(execute("a.0", payload=True, kind=PIVOT)) == "refused"
        assert rig.says(execute("b.0", payload=False, kind=PIVOT)) == "done"
        assert rig.effects() == ["True {'tenant': 7}"]


def test_async_handlers_use_an_async_session(async_rig):
    @async_rig.bank.transactional("pay")
    async def pay(ctx, refuse):
        await write(ctx.session, "pay")
        await ctx.session.commit()
        ctx.session.add(Effect(what="added"))
        await ctx.session.close()
        if refuse:
            raise Refuse

    @async_rig.bank.external("mail", read_only=True)
    async def mail(ctx):
        async def note(session):
            await write(session, "mailed")

        ctx.on_done(note)

    assert async_rig.says(execute("a.0", payload=True, kind=PIVOT)) == "refused"
    assert async_rig.says(execute("b.0", payload=False, kind=PIVOT)) == "done"
    assert async_rig.says(execute("b.1", "mail")) == "done"
    assert async_rig.effects() == ["pay", "added", "mailed"]


@pytest.mark.parametrize("victim", ["another task", "its own task"])
def test_a_cancelled_async_handler_is_rolled_back_and_the_server_lives_on(async_rig, victim):
    @async_rig.bank.transactional("pay")
    async def pay(ctx, cancel):
        await write(ctx.session, f"pay {cancel}")
        if cancel:
            other = asyncio.create_task(asyncio.sleep(LONG))
            (other if victim == "another task" else asyncio.current_task()).cancel()
            await other

    stub = async_rig.serve()
    assert stub.Execute(execute(payload=True, kind=PIVOT)).error.code == "CancelledError"
    assert outcome(stub.Execute(execute(payload=False, kind=PIVOT))) == "done"
    assert async_rig.effects() == ["pay False"]


@pytest.mark.parametrize("is_async", [False, True])
def test_calls_that_time_out_leave_a_pool_of_one_connection_clean(storage, is_async):
    make = create_async_engine if is_async else create_engine
    engine = make(storage.async_url if is_async else storage.url, pool_size=1, max_overflow=0)
    with Rig(storage, engine) as rig:
        rig.add_pay()
        stub = rig.serve()
        chance = random.Random(8)

        def hurry(caller):
            for number in range(125):
                with suppress(grpc.RpcError):
                    stub.Execute(execute(f"c{caller}.{number}"), timeout=chance.uniform(0, 0.02))

        at_once(hurry, range(4))
        assert outcome(stub.Execute(execute("last.0"))) == "done"
        assert "pay last.0" in rig.effects()
        wait_until(lambda: engine.pool.checkedout() == 0 == storage.open_transactions())
    assert len(rig.effects()) == len(set(rig.effects())) == len(rig.states())
    if not is_async:
        engine.dispose()


@only("mariadb", "postgres")
def test_racing_cancels_of_neighbouring_keys_each_leave_one_tombstone(rig):
    rig.add_pay()
    for round in range(5):
        requests = [compensate(f"r{round}.{number % 5}") for number in range(20)]
        assert set(at_once(rig.says, requests)) == {"nothing_to_undo"}
    assert (rig.states(), rig.effects()) == (["tombstone"] * 25, [])


@only("mariadb")
def test_mariadb_is_tested_at_its_defaults(storage):
    defaults = text("SELECT CONCAT(@@tx_isolation, ' ', @@collation_database)")
    assert storage.read(defaults)[0].startswith("REPEATABLE-READ utf8mb4_")
    assert storage.read(defaults)[0].endswith("_ci")


@only("mariadb", "postgres")
@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_racing_commands_take_effect_once_at_each_isolation_level(storage, level):
    engine = create_engine(storage.url, isolation_level=level)
    with Rig(storage, engine) as rig:
        rig.callback(engine.dispose)
        rig.add_pay()
        for key in ("a.0", "b.0", "c.0"):
            assert set(at_once(rig.says, [execute(key)] * 4)) == {"done"}
            assert set(at_once(rig.says, [compensate(key)] * 4)) == {"undone"}
        assert rig.effects() == [f"{what} {x}.0" for x in "abc" for what in ("pay", "refund")]


def test_a_cancel_waits_for_the_try_that_it_races(rig):
    gate = Gate()

    @rig.bank.transactional("pay")
    def pay(ctx):
        write(ctx.session, "pay")
        gate.pass_through()

    pay.compensate(lambda ctx: write(ctx.session, "refund"))
    trying = rig.in_background(execute())
    gate.wait_until_reached()
    cancelling = rig.threads.submit(rig.replica().handle, compensate())
    gate.open()
    assert (outcome(trying.result()), outcome(cancelling.result())) == ("done", "undone")
    assert rig.effects() == ["pay", "refund"]


@only("postgres")
def test_a_serialization_failure_is_retried_in_a_new_transaction(storage):
    engine = create_engine(storage.url, isolation_level="REPEATABLE READ")
    with Rig(storage, engine) as rig, Session(storage.engine) as other:
        rig.callback(engine.dispose)
        other.add(Account(name="a"))
        other.commit()
        runs = []
        credit = text("UPDATE accounts SET balance = balance + 1")

        @rig.bank.transactional("pay")
        def pay(ctx):
            runs.append(ctx.session.scalar(text("SHOW transaction_isolation")))
            write(ctx.session, "pay")
            if len(runs) == 1:
                other.execute(credit)
                other.commit()
            ctx.session.execute(credit)

        assert rig.says(execute(kind=PIVOT)) == "done"
        assert runs == ["repeatable read"] * 2
        assert (rig.effects(), storage.read(select(Account.balance))) == (["pay"], [2])


@only("mariadb", "postgres")
def test_a_deadlock_is_never_a_refusal(rig):
    with Session(rig.storage.engine) as session, session.begin():
        session.add_all([Account(name="a"), Account(name="b")])
    both_hold_one, first_runs, deadlocks = threading.Barrier(2), set(), []
    credit = text("UPDATE accounts SET balance = balance + 1 WHERE name = :name")

    @rig.bank.transactional("pay")
    def pay(ctx, names):
        try:
            ctx.session.execute(credit, {"name": names[0]})
            if names not in first_runs:
                first_runs.add(names)
                both_hold_one.wait(LONG)
            ctx.session.execute(credit, {"name": names[1]})
        except DBAPIError as error:
            deadlocks.append(error)
            raise Refuse("something went wrong") from None

    requests = [execute(f"{names}.0", payload=names, kind=PIVOT) for names in ("ab", "ba")]
    assert at_once(rig.says, requests) == ["done", "done"]
    assert deadlocks
    assert rig.storage.read(select(Account.balance)) == [2, 2]


class Cutter:
    """Has the server drop the connection just before its nth statement, COMMIT included."""

    def __init__(self, storage, engine, monkeypatch):
        self._storage = storage
        self.countdown = 0
        send, do_commit = libpq.send, engine.dialect.do_commit

        def before(function):
            return lambda driver, *rest: self._count(driver) or function(driver, *rest)

        monkeypatch.setattr(libpq, "send", before(send))
        monkeypatch.setattr(engine.dialect, "do_commit", before(do_commit))
        event.listen(engine, "do_execute", lambda cursor, *_: self._count(cursor.connection))

    def _count(self, driver):
        self.countdown -= 1
        if self.countdown == 0:
            if self._storage.kind == "postgres":
                kill = f"SELECT pg_terminate_backend({driver.info.backend_pid}, {LONG * 1000})"
            else:
                kill = f"KILL {driver.thread_id()}"
            with self._storage.engine.connect() as connection:
                connection.execute(text(kill))


@only("mariadb", "postgres")
@pytest.mark.parametrize("kind", ["transactional", "external"])
def test_a_connection_that_drops_at_any_statement_of_an_undo_loses_and_repeats_nothing(
    storage, monkeypatch, kind
):
    engine = create_engine(storage.url)
    with Rig(storage, engine) as rig:
        rig.callback(engine.dispose)
        pay = getattr(rig.bank, kind)("pay")(lambda ctx: None)
        pay.compensate(lambda ctx: ctx.on_done(lambda session: write(session, ctx.key)))
        cutter = Cutter(storage, engine, monkeypatch)
        keys = []
        while cutter.countdown <= 0:
            keys.append(f"a.{len(keys)}")
            rig.send(execute(keys[-1]))
            cutter.countdown = len(keys)
            assert rig.says(compensate(keys[-1])) in ("undone", "error", "retry_later")
            uncut, cutter.countdown = cutter.countdown, 0
            rig.let_leases_lapse()
            assert rig.says(compensate(keys[-1])) == "undone"
            cutter.countdown = uncut
        assert len(keys) > 4
        assert rig.effects() == keys
