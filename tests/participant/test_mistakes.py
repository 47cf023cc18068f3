"""What people get wrong in their first hour, and what they are told."""

import functools
import logging
from dataclasses import dataclass
from datetime import timedelta

import grpc
import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session, sessionmaker

from amends import Done, Participant, Pending, Refuse, RetryLater, SetupError
from tests.participant.rig import PIVOT, Rig, compensate, execute, only
from tests.support.waiting import free_port


@dataclass
class Order:
    cents: int


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["sqlite:///service.db"], "name comes first"),
        (["shop.payments"], 'no "."'),
        (["bank", "service.db"], "sqlite:///service.db"),
        (["bank", "sqlite://"], "Use a file"),
        (["bank", create_engine("sqlite:///:memory:")], "Use a file"),
        (["bank", "mssql://user:hunter2@127.0.0.1/name"], "not supported"),
        (["bank", "postgresql+pg8000://user:hunter2@127.0.0.1/name"], "pip install 'pg8000'"),
        (["bank", Session()], "not a Session"),
        (["bank", sessionmaker()], "bound to exactly one engine"),
    ],
)
def test_a_bad_name_or_database(arguments, words):
    with pytest.raises(SetupError) as caught:
        Participant(*arguments)
    assert words in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_a_database_that_is_absent_or_down_and_numbers_for_durations():
    with pytest.raises(SetupError, match="has no database"):
        Participant("bank").start("127.0.0.1:0")
    with pytest.raises(SetupError, match="timedelta"):
        Participant("bank", lease=15)
    down = Participant("bank", f"postgres://user:hunter2@127.0.0.1:{free_port()}/name")
    with pytest.raises(SetupError, match="Cannot connect to postgresql") as caught:
        down.create_tables()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("address", [50061, "50061", "localhost", "http://localhost:1", "a:99999"])
def test_a_bad_address(address):
    with pytest.raises(SetupError, match=r'like "127\.0\.0\.1:50061"'):
        Participant("bank").start(address)


def test_handlers_that_could_never_run():
    bank = Participant("bank")

    def charge(ctx, order):
        return order

    def no_context(order: Order):
        pass

    def generator(ctx):
        yield

    action = bank.transactional("charge")(charge)
    action.compensate(charge)
    for mistake, words in [
        (lambda: bank.transactional(charge), '@bank.transactional("charge")'),
        (lambda: bank.external("charge")(charge), "already has an action"),
        (lambda: action.compensate(charge), "already has a compensate handler"),
        (lambda: bank.external("a")(lambda: None), "must take (ctx, payload)"),
        (lambda: bank.external("a")(lambda ctx, order, more: None), "must take (ctx, payload)"),
        (lambda: bank.external("a")(no_context), "the context first"),
        (lambda: bank.external("a")(generator), "Use return"),
        (lambda: bank.external("b", read_only=True)(charge).compensate(charge), "read-only"),
    ]:
        with pytest.raises(SetupError) as caught:
            mistake()
        assert words in str(caught.value)
    assert (action(None, 5), action.__name__) == (5, "charge")


@only("sqlite")
def test_an_async_handler_on_a_sync_engine_is_turned_down_at_start(rig):
    @rig.bank.transactional("pay")
    async def pay(ctx):
        pass

    assert rig.bank.needs_async_engine
    with pytest.raises(SetupError, match=r"handler pay needs an async engine.*sqlite\+aiosqlite"):
        rig.serve()


@only("sqlite")
def test_annotations_in_quotes_are_resolved_one_by_one(rig):
    @rig.bank.transactional("pay", read_only=True)
    def pay(ctx: "OnlyForTypeCheckers", order: "Order"):  # noqa: F821
        return order.cents

    assert rig.send(execute(payload={"cents": 5})).done.output.json == "5"

    @rig.bank.transactional("other")
    def other(ctx, order: "Undefined"):  # noqa: F821
        pass

    with pytest.raises(SetupError, match=r"handler other.*'Undefined'"):
        rig.replica().start("127.0.0.1:0")


@only("sqlite")
def test_one_server_holds_one_participant(rig):
    server = grpc.server(rig.threads)
    rig.running.add_to_server(server)
    with pytest.raises(SetupError, match="already serves the participant 'bank'"):
        rig.replica().add_to_server(server)


async def coroutine():
    pass


def throw(error):
    raise error


def lock_in_savepoint(ctx):
    with ctx.session.begin_nested():
        ctx.lock("x")


@only("sqlite")
@pytest.mark.parametrize(
    ("kind", "handler", "words"),
    [
        ("transactional", lambda ctx: Refuse("no"), "returned Refuse. Raise it"),
        ("transactional", lambda ctx: RetryLater, "returned RetryLater. Raise it"),
        ("transactional", lambda ctx: coroutine(), "returned a coroutine"),
        ("transactional", lambda ctx: object(), "cannot be sent as JSON"),
        ("transactional", lambda ctx: Done(label=7), "A label is a string"),
        ("transactional", lambda ctx: Pending(check_after=5), "check_after= takes a timedelta"),
        ("transactional", lambda ctx: throw(RetryLater(timedelta(1))), "RetryLater(delay=...)"),
        ("transactional", lambda ctx: ctx.lock("x", wait=5), "wait= takes a timedelta"),
        ("transactional", lambda ctx: ctx.lock("x", wait=None), "wait= takes a timedelta"),
        ("transactional", lambda ctx: throw(RetryLater(delay=timedelta.max)), "to 100 years"),
        ("transactional", lock_in_savepoint, "outside begin_nested"),
        ("transactional", lambda ctx: ctx.sesion, "no attribute 'sesion'"),
        (
            "transactional",
            lambda ctx: ctx.session.execute(text("SELECT * FROM t")),
            "no such table",
        ),
        ("external", lambda ctx: ctx.session, "ctx.on_done"),
        ("external", lambda ctx: ctx.lock("x"), "in a transactional step"),
        ("external", lambda ctx: ctx.on_done(None), "a function that takes a session"),
        ("external", lambda ctx: ctx.on_done(lambda session: coroutine()), "Pass an `async def`"),
    ],
)
def test_a_mistake_in_a_handler(rig, kind, handler, words):
    getattr(rig.bank, kind)("pay")(handler)
    assert words in rig.send(execute(kind=PIVOT)).error.message
    assert "done" not in rig.states()


@only("sqlite")
@pytest.mark.parametrize("result", [Pending(), Refuse("no")])
def test_an_undo_that_returns_anything_but_success_is_not_undone(rig, result):
    rig.bank.transactional("pay")(lambda ctx: None).compensate(lambda ctx: result)
    rig.send(execute())
    assert rig.send(compensate()).error.code == "bad_result"


@only("sqlite")
def test_methods_partials_and_wrapped_functions_are_handlers(rig):
    class Service:
        def pay(self, ctx, order: "Order", fee=1):
            return order.cents + fee

    method = Service().pay
    wrapped = functools.wraps(method)(lambda *arguments: method(*arguments))
    for number, handler in enumerate([method, functools.partial(method, fee=1), wrapped]):
        rig.bank.transactional(str(number), read_only=True)(handler)
        assert rig.send(execute(f"a.{number}", str(number), Order(1))).done.output.json == "2"


@pytest.mark.parametrize("reveal", [False, True])
def test_an_error_names_its_place_and_quotes_a_payload_only_on_request(storage, caplog, reveal):
    with Rig(storage, storage.url, reveal_errors=reveal) as rig:

        @rig.bank.transactional("pay", read_only=True)
        def pay(ctx, card):
            if ctx.key == "a.0":
                raise ValueError(f"bad card {card}")
            if ctx.key == "a.1":
                raise ValueError("the terminal is offline")
            insert = text("INSERT INTO accounts VALUES (:card, 0, 0), (:card, 0, 0)")
            ctx.session.execute(insert, {"card": card})

        card = "-".join(["4111"] * 4)
        with caplog.at_level(logging.ERROR):
            errors = [rig.send(execute(f"a.{n}", payload=card)).error for n in range(3)]
    assert [error.code for error in errors] == ["ValueError", "ValueError", "IntegrityError"]
    assert all("(in pay, test_mistakes.py:" in error.message for error in errors)
    assert "the terminal is offline" in errors[1].message
    assert (card in str(errors)) == (card in caplog.text) == reveal
    assert "transaction order-a, key a.0" in caplog.text
