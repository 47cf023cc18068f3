"""The shop's card payment: a long-running step, against a provider that misbehaves."""

import threading
import uuid
from contextlib import ExitStack
from datetime import timedelta
from types import SimpleNamespace

import pytest
from sqlalchemy import select
from sqlalchemy.orm import Session

from amends import Client, Retry, Saga
from amends.client import WaitReason
from amends_demo import shop
from amends_demo.books import require, sqlite_database
from amends_demo.json_http import JsonServer, TooManyRequests
from amends_demo.shop import Order, Receipt, card_gateway, card_provider, payments, place_order
from tests.patterns.services import PATIENCE, SHORT_DEADLINES, events, wait_for_step
from tests.support.coordinator import Coordinator
from tests.support.waiting import wait_until

STEP = "payments.charge_card"
QUICKLY = Retry(initial_backoff=timedelta(milliseconds=50), max_backoff=timedelta(seconds=0.2))


class Provider(card_provider.CardProvider):
    """Notes its calls, and fails on demand."""

    def __init__(self, database, webhook_url):
        super().__init__(database, webhook_url, settle_seconds=0.05)
        self.calls = []
        self.before_charge = self.after_charge = self.before_withdrawal = lambda: None

    def charge(self, request):
        self.before_charge()
        answer = super().charge(request)
        self.key = request["key"]
        self.calls.append("charge")
        self.after_charge()
        return answer

    def withdraw(self, request):
        self.calls.append("withdraw")
        self.before_withdrawal()
        return super().withdraw(request)

    def statuses(self):
        with Session(self._database) as session:
            return list(session.scalars(select(card_provider.Charge.status)))


def fail():
    raise ConnectionError("The provider is having a bad day.")


@pytest.fixture(scope="module")
def alerts():
    ids = []

    def receive(alert):
        ids.extend(alert["transaction_ids"])
        return {}

    with JsonServer(0, {"/alerts": receive}) as server:
        yield SimpleNamespace(ids=ids, url=f"{server.url}/alerts")


@pytest.fixture(scope="module")
def coordinator(tmp_path_factory, addresses, alerts):
    folder = tmp_path_factory.mktemp("cards")
    served = {name: addresses[name] for name in shop.PARTICIPANTS}
    settings = {"stuck_after": "1s", "alert_webhook": alerts.url, "alert_interval": "100ms"}
    with Coordinator(folder, participants=served, **settings) as node:
        yield node


@pytest.fixture(scope="module")
def client(coordinator):
    with Client(coordinator.address) as client:
        yield client


@pytest.fixture
def databases(tmp_path, addresses):
    names = [*shop.PARTICIPANTS, card_provider.NAME]
    engines = {name: sqlite_database(tmp_path, name) for name in names}
    shop.reset(engines)
    shop.bind(engines)
    yield engines
    for engine in engines.values():
        engine.dispose()


@pytest.fixture
def provider(databases, client, monkeypatch):
    # So that only a wake can move a step on, unless a test says otherwise.
    monkeypatch.setattr(payments, "CHECK_AFTER", timedelta(hours=1))
    with ExitStack() as stack:
        webhook = stack.enter_context(card_gateway.webhook_server(0, client))
        provider = Provider(databases[card_provider.NAME], f"{webhook.url}/charge-settled")
        server = stack.enter_context(provider.server())
        monkeypatch.setenv(card_gateway.PROVIDER_URL_VARIABLE, server.url)
        yield provider


def order_on(card, product="kettle"):
    id = uuid.uuid4().hex
    return Order(id=id, customer="customer-1", product=product, quantity=1, cents=30_00, card=card)


def sales(databases):
    with Session(databases["payments"]) as session:
        return list(session.scalars(select(payments.Sale.cents)))


def start_pending(client):
    return wait_for_step(client, client.start(place_order(order_on("silent"))).id, STEP)


def start_with_short_deadline(client, provider, plan_with_deadline):
    """The id of a transaction whose charge has reached the provider."""
    for deadline in SHORT_DEADLINES:
        id = client.start(plan_with_deadline(deadline)).id
        wait_until(lambda id=id: provider.calls or client.get(id).finished, "the charge")
        if "charge" in provider.calls:
            return id
    raise AssertionError("Every deadline passed before the charge.")


def assert_paid_once(client, id, provider, databases):
    result = client.wait(id, timeout=PATIENCE)
    assert result.committed
    assert events(result, "done").count(STEP) == 1
    assert result.output(STEP, Receipt).cents == 30_00
    assert (provider.statuses(), sales(databases)) == (["succeeded"], [30_00])


@pytest.mark.parametrize(
    ("card", "product", "code", "status"),
    [
        ("instant", "kettle", None, "succeeded"),
        ("slow", "kettle", None, "succeeded"),
        ("declined", "kettle", "card_declined", "declined"),
        ("slow", "teapot", "out_of_stock", "voided"),
    ],
)
def test_the_books_add_up_however_the_payment_ends(
    client, provider, databases, card, product, code, status
):
    result = client.run(place_order(order_on(card, product)), timeout=PATIENCE)
    assert (result.failure and result.failure.code) == code
    assert provider.statuses() == [status]
    require(shop.audit(databases))


def test_a_payment_that_never_finishes_is_voided_at_the_deadline(client, provider, databases):
    id = start_with_short_deadline(client, provider, lambda d: place_order(order_on("silent"), d))
    assert client.wait(id, timeout=PATIENCE).failure.kind == "deadline"

    provider.settle(provider.key, "succeeded")
    assert provider.statuses() == ["voided"]
    require(shop.audit(databases))


def test_a_charge_that_arrives_after_its_undo_is_turned_down(client, provider, databases):
    provider.before_charge = fail
    order = order_on("instant")
    plan = Saga("pay").step(STEP, order, retry=Retry(max_attempts=1))
    result = client.run(plan, timeout=PATIENCE)
    assert result.failure.kind == "retries_spent"

    provider.before_charge = lambda: None
    assert card_gateway.charge(f"{result.uid}.0", order, reference=result.id) == "voided"
    require(shop.audit(databases))


def test_a_rate_limit_spends_no_attempt(client, provider, databases):
    def too_many_requests():
        raise TooManyRequests

    provider.before_charge = too_many_requests
    plan = Saga("pay").step(STEP, order_on("instant"), retry=Retry(max_attempts=1))
    waiting = wait_for_step(client, client.start(plan).id, STEP, WaitReason.RETRY_LATER)
    assert "the card provider is busy" in waiting.last_error

    provider.before_charge = lambda: None
    assert_paid_once(client, waiting.id, provider, databases)


class TestWake:
    def test_twice(self, client, provider, databases):
        pending = start_pending(client)
        assert pending.progress(STEP) == {"status": "processing"}
        provider.settle(provider.key, "succeeded")
        provider.settle(provider.key, "succeeded")
        assert_paid_once(client, pending.id, provider, databases)

        client.wake(pending.id)
        assert_paid_once(client, pending.id, provider, databases)

    def test_with_no_news_leaves_the_step_pending(self, client, provider, databases):
        id = start_pending(client).id
        client.wake(id)
        wait_until(lambda: provider.calls == ["charge"] * 2, "a second look")
        assert not wait_for_step(client, id, STEP).finished
        provider.settle(provider.key, "succeeded")
        assert_paid_once(client, id, provider, databases)

    def test_before_the_step_has_answered_pending(self, client, provider, databases):
        def webhook_overtakes_the_answer():
            provider.after_charge = lambda: None
            provider.settle(provider.key, "succeeded")

        provider.after_charge = webhook_overtakes_the_answer
        id = client.start(place_order(order_on("silent"))).id
        assert_paid_once(client, id, provider, databases)

    def test_just_before_the_node_dies(self, client, coordinator, provider, databases, monkeypatch):
        monkeypatch.setattr(payments, "CHECK_AFTER", timedelta(seconds=2))
        id = start_pending(client).id
        # The run that the wake causes cannot answer while the node lives.
        node_is_dead = threading.Event()
        provider.before_charge = lambda: node_is_dead.wait(60)
        provider.settle(provider.key, "succeeded")
        coordinator.kill()
        node_is_dead.set()
        coordinator.start()
        assert_paid_once(client, id, provider, databases)

    def test_never(self, client, provider, databases, monkeypatch):
        monkeypatch.setattr(payments, "CHECK_AFTER", timedelta(seconds=0.5))
        id = start_pending(client).id
        provider.settle(provider.key, "succeeded", notify=False)
        assert_paid_once(client, id, provider, databases)


class TestPivotAtItsDeadline:
    @staticmethod
    def start(client, provider, card):
        def plan(deadline):
            return Saga("pay", deadline=deadline).pivot(STEP, order_on(card), retry=QUICKLY)

        return start_with_short_deadline(client, provider, plan)

    def test_a_pending_one_withdraws_its_request_and_aborts(self, client, provider, databases):
        result = client.wait(self.start(client, provider, "silent"), timeout=PATIENCE)
        assert result.aborted
        assert provider.calls == ["charge", "withdraw"]
        assert (provider.statuses(), sales(databases)) == (["voided"], [])

    def test_an_interrupted_one_that_had_its_effect_commits(self, client, provider, databases):
        provider.after_charge = fail
        id = self.start(client, provider, "instant")
        assert_paid_once(client, id, provider, databases)
        assert provider.calls[-1] == "withdraw"

    @pytest.mark.parametrize("is_interrupted", [False, True])
    def test_one_with_no_answer_is_stuck_and_alerted_on(
        self, client, provider, databases, alerts, is_interrupted
    ):
        provider.before_withdrawal = fail
        if is_interrupted:
            provider.after_charge = fail
        id = self.start(client, provider, "silent")

        wait_until(lambda: client.get(id).stuck, "the transaction to be stuck")
        assert client.get(id).decision == "undecided"
        assert "withdraw" in provider.calls
        assert id in [row.id for row in client.list(stuck=True)]
        wait_until(lambda: id in alerts.ids, "the alert")

        provider.before_withdrawal = lambda: None
        client.retry(id)
        assert client.wait(id, timeout=PATIENCE).aborted
        assert alerts.ids.count(id) == 1
        assert (provider.statuses(), sales(databases)) == (["voided"], [])
