import uuid
from contextlib import suppress
from datetime import timedelta

import pytest
from sqlalchemy import select
from sqlalchemy.orm import Session

from amends import Aborted, IdReused, Saga, Tcc
from docs.examples.bank import bank
from docs.examples.bank.bank import Account, Entry, Hold, transfer
from docs.examples.provisioning.provisioning import Network
from tests.patterns.services import PATIENCE, SHORT_DEADLINES, events

UNTOUCHED = {"payer": (500_00, 0), "fees": (0, 0), "payee": (0, 0)}
TRANSFERRED = {"payer": (400_00, 0), "fees": (1_00, 0), "payee": (99_00, 0)}


@pytest.fixture
def books(give_database):
    """A function that reads each account's balance and hold."""
    northern = [Account(owner="payer", cents=500_00), Account(owner="fees", cents=0)]
    databases = [
        give_database([bank.north], bank.Base.metadata, northern),
        give_database([bank.south], bank.Base.metadata, [Account(owner="payee", cents=0)]),
    ]

    def read():
        figures = {}
        for database in databases:
            with Session(database) as session:
                for account in session.scalars(select(Account)):
                    figures[account.owner] = (account.cents, account.held_cents)
        return figures

    return read


@pytest.fixture
def id():
    return uuid.uuid4().hex


def abandoned_transfer(client, id, deadline):
    """What a caller that dies in its block leaves behind: the block is never left."""
    tx = client.open(Tcc("transfer", deadline=deadline), id=id).__enter__()
    tx.step("north.debit", Entry("payer", 100_00), returns=Hold)


def test_the_credit_is_worked_out_from_the_debits_output(client, books, id):
    assert transfer(client, id, "payer", "payee", 100_00).committed
    assert books() == TRANSFERRED


@pytest.mark.parametrize(
    ("payee", "cents", "code"),
    [
        ("nobody", 100_00, "no_account"),
        ("payee", 500_01, "insufficient_funds"),
        ("payee", -100_00, "bad_amount"),
    ],
)
def test_a_refusal_raises_and_releases_the_hold(client, books, id, payee, cents, code):
    with pytest.raises(Aborted) as raised:
        transfer(client, id, "payer", payee, cents)
    assert raised.value.failure.code == code
    assert books() == UNTOUCHED


def test_leaving_the_block_without_a_commit_aborts(client, books, id):
    with client.open(Tcc("transfer"), id=id) as tx:
        tx.step("north.debit", Entry("payer", 100_00))
        assert books()["payer"] == (500_00, 100_00)
    assert tx.result.aborted
    assert books() == UNTOUCHED


def test_the_deadline_aborts_for_a_caller_that_vanished(client, books, id):
    for deadline in SHORT_DEADLINES:
        with suppress(Aborted):
            abandoned_transfer(client, f"{id}-{deadline}", deadline)
            break
    result = client.wait(f"{id}-{deadline}", timeout=PATIENCE)
    assert result.failure.kind == "deadline"
    assert events(result, "compensated") == ["north.debit"]
    assert books() == UNTOUCHED


def test_a_caller_that_crashed_reruns_its_block(client, books, id):
    abandoned_transfer(client, id, timedelta(minutes=1))
    for _ in range(2):
        result = transfer(client, id, "payer", "payee", 100_00)
        assert events(result, "done") == ["north.debit", "south.credit"]
        assert books() == TRANSFERRED


def test_a_rerun_of_an_aborted_transfer_raises_again(client, books, id):
    for _ in range(2):
        with pytest.raises(Aborted, match="no_account"):
            transfer(client, id, "payer", "nobody", 100_00)
    assert books() == UNTOUCHED


def test_a_rerun_with_another_amount_is_turned_down(client, books, id):
    transfer(client, id, "payer", "payee", 100_00)
    with pytest.raises(IdReused):
        transfer(client, id, "payer", "payee", 200_00)
    assert books() == TRANSFERRED


def test_an_open_saga_acts_at_once_and_is_undone_when_the_caller_raises(client, shared_cloud):
    shared_cloud.reset()
    with pytest.raises(KeyError), client.open(Saga("provision")) as tx:
        network_id = tx.step("cloud.network", Network("10.0.0.0/24"), name="network")
        assert [resource.id for resource in shared_cloud.resources.values()] == [network_id]
        assert tx.label("network") == "private"
        tx.step("cloud.subnet", uses="network")
        raise KeyError
    assert shared_cloud.calls[2:] == ["delete subnet", "delete network"]
    assert shared_cloud.resources == {}
