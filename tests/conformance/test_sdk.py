"""The SDK keeps the contract, for each kind of action and server."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta

import grpc
import pytest
from sqlalchemy import text

from amends import Done, Participant, Pending, Refuse
from amends.v1.transaction_pb2 import Payload
from amends_coordinator.testing.conformance import Role, Status, Subject, check_participant
from tests.conformance.handmade import GOOD, PENDING, REFUSED

MOVE = text("UPDATE wallet SET balance = balance + :balance, spent = spent + :spent")


@dataclass
class Payment:
    amount: int
    wait: bool = False


def wait_or_refuse(payment):
    if payment.amount > 1000:
        raise Refuse("not enough money", code="insufficient_funds")
    return Pending({"polls": 1}, check_after=timedelta(minutes=1)) if payment.wait else None


def add_transactional(wallet):
    @wallet.transactional("debit")
    def debit(ctx, payment: Payment):
        if not payment.wait:
            ctx.session.execute(MOVE, {"balance": -payment.amount, "spent": 0})
        balance = ctx.session.scalar(text("SELECT balance FROM wallet"))
        return wait_or_refuse(payment) or Done(balance, label="paid")

    @debit.confirm
    def settle(ctx, payment: Payment, balance: int | None):
        ctx.session.execute(MOVE, {"balance": 0, "spent": payment.amount})

    @debit.compensate
    def refund(ctx, payment: Payment, balance: int | None):
        if balance is not None:
            ctx.session.execute(MOVE, {"balance": payment.amount, "spent": 0})

    with wallet.engine.begin() as connection:
        connection.execute(text("CREATE TABLE wallet (balance INT, spent INT)"))
        connection.execute(text("INSERT INTO wallet VALUES (10000, 0)"))

    def observe():
        with wallet.engine.connect() as connection:
            return connection.execute(text("SELECT * FROM wallet")).all()

    return observe


def add_external(wallet):
    # This outside system ignores the key, so that a second run of any handler shows.
    effects = []

    @wallet.external("debit")
    def debit(ctx, payment: Payment):
        if pending := wait_or_refuse(payment):
            return pending
        effects.append(-1)
        return len(effects)

    @debit.confirm
    def settle(ctx, payment: Payment, number: int | None):
        effects.append(1j)

    @debit.compensate
    def refund(ctx, payment: Payment, number: int | None):
        if number is not None:
            effects.append(+1)

    return lambda: sum(effects)


def add_async(wallet):
    effects = []

    @wallet.external("debit")
    async def debit(ctx, payment: Payment):
        await asyncio.sleep(0)
        if pending := wait_or_refuse(payment):
            return pending
        effects.append(-1)
        return len(effects)

    @debit.confirm
    async def settle(ctx, payment: Payment, number: int | None):
        effects.append(1j)

    @debit.compensate
    async def refund(ctx, payment: Payment, number: int | None):
        await asyncio.sleep(0)
        if number is not None:
            effects.append(+1)

    return lambda: sum(effects)


def assert_conforms(address, observe, skipped=()):
    subject = Subject(
        address=address,
        participant="wallet",
        action="debit",
        payload=Payload(json=GOOD),
        refused_payload=Payload(json=REFUSED),
        pending_payload=Payload(json=PENDING),
        roles=tuple(Role),
        observe=observe,
        race_rounds=4,
        timeout=timedelta(minutes=1),
        token="secret",
    )
    results = list(check_participant(subject))
    others = [(r.name, r.status) for r in results if r.status is not Status.PASSED]
    assert others == [(name, Status.SKIPPED) for name in skipped]
    assert {result.role for result in results} == set(Role)


@pytest.fixture(
    params=[
        "sqlite",
        pytest.param("postgres", marks=pytest.mark.postgres),
        pytest.param("mariadb", marks=pytest.mark.mariadb),
    ]
)
def database_kind(request):
    return request.param


@pytest.mark.parametrize("add_action", [add_transactional, add_external])
def test_the_sdk_passes_every_check_in_every_role(new_database, add_action):
    with Participant("wallet", new_database()) as wallet:
        wallet.create_tables()
        observe = add_action(wallet)
        with wallet.start("127.0.0.1:0", token="secret") as server:
            assert_conforms(server.address, observe)


def test_async_handlers_on_an_aio_server_pass_too(tmp_path):
    async def serve_and_check(wallet, observe):
        server = grpc.aio.server()
        wallet.add_to_server(server, token="secret")
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            skipped = ["Stream: one batch follows another"]
            await asyncio.to_thread(assert_conforms, f"127.0.0.1:{port}", observe, skipped)
        finally:
            await server.stop(None)

    with Participant("wallet", f"sqlite:///{tmp_path}/wallet.db") as wallet:
        wallet.create_tables()
        asyncio.run(serve_and_check(wallet, add_async(wallet)))
