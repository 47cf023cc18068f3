"""The library loan: the order of its steps, and orchestration against choreography."""

import itertools

import pytest

from amends import Client, InvalidPlan, Saga
from amends.events.nats import Nats
from amends_demo.library import running, tables
from amends_demo.library.orchestrated import loan_plan
from amends_demo.library.work import loan_failing_at
from amends_demo.runner.processes import reserved_port
from tests.support.coordinator import Coordinator
from tests.support.nats import NatsServer
from tests.support.waiting import wait_until

UNDOS = {"put back", "refunded", "removed", "corrected"}
FAILURE_POINTS = (None, 1, 2, 3, 4)


@pytest.fixture(scope="module")
def addresses():
    return {name: f"127.0.0.1:{reserved_port()}" for name in tables.TABLE_OF}


@pytest.fixture(scope="module")
def coordinator(addresses, tmp_path_factory):
    with Coordinator(tmp_path_factory.mktemp("coordinator"), participants=addresses) as node:
        yield node


@pytest.fixture
def databases(tmp_path):
    with running.new_databases(tmp_path / "orchestrated") as databases:
        yield databases


@pytest.fixture
def request_loan(databases, coordinator, addresses):
    with running.with_coordinator(databases, coordinator.address, addresses) as request_loan:
        yield request_loan


@pytest.fixture
def client(coordinator, request_loan):
    with Client(coordinator.address) as client:
        yield client


def notices_sent(databases):
    return sum(count for _, count in tables.contents(databases)["mailboxes"])


def stock(databases):
    return [tables.contents(databases)[name] for name in ("books", "accounts", "members")]


def settled(databases):
    return sum(status != "requested" for status in tables.statuses(databases["desk"]).values())


def notice_second(loan, add_notice):
    plan = add_notice(Saga("lend-book").step("catalog.check_out", loan))
    return plan.step("billing.charge", loan).step("members.add_loan", loan)


def test_with_the_notice_last_a_failure_undoes_the_steps_before_it_and_sends_nothing(
    client, databases
):
    before = stock(databases)
    for step in (1, 2, 3, 4):
        loan = loan_failing_at(step, f"last-{step}")
        assert not client.run(loan_plan(loan), id=loan.id).committed
        entries = tables.entries(databases).get(loan.id, [])
        assert sum(entry in UNDOS for entry in entries) == step - 1
    assert notices_sent(databases) == 0
    assert stock(databases) == before


def test_with_the_notice_second_as_the_pivot_the_plan_is_turned_down(client, databases):
    loan = loan_failing_at(None, "second")
    with pytest.raises(InvalidPlan, match=r"billing\.charge"):
        client.run(notice_second(loan, lambda plan: plan.pivot("notices.send", loan)))
    assert tables.entries(databases) == {}


def test_with_a_correcting_notice_as_its_undo_a_later_failure_sends_two(client, databases):
    before = stock(databases)
    # The fee is now the third step, and the member's list the fourth.
    for failures, loan in enumerate([loan_failing_at(2, "fee"), loan_failing_at(3, "list")], 1):
        plan = notice_second(loan, lambda plan, loan=loan: plan.step("notices.send_early", loan))
        assert not client.run(plan).committed
        assert tables.entries(databases)[loan.id][-2:] == ["notified", "corrected"]
        assert notices_sent(databases) == 2 * failures
    assert stock(databases) == before


@pytest.mark.nats
def test_both_styles_leave_the_same_data_though_the_broker_is_killed_in_mid_run(
    request_loan, databases, tmp_path
):
    points = list(itertools.islice(itertools.cycle(FAILURE_POINTS), 30))
    loans = [loan_failing_at(step, f"loan-{number}") for number, step in enumerate(points)]
    for loan in loans:
        request_loan(loan)
    wait_until(lambda: settled(databases) == len(loans), "the orchestrated loans")

    with (
        NatsServer() as server,
        running.new_databases(tmp_path / "choreographed") as others,
        running.with_broker(others, Nats(server.url)) as publish_loan,
    ):
        with others["notices"].begin() as notices:
            # With its database locked, the last service leaves loans half done.
            notices.exec_driver_sql("BEGIN IMMEDIATE")
            for loan in loans[:20]:
                publish_loan(loan)
            wait_until(lambda: tables.entries({"members": others["members"]}), "the third step")
            server.kill()
            assert settled(others) < 20
        for loan in loans[20:]:
            publish_loan(loan)
        server.start()
        wait_until(lambda: settled(others) == len(loans), "the choreographed loans")
        assert tables.contents(others) == tables.contents(databases)

    statuses, entries = tables.statuses(databases["desk"]), tables.entries(databases)
    for loan, step in zip(loans, points, strict=True):
        assert statuses[loan.id] == ("rejected" if step else "approved")
        assert len(entries.get(loan.id, [])) == (2 * (step - 1) if step else 4)
