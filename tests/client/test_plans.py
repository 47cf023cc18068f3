import subprocess
import sys
from datetime import timedelta

import pytest

import amends
from amends import Retry, Saga, Tcc
from amends.v1 import transaction_pb2 as pb


def test_every_option_reaches_the_message():
    retry = Retry(
        max_attempts=3, initial_backoff=timedelta(milliseconds=50), max_backoff=timedelta(seconds=2)
    )
    plan = (
        Saga("order", deadline=timedelta(minutes=5))
        .step("risk.check", {"b": 1, "a": 2}, name="risk")
        .step("pay.v2.charge", after=[], when=("risk", ["low", "none"]), retry=retry)
        .pivot("stock.take", b"\x00", timeout=timedelta(seconds=1.5), after="risk")
        .retriable("mail.send", uses={"receipt": "pay.v2.charge"})
        .on_abort("mail.sorry")
        .to_proto()
    )

    assert (plan.name, plan.mode, plan.deadline.seconds) == ("order", pb.MODE_SAGA, 300)
    risk, charge, take, send, sorry = plan.steps
    assert (risk.name, risk.payload.json) == ("risk", '{"a":2,"b":1}')
    assert not risk.HasField("after")
    assert (charge.participant, charge.action) == ("pay", "v2.charge")
    assert charge.HasField("after") and not charge.after.names
    assert charge.when == pb.Condition(step="risk", labels=["low", "none"])
    assert (charge.retry.max_attempts, charge.retry.max_backoff.seconds) == (3, 2)
    assert charge.retry.initial_backoff.ToMilliseconds() == 50
    assert (take.payload.raw, take.after.names) == (b"\x00", ["risk"])
    assert take.timeout.ToMilliseconds() == 1500
    assert dict(send.uses) == {"receipt": "pay.v2.charge"}
    assert [step.kind for step in (risk, take, send, sorry)] == [
        pb.STEP_KIND_COMPENSABLE,
        pb.STEP_KIND_PIVOT,
        pb.STEP_KIND_RETRIABLE,
        pb.STEP_KIND_ON_ABORT,
    ]
    assert Tcc("trip").to_proto().mode == pb.MODE_TCC


def test_a_plan_is_apart_from_its_payloads_and_its_message():
    order = {"items": [1]}
    plan = Saga("order").step("a.b", order)
    order["items"].append(2)
    plan.to_proto().steps.add()

    assert [step.payload.json for step in plan.to_proto().steps] == ['{"items":[1]}']


def test_a_set_of_names_gives_the_same_plan_in_every_process():
    names = [f"step-{number:02}" for number in range(20)]
    assert Saga("x").step("a.b", after=set(names)).to_proto().steps[0].after.names == names


def test_a_plan_does_not_show_its_payloads():
    assert repr(Saga("order").step("a.b", {"card": "4242"})) == "<Saga 'order' ['a.b']>"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Saga("x").step("charge"), '"participant.action"'),
        (lambda: Saga("x").step(print), '"participant.action"'),
        (lambda: Saga("x", deadline=300), "deadline= takes a timedelta"),
        (lambda: Saga("x", deadline=timedelta(0)), "longer than zero"),
        (lambda: Saga("x").step("a.b", timeout=5), "timeout= takes a timedelta"),
        (lambda: Saga("x").step("a.b", afer=["c"]), "Did you mean 'after'"),
        (lambda: Saga("x").step("a.b", when="low"), "when= takes a step and a label"),
        (lambda: Saga("x").step("a.b", retry=3), r"Retry\(max_attempts=3\)"),
        (lambda: Saga("x").step("a.b", object()), "cannot be sent as JSON"),
        (lambda: Retry(max_attempts=0), "at least 1"),
    ],
)
def test_a_mistake_is_named_where_it_is_made(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_every_exported_name_exists():
    assert [name for name in amends.__all__ if not hasattr(amends, name)] == []
    assert not hasattr(amends, "Sage")


def test_a_caller_does_not_import_the_participants_libraries():
    code = (
        "import sys; from amends import Client, Saga; Saga('x').step('a.b', {'n': 1}); "
        "print(sorted({'sqlalchemy', 'pydantic'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
