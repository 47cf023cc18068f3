"""The demo's traces, as a real Jaeger serves them."""

import re

import pytest

from amends_demo.runner.stage import PARTICIPANTS
from tests.demo.running import Demo, scenes_of
from tests.support.jaeger import Jaeger

pytestmark = [pytest.mark.jaeger, pytest.mark.timeout(400)]

COORDINATOR = "amends-coordinator"


@pytest.fixture(scope="module")
def jaeger(tmp_path_factory):
    with Jaeger(tmp_path_factory.mktemp("jaeger")) as jaeger:
        yield jaeger


@pytest.fixture(scope="module")
def trace_ids(tmp_path_factory, jaeger):
    """From the link that the demo prints for each scene."""
    link = f"{jaeger.url}/trace/"
    folder = tmp_path_factory.mktemp("demo")
    with Demo(folder, "--trace-url", link + "{trace_id}", env=jaeger.env) as demo:
        assert demo.wait() == 0, demo.output
    return {
        number: re.search(f"Trace: {re.escape(link)}([0-9a-f]{{32}})", "\n".join(lines))[1]
        for number, lines in scenes_of(demo.output).items()
    }


def tree(spans, parent_id=""):
    """{(service, name): subtree}. Repeats of a command fold into one."""
    branches = {}
    for span in spans:
        if span.parent_id == parent_id:
            branches.setdefault((span.service, span.name), {}).update(tree(spans, span.span_id))
    return branches


def commands(*names, inside=None):
    """Each as the coordinator's span, with the participant's below it."""
    return {
        (COORDINATOR, name): {(re.split("[ .]", name)[1], name): inside or {}} for name in names
    }


def under_the_caller(jaeger, trace_id):
    ((service, _), below), *other_roots = tree(jaeger.trace(trace_id)).items()
    assert (service, other_roots) == ("demo", [])
    return below


RESERVE = commands("execute inventory.reserve", inside={("inventory", "look up stock"): {}})
ORDER = commands("execute orders.create", "execute payments.charge") | RESERVE
HOLDS = [f"{service}.hold" for service in ("flights", "hotels", "cars", "wallets")]


def test_every_process_reports(jaeger, trace_ids):
    assert jaeger.services() == {"demo", COORDINATOR, *PARTICIPANTS}


def test_a_commit(jaeger, trace_ids):
    steps = ORDER | commands("execute orders.approve", "execute mail.confirm")
    assert under_the_caller(jaeger, trace_ids[1]) == {(COORDINATOR, "saga place-order"): steps}


def test_an_abort(jaeger, trace_ids):
    undo = commands("compensate payments.charge", "compensate orders.create")
    steps = ORDER | undo | commands("execute mail.apologise")
    assert under_the_caller(jaeger, trace_ids[2]) == {(COORDINATOR, "saga place-order"): steps}


@pytest.mark.parametrize(("scene", "ending"), [(3, "confirm"), (4, "compensate")])
def test_a_trip(jaeger, trace_ids, scene, ending):
    steps = commands(*(f"{phase} {hold}" for phase in ("execute", ending) for hold in HOLDS))
    assert under_the_caller(jaeger, trace_ids[scene]) == {(COORDINATOR, "tcc book-trip"): steps}


def test_the_work_of_a_restarted_coordinator_joins_the_same_trace(jaeger, trace_ids):
    steps = under_the_caller(jaeger, trace_ids[7])[COORDINATOR, "saga place-order"]
    assert steps.items() >= commands("execute orders.approve", "execute mail.confirm").items()


@pytest.mark.parametrize(
    ("tags", "scenes"),
    [
        ({"amends.transaction.id": "order-2"}, [2]),
        ({"amends.plan.name": "book-trip"}, [3, 4]),
        ({"amends.outcome": "aborted"}, [2, 4, 6]),
        ({"amends.refusal.code": "out_of_stock"}, [2]),
    ],
)
def test_traces_are_found_by_their_attributes(jaeger, trace_ids, tags, scenes):
    assert jaeger.search(COORDINATOR, tags) == {trace_ids[scene] for scene in scenes}
