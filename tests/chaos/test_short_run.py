import asyncio
from dataclasses import replace

import pytest

from tests.chaos.audit import audit
from tests.chaos.faults import DECK, schedule
from tests.chaos.run import run
from tests.chaos.transfers import SHAPES, make_transfer
from tests.chaos.world import World

pytestmark = [pytest.mark.postgres, pytest.mark.slow, pytest.mark.timeout(900)]


def test_a_seed_fixes_the_faults_and_the_transfers():
    assert schedule(1, 100, 5) == schedule(1, 100, 5) != schedule(2, 100, 5)
    assert make_transfer(1, 7) == make_transfer(1, 7) != make_transfer(2, 7)


def test_transfers_survive_every_kind_of_fault_and_the_audit_would_notice_if_not(tmp_path):
    with World(tmp_path) as world:
        sizes = {"transfers": 1000, "faults": len(DECK), "callers": 48, "longest_fault": 4}
        transfers, faults = asyncio.run(run(world, seed=1, seconds=600, **sizes))
        assert audit(world, transfers) == []
        assert len(faults) == len(DECK)
        for decision in ("commit", "abort"):
            assert {each.shape for each in transfers if decision in each.decisions} == set(SHAPES)

        # Each kind of damage, to a transfer of its own.
        sagas = [each for each in transfers if each.shape == "saga" and "commit" in each.decisions]
        doubled, lost, unfinished, misreported, failed = sagas[:5]
        account, amount = doubled.credit.account, doubled.credit.amount
        world.query(
            doubled.target,
            f"""UPDATE accounts SET balance = balance + {amount}, held = 1 WHERE id = {account};
            INSERT INTO entries (transfer, step, verb, account, change)
            VALUES ('{doubled.id}', 'credit', 'do', {account}, {amount})""",
        )
        world.query(
            "log",
            f"""DELETE FROM amends_transactions WHERE id = '{lost.id}';
            UPDATE amends_transactions SET state = 1 WHERE id = '{unfinished.id}'""",
        )
        misreported.decisions.add("abort")
        failed.errors.append("Unavailable")
        unknown = replace(doubled, id="never-saved")
        findings = audit(world, [*transfers, unknown])

    expected = [
        (doubled.target, "still holds money"),
        ("Money", f"the total changed by +{amount}"),
        (f"{doubled.id} ", "but the books have"),
        (f"{lost.id} ", "is not in the log"),
        (f"{unfinished.id} ", "never finished"),
        (f"{misreported.id} ", "a caller was told abort"),
        (f"{failed.id} ", "gave its caller an error"),
        (f"{unknown.id} ", "is not in the log"),
    ]
    assert len(findings) == len(expected)
    for subject, words in expected:
        assert any(each.startswith(subject) and words in each for each in findings), words
