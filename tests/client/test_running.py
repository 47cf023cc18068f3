"""The client, a real coordinator and a real participant."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from google.protobuf.duration_pb2 import Duration

from amends import (
    Aborted,
    AsyncClient,
    CallError,
    Client,
    IdReused,
    InvalidPlan,
    InvalidRequest,
    NoOutput,
    NotFound,
    Saga,
    StillRunning,
    Tcc,
    Undecided,
)
from tests.client.bank import Hold, Money
from tests.support.waiting import wait_until

BRIEFLY = timedelta(milliseconds=100)


def transfer(credit=10):
    return Saga("transfer").step("bank.debit", Money(10)).step("bank.credit", Money(credit))


def test_a_committed_saga_gives_typed_outputs_and_its_history(client, bank, id):
    result = client.run(transfer(), id=id)

    assert (result.id, result.name, result.mode) == (id, "transfer", "saga")
    assert (result.committed, result.state, result.failure) == (True, "committed", None)
    assert result.output("bank.debit", Hold) == Hold(9)
    assert result.output("bank.credit") == {"net": 9}
    assert [event.kind for event in result.history] == ["started", "done", "done", "committed"]
    assert result.start_time <= result.finish_time <= datetime.now(UTC)
    assert bank.journal(id) == ["debit", "credit"]
    with pytest.raises(NoOutput, match=r"Did you mean 'bank\.debit'"):
        result.output("bank.debt")


def test_failed_work_is_a_result_and_not_a_failed_call(client, bank, id):
    result = client.run(transfer(credit=500), id=id)

    assert result.aborted
    assert (result.failure.kind, result.failure.code) == ("refused", "insufficient_funds")
    assert bank.journal(id) == ["debit", "undo debit"]
    with pytest.raises(NoOutput, match="has no output"):
        result.output("bank.credit")
    with pytest.raises(Aborted, match=r"bank\.credit was refused.*not enough money") as caught:
        result.raise_if_aborted()
    assert not isinstance(caught.value, CallError)
    # Task queues and process pools pickle what a job raises.
    assert pickle.loads(pickle.dumps(caught.value)).failure == result.failure


def test_tcc_confirms_every_try(client, bank, id):
    plan = Tcc("transfer").step("bank.hold_debit", Money(5)).step("bank.hold_credit", Money(5))
    assert client.run(plan, id=id).committed
    assert sorted(bank.journal(id)[2:]) == ["confirm hold_credit", "confirm hold_debit"]


@pytest.mark.parametrize("value", [None, b"\xff\x00", ["é", 1.5], Duration(seconds=3)])
def test_each_form_of_payload_comes_back(client, value):
    assert client.run(Saga("echo").step("bank.echo", value)).output("bank.echo") == value


def test_outputs_beyond_grpcs_default_limit_come_back(client):
    plan = Saga("large")
    for number in range(6):
        plan.step("bank.echo", bytes(1_000_000), name=str(number))
    result = client.run(plan, timeout=None)
    assert [len(result.output(name)) for name in result.steps] == [1_000_000] * 6


def test_the_same_id_attaches_and_another_plan_is_turned_down(client, bank, id):
    assert client.run(transfer(), id=id).uid == client.run(transfer(), id=id).uid
    with pytest.raises(IdReused, match=id):
        client.run(transfer(credit=11), id=id)
    assert bank.journal(id) == ["debit", "credit"]


@pytest.mark.parametrize(
    ("plan", "kind", "message"),
    [
        (Saga("x").pivot("bank.debit").step("bank.credit"), InvalidPlan, r"bank\.credit.*pivot"),
        (Saga("x").step("bnak.debit"), InvalidPlan, "bnak.*bank"),
        (Saga("x").step("bank.debit").step("bank.debit"), InvalidPlan, r"bank\.debit.*name"),
        (Saga("x").step("bank.debit", after="nothing"), InvalidPlan, "nothing"),
        (Saga("x").step("bank.echo", bytes(2**21)), InvalidPlan, r"bank\.echo"),
        (Saga("x").step("bank.echo", bytes(2**25)), InvalidRequest, "16 MiB"),
    ],
)
def test_a_bad_plan_names_its_fault_and_starts_nothing(client, id, plan, kind, message):
    with pytest.raises(kind, match=message):
        client.run(plan, id=id)
    with pytest.raises(NotFound, match=id):
        client.get(id)


def test_a_misspelt_action_shows_in_the_failure(client):
    assert "debti" in str(client.run(Saga("x").step("bank.debti", Money(1))).failure)


def test_a_wait_that_ends_first_claims_no_outcome(client, bank, id):
    with pytest.raises(StillRunning, match="still running") as caught:
        client.run(Saga("slow").step("bank.slow"), id=id, timeout=BRIEFLY)
    assert (caught.value.id, caught.value.state) == (id, "running")
    with pytest.raises(Undecided):
        _ = caught.value.transaction.committed
    with pytest.raises(StillRunning):
        client.wait(id, timeout=timedelta(0))
    with pytest.raises(StillRunning):
        list(client.watch(id, timeout=BRIEFLY))

    bank.gate(id).opened.set()
    assert client.wait(id).committed


def test_watch_shows_progress_and_wake_ends_the_wait(client, bank, id):
    client.start(Saga("loan").step("bank.approve"), id=id)
    seen = []
    for version in client.watch(id):
        seen.append(version)
        if version.progress("bank.approve") == {"queue": 3}:
            bank.approved.add(id)
            client.wake(id)

    assert seen[-1].output("bank.approve") == "approved"
    numbers = [version.version for version in seen]
    assert numbers == sorted(set(numbers))


def test_waits_go_on_past_the_length_of_one_call(client, bank, id, monkeypatch):
    monkeypatch.setattr("amends.client._cluster.LONGEST_WAIT_SECONDS", 0.05)
    client.start(Saga("slow").step("bank.slow"), id=id)
    with ThreadPoolExecutor(2) as threads:
        waiting = threads.submit(client.wait, id, timeout=None)
        watching = threads.submit(list, client.watch(id))
        with pytest.raises(StillRunning):
            client.wait(id, timeout=5 * BRIEFLY)
        bank.gate(id).opened.set()
        assert waiting.result().committed and watching.result()[-1].committed


def test_threads_share_one_client(client, bank, id):
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda n: client.run(transfer(), id=f"{id}-{n}"), range(40)))
    assert [result.id for result in results] == [f"{id}-{n}" for n in range(40)]
    assert bank.counts(id) == {"debit": 40, "credit": 40}


def test_batched_starts_each_get_their_own_outcome(coordinator, bank, id):
    plans = [transfer(), transfer(credit=500), Saga("x").step("nobody.home")] * 30

    async def scenario():
        async with AsyncClient(coordinator.address) as client:
            runs = (client.run(plan, id=f"{id}-{n}") for n, plan in enumerate(plans))
            results = await asyncio.gather(*runs, return_exceptions=True)
            return results, [row async for row in client.list(id_prefix=id, state="aborted")]

    results, aborted = asyncio.run(scenario())
    outcomes = [getattr(result, "state", type(result)) for result in results]
    assert outcomes == ["committed", "aborted", InvalidPlan] * 30
    assert len(aborted) == 30
    assert bank.counts(id) == {"debit": 60, "credit": 30, "undo debit": 30}


def test_list_filters_and_pages(client, id, monkeypatch):
    monkeypatch.setattr("amends.client._calls._LARGEST_PAGE", 2)
    results = [client.run(Saga(id).step("bank.debit", Money(n))) for n in (1, 2, 500, 3, 4)]
    newest_first = [result.id for result in reversed(results)]

    def ids(**filter):
        return [row.id for row in client.list(name=id, **filter)]

    assert ids() == newest_first
    assert ids(limit=3) == newest_first[:3]
    assert ids(state="aborted") == [results[2].id]
    assert ids(started_after=datetime.now(UTC) + timedelta(hours=1)) == []


def test_aborts_during_a_step_and_during_its_undo_undo_each_step_once(coordinator, bank, id):
    plan = Saga("x").step("bank.debit", Money(1)).step("bank.slow").step("bank.credit", Money(1))
    step, undo = bank.gate(id), bank.gate(id, "compensate")

    with ThreadPoolExecutor(1) as thread, Client(coordinator.address) as operator:
        with Client(coordinator.address) as caller:
            running = thread.submit(caller.run, plan, id=id)
            step.wait_until_reached()
        with pytest.raises(CallError, match="closed"):
            running.result()
        assert operator.get(id).decision == "undecided"

        assert operator.abort(id, note="first").decision == "abort"
        step.opened.set()
        undo.wait_until_reached()
        assert operator.abort(id, note="second").state == "aborting"
        undo.opened.set()
        result = operator.wait(id)

    assert bank.journal(id) == ["debit", "slow", "undo slow", "undo debit"]
    undone = [event.step for event in result.history if event.kind == "compensated"]
    assert undone == ["bank.slow", "bank.debit"]


def test_a_dropped_connection_or_a_cancelled_caller_changes_nothing(coordinator, client, bank, id):
    ids = [f"{id}-cancelled", f"{id}-dropped"]

    async def leave():
        async with AsyncClient(coordinator.address) as caller:
            plan = Saga("x").step("bank.slow").step("bank.credit", Money(1))
            cancelled, dropped = (asyncio.create_task(caller.run(plan, id=id)) for id in ids)
            for each in ids:
                await asyncio.to_thread(bank.gate(each).wait_until_reached)
            cancelled.cancel()
        with pytest.raises(CallError, match="closed"):
            await dropped

    asyncio.run(leave())
    for each in ids:
        bank.gate(each).opened.set()
        assert client.wait(each).committed
        assert bank.journal(each) == ["slow", "credit"]


def test_an_abort_that_comes_too_late_says_so(client, id):
    client.run(transfer(), id=id)
    assert client.abort(id).decision == "commit"


def test_bulk_retry_takes_only_what_matches_and_keeps_its_rate(client, bank, id, monkeypatch):
    monkeypatch.setitem(bank.broken, "notify", "the mail server is down")
    for number in range(4):
        client.start(Saga(id).retriable("bank.notify", Money(1)), id=f"{id}-{number}")
    wait_until(lambda: client.stuck_summary(name=id).total == 4)
    del bank.broken["notify"]

    assert client.retry_stuck(name=id, phase="compensate").matched == []
    assert client.retry_stuck(name=id, dry_run=True).retried == 0
    began, progress = datetime.now(UTC), []
    report = client.retry_stuck(
        name=id, limit=3, rate=10, on_progress=lambda report: progress.append(report.retried)
    )

    assert datetime.now(UTC) - began >= timedelta(seconds=0.2)
    assert progress == [0, 1, 2, 3]
    assert all(client.wait(each).committed for each in report.matched)
    [left] = client.list(name=id, stuck=True)
    assert client.retry(left.id).id not in report.matched
    assert client.wait(left.id).committed
