"""A participant and a caller in Go, which share only the .proto files with the rest."""

import json
import os
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from amends import Client, Saga
from amends_coordinator.cli import main
from amends_coordinator.testing.conformance import Role
from tests.support.coordinator import Coordinator
from tests.support.waiting import free_port, is_listening, wait_until

# The first build downloads and compiles gRPC.
pytestmark = [pytest.mark.go, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def stock(collector, tmp_path_factory):
    database, port = tmp_path_factory.mktemp("stock") / "stock.db", free_port()
    address = f"127.0.0.1:{port}"
    script = Path(__file__).with_name("stock.py")

    def taken(order):
        with closing(sqlite3.connect(database)) as connection:
            query = "SELECT items, confirmed FROM taken WHERE id = ?"
            return connection.execute(query, [order]).fetchall()

    command = [sys.executable, script, address, f"sqlite:///{database}"]
    with subprocess.Popen(command, env={**os.environ, **collector.env}) as process:
        try:
            wait_until(lambda: is_listening(port), "the Python participant to listen")
            yield SimpleNamespace(address=address, taken=taken)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def coordinator(wallet, stock, collector, tmp_path_factory):
    participants = {"wallet": wallet.address, "stock": stock.address}
    folder = tmp_path_factory.mktemp("coordinator")
    with Coordinator(folder, participants=participants, env=collector.env) as coordinator:
        yield coordinator


@pytest.fixture
def buy(go_program, coordinator, collector):
    def buy(mode, order, items):
        env = {**os.environ, **collector.env, "OTEL_SERVICE_NAME": "go-caller"}
        command = [go_program, "buy", coordinator.address, mode, order, str(items)]
        return json.loads(subprocess.check_output(command, env=env))

    return buy


def test_the_go_participant_conforms_with_only_the_unary_rpcs(go_program, wallet):
    result = CliRunner().invoke(
        main,
        [
            *("conformance", wallet.address, "wallet.debit", "--yes", "--json"),
            *(f"--as={role}" for role in Role),
            *("--payload", '{"account": "test", "amount": 1}'),
            *("--refused-payload", '{"account": "test", "amount": 1000000}'),
            *("--observe", shlex.join([str(go_program), "balance", wallet.address, "test"])),
            *("--race-rounds", "2"),
        ],
    )
    report = json.loads(result.stdout)
    assert [check for check in report["checks"] if check["status"] == "failed"] == []
    assert (result.exit_code, report["ok"]) == (0, True)
    skipped = {check["name"] for check in report["checks"] if check["status"] == "skipped"}
    topics = {name.split(":")[0] for name in skipped}
    assert topics == {"pending", "Batch", "Stream", "Forget", "token"}


def participant_spans(collector, transaction, expected):
    """Waits for the Go caller's trace to hold them, with every span's parent in it."""

    def of_participants(spans):
        return sorted(
            (span.service, span.name, span.attributes["amends.outcome"])
            for span in spans
            if span.service in ("go-wallet", "python-stock")
        )

    def is_complete(spans):
        ids = {"", *(span.span_id for span in spans)}
        is_joined = all(span.parent_id in ids for span in spans)
        return is_joined and len(of_participants(spans)) >= len(expected)

    spans = collector.wait_for_trace(transaction["traceId"], is_complete)
    assert [(span.service, span.name) for span in spans if not span.parent_id] == [
        ("go-caller", "buy")
    ]
    return of_participants(spans)


DEBITED = ("go-wallet", "execute wallet.debit", "done")
TAKEN = ("python-stock", "execute stock.take", "done")
SHIPPED = ("python-stock", "confirm stock.take", "confirmed")
SETTLED = ("go-wallet", "confirm wallet.debit", "confirmed")


# In a saga, only the Python step answers wants_confirm.
@pytest.mark.parametrize(("mode", "confirms"), [("saga", [SHIPPED]), ("tcc", [SHIPPED, SETTLED])])
def test_go_and_python_commit_together_in_one_trace(buy, wallet, stock, collector, mode, confirms):
    order = f"{mode}-commits"
    transaction = buy(mode, order, 3)

    assert transaction["state"] == "STATE_COMMITTED"
    assert json.loads(transaction["steps"][1]["output"]["json"]) == {"paid": 30}
    assert wallet.balance(order) == (970, 0)
    assert stock.taken(order) == [(3, 1)]
    expected = sorted([DEBITED, TAKEN, *confirms])
    assert participant_spans(collector, transaction, expected) == expected


@pytest.mark.parametrize("mode", ["saga", "tcc"])
def test_a_refusal_in_python_undoes_the_go_step_in_one_trace(buy, wallet, stock, collector, mode):
    order = f"{mode}-aborts"
    transaction = buy(mode, order, 6)

    assert (transaction["state"], transaction["failure"]["code"]) == ("STATE_ABORTED", "sold_out")
    assert wallet.balance(order) == (1000, 0)
    assert stock.taken(order) == []
    expected = [
        ("go-wallet", "compensate wallet.debit", "undone"),
        DEBITED,
        ("python-stock", "compensate stock.take", "nothing_to_undo"),
        ("python-stock", "execute stock.take", "refused"),
    ]
    assert participant_spans(collector, transaction, expected) == expected


def test_a_go_caller_that_repeats_itself_attaches_to_the_first_run(buy, wallet):
    assert buy("saga", "twice", 1)["uid"] == buy("saga", "twice", 1)["uid"]
    assert wallet.balance("twice") == (990, 0)


def test_a_refusal_in_go_undoes_the_python_step(coordinator, wallet, stock):
    plan = (
        Saga("buy-more")
        .step("wallet.debit", {"account": "poor", "amount": 10})
        .step("stock.take", {"order": "poor", "items": 1}, uses={"receipt": "wallet.debit"})
        .pivot("wallet.debit", {"account": "poor", "amount": 5000}, name="deposit")
    )
    with Client(coordinator.address) as client:
        result = client.run(plan, id="poor")

    assert (result.committed, result.failure.code) == (False, "insufficient_funds")
    assert wallet.balance("poor") == (1000, 0)
    assert stock.taken("poor") == []


def test_a_burst_finishes_with_a_participant_that_has_no_batch(coordinator, wallet):
    plan = Saga("tip")
    for number in range(40):
        plan.step("wallet.debit", {"account": "tips", "amount": 1}, name=str(number), after=[])
    with Client(coordinator.address) as client:
        assert client.run(plan, id="tips").committed
    assert wallet.balance("tips") == (960, 0)
