"""Any node answers any call, whichever node holds the transaction (C5)."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import grpc
import pytest

from amends import IdReused, Retry, Tcc
from amends.v1 import coordinator_pb2 as api
from amends.v1 import transaction_pb2 as pb
from amends.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from tests.cluster.nodes import PATIENCE, Nodes, plan_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.postgres


@pytest.fixture(scope="module")
def nodes(postgres, ledger, tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("nodes"), postgres.create_database(), ledger) as nodes:
        yield nodes


@pytest.fixture(scope="module")
def pair(nodes):
    return [nodes.start(lease="1h", clock_skew="100ms", stuck_probe="1h") for _ in range(2)]


@pytest.fixture
def here(pair, connect):
    return connect(pair[0])


@pytest.fixture
def there(pair, connect):
    return connect(pair[1])


@pytest.fixture
def stubs(pair):
    with grpc.insecure_channel(pair[0].address) as a, grpc.insecure_channel(pair[1].address) as b:
        yield CoordinatorServiceStub(a), CoordinatorServiceStub(b)


def open_plan(*names, deadline=None):
    plan = plan_of(*names, kind=Tcc, deadline=deadline).to_proto()
    plan.open = True
    return plan


def extension(id, name):
    steps = plan_of(name, kind=Tcc).to_proto().steps
    return api.ExtendRequest(id=id, steps=steps, wait={"seconds": 100})


def test_another_node_reads_waits_and_watches_without_taking_over(here, there, ledger, id):
    replied = ledger.hold_reply(id, "execute", "a")
    here.start(plan_of("a", "b"), id=id)
    assert there.get(id).state == "running"
    assert [row.id for row in there.list(id_prefix=id)] == [id]
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(there.wait, id, timeout=PATIENCE)
        attached = threads.submit(there.run, plan_of("a", "b"), id=id, timeout=PATIENCE)
        watch = there.watch(id, timeout=PATIENCE)
        assert next(watch).state == "running"
        replied.set()
        *_, last = watch
        assert last.committed
        assert waiting.result().to_proto() == attached.result().to_proto() == last.to_proto()
    assert ledger.received(id) == ["execute a", "execute b"]


def test_one_id_started_on_both_nodes_at_once_runs_once(here, there, ledger, id):
    ids = [f"{id}-{number}" for number in range(40)]
    with ThreadPoolExecutor(16) as threads:
        runs = [
            [threads.submit(client.run, plan_of("a"), id=id) for client in (here, there)]
            for id in ids
        ]
    for id, (one, other) in zip(ids, runs, strict=True):
        assert one.result().uid == other.result().uid
        assert ledger.received(id) == ["execute a"]
    with pytest.raises(IdReused):
        there.start(plan_of("b"), id=ids[0])


def test_an_open_transaction_can_change_node_at_every_call(stubs, ledger, id):
    stubs[0].Start(api.StartRequest(id=id, plan=open_plan()))
    for turn, name in enumerate("abc", 1):
        (step,) = stubs[turn % 2].Extend(extension(id, name)).transaction.steps
        assert (step.name, step.state) == (name, pb.STEP_STATE_DONE)
    result = stubs[0].Commit(api.CommitRequest(id=id, wait={"seconds": 100})).transaction
    assert result.state == pb.STATE_COMMITTED
    assert sorted(ledger.effects(id)) == [f"{v} {n}" for v in ("confirm", "do") for n in "abc"]


def test_an_abort_on_another_node_reaches_the_caller_who_waits_on_the_first(
    here, there, ledger, id
):
    replied = ledger.hold_reply(id, "execute", "b")
    with ThreadPoolExecutor() as threads:
        running = threads.submit(here.run, plan_of("a", "b", "c"), id=id, timeout=PATIENCE)
        ledger.wait_for_effect(id, "do b")
        assert there.abort(id).decision == "abort"
        assert running.result().aborted
    replied.set()
    assert ledger.effects(id) == ["do a", "do b", "undo b", "undo a"]


def test_another_node_wakes_a_pending_step(nodes, here, there, ledger, id):
    here.start(plan_of("a", a={"pending": True}), id=id)
    nodes.wait_until_parked(id)
    there.wake(id)
    wait_until(lambda: ledger.received(id) == ["execute a"] * 2)


def test_another_node_retries_and_resolves_what_is_stuck(here, there, ledger, id):
    ledger.fail(id, "confirm", "a")
    mended = ledger.fail(id, "confirm", "b")
    plan = Tcc("plan")
    for name in "ab":
        plan.step(
            "ledger.hold", name=name, retry=Retry(max_attempts=3), timeout=timedelta(seconds=3)
        )
    here.start(plan, id=id)
    wait_until(lambda: {"confirm a", "confirm b"} <= set(ledger.received(id)))
    wait_until(lambda: there.get(id).stuck)
    mended.set()
    there.retry(id)
    ledger.wait_for_effect(id, "confirm b")
    here.resolve(id, "a", "confirmed", note="Confirmed by hand.")
    assert there.wait(id, timeout=PATIENCE).committed
    assert "confirm a" not in ledger.effects(id)


def test_a_pause_on_one_node_holds_on_the_other(nodes, here, there, ledger, id):
    here.pause("ledger")
    try:
        wait_until(lambda: there.participants()[0].paused)
        there.start(plan_of("a"), id=id)
        nodes.wait_until_parked(id)
        assert ledger.received(id) == []
    finally:
        here.resume("ledger")
    assert there.wait(id).committed


@pytest.mark.timeout(600)
def test_commit_the_deadline_and_a_new_step_race_to_one_decision(stubs, here, ledger, id):
    def race(number):
        chance, racer = random.Random(number), f"{id}-{number}"
        # From no time at all to plenty, so each side wins some on a machine of any speed.
        deadline = timedelta(seconds=0.002 * 10 ** chance.uniform(0, 4))
        start = api.StartRequest(id=racer, plan=open_plan("a", deadline=deadline))
        chance.choice(stubs).Start(start)
        one, other = chance.sample(stubs, 2)
        calls = [(one.Commit, api.CommitRequest(id=racer)), (other.Extend, extension(racer, "b"))]
        futures = {}
        for call, request in chance.sample(calls, 2):
            futures[type(request)] = call.future(request)
            time.sleep(chance.choice([0, 0.002, 0.02]))
        told = futures[api.CommitRequest].result().transaction.decision
        added = futures[api.ExtendRequest]
        result = here.wait(racer, timeout=PATIENCE)
        final, effects = result.to_proto().decision, ledger.effects(racer)

        assert told in (pb.DECISION_UNDECIDED, final)
        if added.code() == grpc.StatusCode.OK:
            answer = added.result().transaction
            assert answer.decision in (pb.DECISION_UNDECIDED, final)
            assert answer.HasField("failure") or "do b" in effects
        else:
            assert added.code() == grpc.StatusCode.FAILED_PRECONDITION
            assert "b" not in result.steps
        for name in "ab":
            own = [effect.split()[0] for effect in effects if effect.endswith(f" {name}")]
            if name not in result.steps:
                assert own == []
            elif result.committed:
                assert own == ["do", "confirm"]
            else:
                assert own in ([], ["do", "undo"])
        return result.committed, "b" in result.steps

    with ThreadPoolExecutor(8) as threads:
        endings = Counter(threads.map(race, range(500)))
    assert {(True, True), (True, False), (False, False)} <= endings.keys()
