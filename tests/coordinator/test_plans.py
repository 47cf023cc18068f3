import pytest

from amends._shared.limits import MAX_STEPS, MIB
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core import requests
from amends_coordinator.core.errors import Rejected
from tests.coordinator.script import Script

PIVOT, RETRIABLE, ON_ABORT = pb.STEP_KIND_PIVOT, pb.STEP_KIND_RETRIABLE, pb.STEP_KIND_ON_ABORT


def step(name, **fields):
    return pb.Step(**{"name": name, "participant": "p", "action": "act", **fields})


def plan(*steps, **fields):
    return pb.Plan(**{"name": "plan", "steps": steps, **fields})


def after(*names):
    return {"names": names}


BAD_PLANS = {
    "has no steps": plan(),
    "plan's name must have 1 to 128": plan(step("a"), name=""),
    "unknown mode 9": plan(step("a"), mode=9),
    "deadline must be more than zero": plan(step("a"), deadline={"seconds": -1}),
    "unknown kind 9": plan(step("a", kind=9)),
    "control character": plan(step("a\n")),
    "action must have": plan(step("a", action="")),
    "no participant 'pp'.*Did you mean 'p'": plan(step("a", participant="pp")),
    "Two steps are named 'p.act'": plan(step(""), step("")),
    "'b' can fail, but comes after the pivot step 'a'": plan(step("a", kind=PIVOT), step("b")),
    "'b' can fail, but comes after the retriable": plan(step("a", kind=RETRIABLE), step("b")),
    "both pivots": plan(step("a", kind=PIVOT), step("b", kind=PIVOT)),
    "Move it after the pivot": plan(step("a", kind=RETRIABLE), step("b", kind=PIVOT)),
    "pivot step 'c' cannot be undone, so it must follow 'b'": plan(
        step("a"), step("b"), step("c", kind=PIVOT, after=after("a"))
    ),
    "retriable step 'c' cannot be undone, so it must follow 'b'": plan(
        step("a"), step("b", kind=PIVOT), step("c", kind=RETRIABLE, after=after("a"))
    ),
    "retriable step 'c' cannot be undone, so it must follow 'a'": plan(
        step("a"), step("b", kind=RETRIABLE), step("c", kind=RETRIABLE, after=after())
    ),
    "'a' follows 'b', but no step before it": plan(step("a", after=after("b")), step("b")),
    "'a' uses 'a', but no step before it": plan(step("a", uses={"x": "a"})),
    "only one of them is an on-abort": plan(step("a"), step("b", kind=ON_ABORT, uses={"x": "a"})),
    "needs a label": plan(step("a"), step("b", when={"step": "a"})),
    "timeout of step 'a' must be": plan(step("a", timeout={})),
    "initial backoff": plan(step("a", retry={"initial_backoff": {"seconds": 10**11}})),
    "1,048,577 bytes, over the limit": plan(step("a", payload={"raw": bytes(MIB + 1)})),
    "2,001 steps": plan(*(step(str(n)) for n in range(MAX_STEPS + 1))),
    "over the limit of 16,777,216": plan(
        *(step(str(n), payload={"raw": bytes(MIB)}) for n in range(16))
    ),
}


@pytest.mark.parametrize("words", BAD_PLANS)
def test_a_bad_plan_is_turned_down_with_its_cause(words):
    with pytest.raises(Rejected, match=words):
        Script(BAD_PLANS[words])


def test_the_largest_plan_runs_and_its_graph_is_linear():
    half = MAX_STEPS // 2
    parallel = [step(f"a{n}", after=after()) for n in range(half)]
    script = Script(plan(*parallel, *(step(f"b{n}") for n in range(half))))
    assert sum(len(each.after) for each in script.tx.graph.steps) < MAX_STEPS
    script.finish()
    assert script.view.state == pb.STATE_COMMITTED


def test_a_repeated_start_may_spell_defaults_out_but_change_nothing():
    tx = Script(plan(step(""))).tx
    spelled = step("p.act", kind=pb.STEP_KIND_COMPENSABLE, payload={})
    requests.check_same_plan(tx, plan(spelled, mode=pb.MODE_SAGA))
    for other in (
        plan(step("", payload={"json": "1"})),
        plan(step(""), step("b")),
        plan(step(""), deadline={"seconds": 1}),
        plan(step(""), mode=pb.MODE_TCC),
        plan(step(""), open=True),
    ):
        with pytest.raises(Rejected, match="another plan"):
            requests.check_same_plan(tx, other)
