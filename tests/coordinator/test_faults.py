"""A real coordinator and a real participant, with faults between them."""

from datetime import timedelta

import grpc
import pytest

from amends import Client, IdReused, InvalidPlan, Retry, Saga, StillRunning, Tcc
from amends._shared.limits import MIB
from amends.v1 import coordinator_pb2 as api
from tests.support.coordinator import Coordinator
from tests.support.ledger import Ledger
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

PATIENT = Retry(max_attempts=100_000)
# Long enough for the first steps on a busy machine, which each test then checks.
SOON = timedelta(seconds=3)


def plan_of(*names, kind=Saga, deadline=None, **payloads):
    plan = kind("plan", deadline=deadline)
    for name in names:
        plan.step("ledger.hold" if kind is Tcc else "ledger.work", payloads.get(name), name=name)
    return plan


def test_a_refusal_at_the_third_step_sends_three_undos_and_runs_two(client, ledger, id):
    result = client.run(plan_of(*"abcd", c={"refuse": True}), id=id)
    assert ledger.received(id) == [
        *(f"execute {name}" for name in "abc"),
        *(f"compensate {name}" for name in "cba"),
    ]
    assert ledger.effects(id) == ["do a", "do b", "undo b", "undo a"]
    assert (len(result.history), result.failure.code) == (8, "sold_out")


def test_starting_again_attaches_and_adds_nothing(client, ledger, id):
    first = client.run(plan_of("a", "b"), id=id)
    assert client.run(plan_of("a", "b"), id=id).to_proto() == first.to_proto()
    with pytest.raises(IdReused, match="step 'b' differs"):
        client.run(plan_of("a", "b", b={"label": "x"}), id=id)
    assert ledger.received(id) == ["execute a", "execute b"]


def test_a_participant_with_no_batch_call_takes_parallel_steps(client, ledger, id):
    names = [f"s{n}" for n in range(20)]
    result = client.run(plan_of(*names, kind=Tcc), id=id)
    assert sorted(ledger.effects(id)) == sorted(
        f"{v} {n}" for n in names for v in ("do", "confirm")
    )
    assert not any(event.failed_attempts for event in result.history)


@pytest.mark.parametrize("restart", [False, True])
def test_a_step_that_never_replies_is_undone_at_the_deadline(
    coordinator, client, ledger, id, restart
):
    ledger.hold_reply(id, "execute", "b")
    client.start(plan_of("a", "b", deadline=SOON), id=id)
    ledger.wait_for_effect(id, "do b")
    if restart:
        coordinator.kill()
        coordinator.start()
    assert client.wait(id).failure.kind == "deadline"
    assert ledger.effects(id) == ["do a", "do b", "undo b", "undo a"]


def test_a_deadline_undoes_nothing_once_finished_or_past_the_pivot(client, ledger, id):
    client.run(plan_of("a", deadline=SOON), id=f"{id}-finished")
    mended = ledger.fail(id, "execute", "last")
    plan = plan_of("a", deadline=SOON).pivot("ledger.work", name="pivot")
    client.start(plan.retriable("ledger.work", name="last", retry=PATIENT), id=id)
    later = plan_of("a", a={"pending": True}, deadline=SOON)
    assert client.run(later).failure.kind == "deadline"
    mended.set()
    assert client.wait(id).committed
    assert client.abort(f"{id}-finished").committed
    assert ledger.effects(id) == ["do a", "do pivot", "do last"]
    assert ledger.received(f"{id}-finished") == ["execute a"]


def test_a_pivot_whose_reply_is_lost_commits_with_its_answer(client, ledger, id):
    ledger.hold_reply(id, "execute", "pivot")
    plan = plan_of("a", deadline=SOON).pivot("ledger.hold", {"label": "gold"}, name="pivot")
    result = client.run(plan.retriable("ledger.work", name="gift", when=("pivot", "gold")), id=id)
    assert result.committed
    assert result.output("pivot", bytes) == f"{result.uid}.1".encode()
    assert ledger.effects(id) == ["do a", "do pivot", "do gift", "confirm pivot"]


@pytest.mark.parametrize(
    ("phase", "plan", "effects"),
    [
        ("confirm", plan_of("a", kind=Tcc), ["do a", "confirm a"]),
        ("compensate", plan_of("a", "b", b={"refuse": True}), ["do a", "undo a"]),
    ],
)
def test_what_always_fails_is_stuck_until_it_is_mended(client, ledger, id, phase, plan, effects):
    mended = ledger.fail(id, phase, "a")
    client.start(plan, id=id)
    wait_until(lambda: client.get(id).stuck)
    assert "the disk is on fire" in client.get(id).last_error
    assert [row.phase for row in client.list(stuck=True, id_prefix=id)] == [phase]
    assert ledger.received(id).count(f"{phase} a") == 4
    mended.set()
    client.retry(id, actor="operator", note="mended")
    assert not client.wait(id).stuck
    assert ledger.effects(id) == effects


def test_aborting_twice_and_hanging_up_undoes_each_step_once(client, stub, ledger, id):
    ledger.hold_reply(id, "execute", "b")
    undo_may_end = ledger.hold_reply(id, "compensate", "b")
    request = api.StartRequest(id=id, plan=plan_of(*"abc").to_proto(), wait={"seconds": 60})
    call = stub.Start.future(request)
    ledger.wait_for_effect(id, "do b")
    call.cancel()
    assert client.get(id).decision == "undecided"
    assert client.abort(id).decision == "abort"
    ledger.wait_for_effect(id, "undo b")
    assert client.abort(id).decision == "abort"
    undo_may_end.set()
    assert client.wait(id).aborted
    assert ledger.effects(id) == ["do a", "do b", "undo b", "undo a"]


def test_a_missing_action_shows_as_an_error_and_aborts_nothing_meanwhile(tmp_path, id):
    with (
        Ledger(tmp_path) as ledger,
        Coordinator(tmp_path, {"ledger": ledger.address}) as coordinator,
        Client(coordinator.address) as client,
    ):
        client.start(Saga("plan").step("ledger.newer"), id=id)
        wait_until(lambda: "newer" in client.get(id).last_error)
        with pytest.raises(StillRunning, match="newer"):
            client.wait(id, timeout=timedelta(milliseconds=200))
        ledger.participant.transactional("newer", read_only=True)(lambda ctx, payload: None)
        assert client.wait(id).committed


def test_a_graceful_stop_hands_everything_to_the_next_start(coordinator, client, ledger, id):
    may_reply = ledger.hold_reply(id, "execute", "b")
    client.start(plan_of(*"abc"), id=id)
    ledger.wait_for_effect(id, "do b")
    assert coordinator.stop() == 0
    may_reply.set()
    coordinator.start()
    assert client.wait(id).committed
    assert ledger.received(id) == ["execute a", "execute b", "execute b", "execute c"]


def test_sizes_just_under_and_over_the_limits(client, ledger, id):
    assert client.run(plan_of("a", a={"output_bytes": MIB})).output("a", bytes) == bytes(MIB)
    over = client.run(plan_of("a", a={"output_bytes": MIB + 1}), id=id)
    assert over.failure.kind == "too_large"
    assert (ledger.received(id), ledger.effects(id)) == (["execute a", "compensate a"], [])

    plan = Saga("plan").step("ledger.work").to_proto()
    plan.steps[0].payload.json = '{"pad":"%s"}' % ("x" * (MIB - 10))
    assert client.run(plan).committed
    plan.steps[0].payload.json += " "
    with pytest.raises(InvalidPlan, match="over the limit"):
        client.run(plan)


def test_outputs_that_pass_a_limit_only_together_leave_nothing_standing(client, stub, ledger, id):
    plan = plan_of(*"abcde", **{name: {"output_bytes": MIB} for name in "abcde"})
    result = client.run(plan.step("ledger.work", name="sum", uses=list("abcde")), id=id)
    assert (result.failure.kind, result.failure.step) == ("too_large", "sum")
    assert sorted(ledger.effects(id)) == [f"{verb} {n}" for verb in ("do", "undo") for n in "abcde"]
    # A plain client, with gRPC's limit of 4 MiB a message.
    assert stub.Get(api.GetRequest(id=id)).transaction.steps[4].output_omitted


def test_watch_sends_rising_versions_and_ends_with_the_final_state(client, ledger, id):
    may_reply = ledger.hold_reply(id, "execute", "b")
    client.start(plan_of("a", "b"), id=id)
    seen = []
    for state in client.watch(id):
        seen.append(state)
        if state.steps["a"].state == "done":
            may_reply.set()
    assert seen[-1].committed
    versions = [state.version for state in seen]
    assert versions == sorted(set(versions))


def test_a_paused_participant_gets_nothing_until_it_is_resumed(client, ledger, id):
    client.pause("ledger", note="deploying")
    try:
        client.start(plan_of("a"), id=id)
        wait_until(lambda: client.get(id).steps["a"].activity.wait_reason == "paused")
        assert ledger.received(id) == []
    finally:
        client.resume("ledger")
    assert client.wait(id).committed


def test_pages_list_each_transaction_once_newest_first(client, stub, id):
    ids = [f"{id}-{n}" for n in range(7)]
    for n, each in enumerate(ids):
        client.run(Saga(id).step("ledger.work", {"refuse": n % 2}), id=each)
    for wanted, expected in (({"name": id}, ids[::-1]), ({"id_prefix": id}, ids)):
        request, listed = api.ListRequest(filter=wanted, page_size=3), []
        while True:
            page = stub.List(request)
            listed += [row.id for row in page.transactions]
            if not page.next_page_token:
                break
            request.page_token = page.next_page_token
        assert listed == expected
    with pytest.raises(grpc.RpcError, match="page token"):
        stub.List(api.ListRequest(page_token=request.page_token))


@pytest.mark.postgres
def test_a_connection_cut_in_the_middle_of_any_commit_leaves_one_outcome(
    postgres, ledger, tmp_path
):
    url = postgres.create_database()
    with (
        Proxy(postgres.port) as proxy,
        Coordinator(
            tmp_path, {"ledger": ledger.address}, url.replace(str(postgres.port), str(proxy.port))
        ) as coordinator,
        Client(coordinator.address) as client,
    ):
        for save in range(3):
            for delivered in (True, False):
                id, cuts = f"cut-{save}-{delivered}", proxy.cuts
                # Only a save has the id in quotes.
                proxy.cut_at(f'"{id}"'.encode(), skip=save, delivered=delivered)
                result = client.run(plan_of("a", "b", b={"refuse": True}), id=id)
                assert proxy.cuts == cuts + 1
                assert result.aborted
                assert client.get(id).to_proto() == result.to_proto()
                assert ledger.effects(id) == ["do a", "undo a"]
