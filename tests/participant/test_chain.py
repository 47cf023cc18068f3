"""With commands queued, each commit travels with the next claim. No promise changes for it."""

import time
from contextlib import suppress

import pytest
from sqlalchemy import create_engine, event, text
from sqlalchemy.exc import DBAPIError, ResourceClosedError

from amends import Refuse
from amends.participant import chain, libpq, statements
from tests.participant.rig import (
    LONG,
    TCC,
    Gate,
    Rig,
    batch,
    compensate,
    confirm,
    execute,
    in_order,
    only,
    outcome,
    write,
)
from tests.support.waiting import wait_until

pytestmark = only("postgres")


@pytest.fixture(params=["url", "async_url"])
def rig(request, storage, monkeypatch):
    """With one worker, so that the rest of a batch queues, in order."""
    monkeypatch.setattr(chain, "_LONGEST_SECONDS", LONG)
    monkeypatch.setattr(statements, "_SEARCH_PLAN_SECONDS", LONG)
    with Rig(storage, getattr(storage, request.param), workers=1) as made:
        yield made
        wait_until(lambda: storage.open_transactions() == 0, "every transaction to end")


@pytest.fixture
def sent(monkeypatch):
    """The first word of each statement, for each round trip of the SDK's own."""
    messages, send = [], libpq.send

    def noting(driver, sql, *rest):
        messages.append(" ".join(statement.split()[0] for statement in sql.split(";") if statement))
        return send(driver, sql, *rest)

    monkeypatch.setattr(libpq, "send", noting)
    return messages


def run(rig, *requests):
    return [outcome(response) for response in in_order(rig.serve().Batch(batch(*requests)))]


def test_each_step_has_its_own_transaction_in_one_round_trip_of_ours(rig, sent):
    ids = []

    def note_transaction(ctx):
        ids.append(ctx.session.scalar(text("SELECT txid_current()")))

    hold = rig.bank.transactional("pay")(note_transaction)
    hold.confirm(note_transaction)
    hold.compensate(note_transaction)
    tries = [execute(f"{name}.0", mode=TCC) for name in "abc"]
    ends = [confirm("a.0", mode=TCC), compensate("b.0", mode=TCC)]
    assert run(rig, *tries, *ends) == ["done"] * 3 + ["confirmed", "undone"]
    assert len(set(ids)) == 5
    assert sent == [
        *("SELECT", "PREPARE", "BEGIN EXECUTE"),
        "COMMIT BEGIN EXECUTE",
        "COMMIT BEGIN EXECUTE",
        *("PREPARE", "COMMIT BEGIN EXECUTE"),
        *("PREPARE", "EXECUTE COMMIT BEGIN EXECUTE"),
        *("PREPARE", "EXECUTE COMMIT"),
    ]
    assert rig.states() == ["confirmed", "compensated", "done"]


@pytest.mark.parametrize(("later", "answer"), [(compensate, "undone"), (confirm, "confirmed")])
def test_a_key_that_is_held_delays_its_own_command_alone(rig, later, answer):
    rig.add_pay()
    assert rig.says(execute("held.0")) == "done"
    with rig.storage.engine.begin() as other:
        other.execute(text("SELECT * FROM amends_steps FOR UPDATE"))
        call = rig.serve().Batch(batch(execute("a.0"), later("held.0")), timeout=LONG)
        assert [outcome(reply.execute) for reply in next(call).replies] == ["done"]
    (reply,) = next(call).replies
    assert outcome(getattr(reply, reply.WhichOneof("response"))) == answer


def test_a_refusal_before_any_statement_needs_no_second_transaction(rig, sent):
    @rig.bank.transactional("pay", read_only=True)
    def refuse(ctx):
        raise Refuse("no")

    assert run(rig, execute("a.0"), execute("a.0")) == ["refused"] * 2
    assert (rig.states(), sent.count("ROLLBACK")) == (["refused"], 1)
    assert sent[-1] == "ROLLBACK"


def test_a_failed_statement_does_not_stop_the_preparing(rig, sent):
    rig.add_pay()

    @rig.bank.transactional("fail", read_only=True)
    def fail(ctx):
        ctx.session.execute(text("SELECT 1 / 0"))

    # Enough for psycopg to prepare the handler's statement, and so to drop all at the rollback.
    steps = [execute(f"a.{number}") for number in range(8)]
    assert run(rig, *steps, execute("b.0", "fail"), execute("c.0"))[-2:] == ["error", "done"]
    assert sent[-4:] == ["SELECT", "PREPARE", "BEGIN EXECUTE", "COMMIT"]


def test_a_savepoint_s_rollback_does_not_run_the_handler_again(rig):
    runs = []

    @rig.bank.transactional("pay", read_only=True)
    def pay(ctx):
        runs.append(ctx.key)
        # Enough for psycopg to prepare it, and so to drop all statements at the rollback.
        for _ in range(8):
            write(ctx.session, "x")
        if ctx.key == "b.0":
            savepoint = ctx.session.begin_nested()
            write(ctx.session, "undone")
            savepoint.rollback()
        return "an output"

    assert run(rig, execute("a.0"), execute("b.0"), execute("c.0")) == ["done"] * 3
    assert runs == ["a.0", "b.0", "c.0"]


def test_a_pooler_that_hangs_up_on_a_prepared_name_fails_no_step(rig, monkeypatch):
    send = libpq.send

    def hanging_up(driver, sql, values, name=""):
        if name:
            return send(driver, "SELECT pg_terminate_backend(pg_backend_pid())", None)
        return send(driver, sql, values)

    monkeypatch.setattr(libpq, "send", hanging_up)
    rig.add_pay()
    assert rig.says(execute("a.0", payload="an output")) == "done"
    assert rig.effects() == ["pay a.0"]


def test_a_search_is_planned_again_as_the_table_grows(rig, sent, monkeypatch):
    monkeypatch.setattr(statements, "_SEARCH_PLAN_SECONDS", 0)
    assert [rig.says(compensate("a.0")) for _ in range(2)] == ["nothing_to_undo"] * 2
    assert sent[-3:] == ["DEALLOCATE PREPARE", "BEGIN EXECUTE", "ROLLBACK"]


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("rig", ["url"], indirect=True)
def test_lost_prepared_statements_do_not_repeat_an_external_effect(rig, writes):
    calls = []

    @rig.bank.external("pay", read_only=True)
    def pay(ctx):
        calls.append(ctx.key)
        with rig.running.engine.begin() as connection:
            connection.execute(text("DEALLOCATE ALL" if ctx.key == "b.0" else "SELECT 1"))
        if writes:
            ctx.on_done(lambda session: write(session, ctx.key))

    assert [rig.says(execute(key)) for key in ("a.0", "b.0")] == ["done"] * 2
    assert (calls, rig.effects()) == (["a.0", "b.0"], calls if writes else [])


def test_every_kind_of_answer_may_follow_every_other(rig):
    rig.add_pay()
    rig.bank.transactional("fail", read_only=True)(lambda ctx: (write(ctx.session, "x"), 1 / 0))
    kinds = {
        "new": lambda key: (execute(key), "done", [f"pay {key}"]),
        "output": lambda key: (execute(key, payload=1, inputs={"a": 1}), "done", [f"pay {key}"]),
        "odd key": lambda key: (execute(f"';{key}"), "done", [f"pay ';{key}"]),
        "repeat": lambda key: (execute("first.0"), "done", []),
        "refusal": lambda key: (execute(key, payload="no"), "refused", []),
        "error": lambda key: (execute(key, "fail"), "error", []),
        "expired": lambda key: (execute(key, expires=time.time() - 1), "error", []),
        "unknown": lambda key: (confirm(key), "conflict", []),
        "tombstone": lambda key: (compensate(key), "nothing_to_undo", []),
    }
    order = [name for first in kinds for second in kinds for name in ("new", first, second)]
    cases = [(execute("first.0"), "done", ["pay first.0"])]
    cases += [kinds[name](f"k.{number}") for number, name in enumerate(order)]
    requests, outcomes, effects = zip(*cases, strict=True)

    assert run(rig, *requests) == list(outcomes)
    assert rig.effects() == [effect for each in effects for effect in each]
    assert rig.states().count("done") == len(rig.effects())


def test_a_claim_whose_caller_has_left_is_rolled_back(rig, monkeypatch):
    rig.add_pay()
    gate, commit = Gate(), chain.Chain.commit

    def commit_then_wait(self):
        commit(self)
        gate.pass_through()

    monkeypatch.setattr(chain.Chain, "commit", commit_then_wait)
    call = rig.serve().Batch(batch(execute("a.0"), execute("b.0"), execute("c.0")))
    gate.wait_until_reached()
    assert rig.storage.open_transactions() == 1
    call.cancel()
    queue = rig.running._dispatcher()._transactional.queue
    wait_until(lambda: queue[0].caller.has_left, "the server to hear of it")
    gate.open()
    wait_until(lambda: rig.storage.open_transactions() == 0, "the rollback")
    assert (rig.states(), rig.effects()) == (["done"], ["pay a.0"])


def test_a_claim_for_a_caller_that_has_left_does_not_commit_with_the_next_step(rig, monkeypatch):
    rig.add_pay()
    gate, commit = Gate(), chain.Chain.commit
    monkeypatch.setattr(chain.Chain, "commit", lambda self: (commit(self), gate.pass_through()))
    stub = rig.serve()
    leaving = stub.Batch(batch(execute("a.0"), execute("b.0"), execute("c.0")))
    gate.wait_until_reached()
    staying = stub.Execute.future(execute("d.0"))
    leaving.cancel()
    queue = rig.running._dispatcher()._transactional.queue
    wait_until(lambda: len(queue) == 2 and queue[0].caller.has_left, "the server to hear of both")
    gate.open()
    assert outcome(staying.result(LONG)) == "done"
    assert (rig.states(), rig.effects()) == (["done", "done"], ["pay a.0", "pay d.0"])


def test_a_commit_that_fails_is_not_done_and_costs_the_next_step_nothing(rig):
    rig.add_pay()

    @rig.bank.transactional("clash", read_only=True)
    def clash(ctx):
        ctx.session.execute(text("CREATE TEMP TABLE t (n int UNIQUE INITIALLY DEFERRED)"))
        ctx.session.execute(text("INSERT INTO t VALUES (1), (1)"))

    first, second = in_order(rig.serve().Batch(batch(execute("a.0", "clash"), execute("b.0"))))
    assert (first.error.code, outcome(second)) == ("IntegrityError", "done")
    assert (rig.states(), rig.effects()) == (["done"], ["pay b.0"])


def test_a_claim_that_fails_does_not_repeat_the_step_before_it(rig, sent):
    """psycopg drops every prepared statement when it rolls back, as a pooler would lose them."""
    rig.add_pay()

    @rig.bank.transactional("forgetful", read_only=True)
    def forgetful(ctx):
        write(ctx.session, "forgetful")
        ctx.session.execute(text("DEALLOCATE ALL"))

    requests = [execute("a.0"), execute("b.0", "forgetful"), execute("c.0"), execute("d.0")]
    assert run(rig, *requests) == ["done"] * 4
    assert rig.effects() == ["pay a.0", "forgetful", "pay c.0", "pay d.0"]
    assert (sent[-2:], rig.errors) == (["COMMIT BEGIN INSERT", "COMMIT"], [])


def test_a_connection_that_is_lost_with_a_claim_in_hand_loses_no_step(rig, monkeypatch):
    rig.add_pay()
    gate, commit = Gate(), chain.Chain.commit
    monkeypatch.setattr(chain.Chain, "commit", lambda self: (commit(self), gate.pass_through()))
    call = rig.serve().Batch(batch(execute("a.0"), execute("b.0")))
    gate.wait_until_reached()
    end_it = text(
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity "
        "WHERE datname = current_database() AND state = 'idle in transaction'"
    )
    assert rig.storage.read(end_it) == [True]
    gate.open()
    assert list(map(outcome, in_order(call))) == ["done", "done"]
    assert rig.effects() == ["pay a.0", "pay b.0"]


def test_a_connection_that_a_handler_kept_cannot_write_in_the_next_step(rig):
    kept, failures = [], []

    @rig.bank.transactional("pay", read_only=True)
    def pay(ctx):
        for connection in kept:
            try:
                write(connection, "stray")
            except (ResourceClosedError, DBAPIError) as error:
                failures.append(type(error))
            with suppress(Exception):
                connection.rollback()
        kept.append(ctx.session.connection())
        write(ctx.session, ctx.key)

    assert run(rig, execute("a.0"), execute("b.0")) == ["done", "done"]
    assert (rig.effects(), failures) == (["a.0", "b.0"], [ResourceClosedError])


@pytest.mark.parametrize("name", ["checkout", "checkin", "reset", "commit"])
def test_an_engine_s_listeners_still_hear_of_every_step(storage, name):
    engine, heard = create_engine(storage.url), []
    with Rig(storage, engine, workers=1) as rig:
        rig.callback(engine.dispose)
        rig.add_pay()
        assert rig.says(execute("first.0")) == "done"
        event.listen(engine, name, lambda *_: heard.append(name))
        assert run(rig, *(execute(f"a.{number}") for number in range(5))) == ["done"] * 5
        assert len(heard) == 5
