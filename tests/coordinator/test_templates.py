"""A graph that is copied from a template is the one that would have been built."""

from datetime import timedelta

import pytest

from amends import Retry, Saga, Tcc
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core import requests
from amends_coordinator.core.errors import Rejected
from amends_coordinator.core.graph import Graph
from amends_coordinator.core.record_pb2 import Journal, Outline
from amends_coordinator.core.steps import Step
from amends_coordinator.core.templates import copied_graph
from tests.coordinator.script import POLICY

VARIANTS = [
    {},
    {"after": ()},
    {"after": "p.a"},
    {"uses": {"first": "p.a"}},
    {"when": ("p.b", "yes")},
    {"timeout": timedelta(seconds=3)},
    {"retry": Retry(max_attempts=2)},
    {"name": "third"},
]


def contents(graph):
    def plain(value):
        if isinstance(value, Step):
            assert graph.steps[value.index] is value
            return value.index
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    steps = [[plain(getattr(step, name)) for name in Step.__slots__] for step in graph.steps]
    totals = graph.mode, graph.size_bytes, graph.passes_outputs
    return steps, totals, plain(graph.by_kind), plain(graph.by_name)


def test_an_outline_has_every_field_of_a_step_but_its_payload():
    def numbers(message):
        return {field.name: field.number for field in message.DESCRIPTOR.fields}

    assert numbers(pb.Step).items() - numbers(Outline.Step).items() == {("payload", 5)}


@pytest.mark.parametrize("mode", [Saga, Tcc])
def test_each_plan_gets_its_own_steps_and_payloads(mode):
    for payload in ("one", "another"):
        for options in VARIANTS:
            steps = mode("x").step("p.a", payload).step("p.b").step("q.c", payload, **options)
            plan = steps.pivot("p.d").on_abort("p.e", payload).to_proto()
            fragment, built = Journal(plan=plan).SerializeToString(), Graph.of(plan)
            built.add(plan.steps, len(fragment), {"p", "q"})
            assert contents(copied_graph(plan, fragment, {"p", "q"})) == contents(built)


def test_a_participant_that_has_left_the_configuration_is_still_noticed():
    plan = Saga("x").step("p.a").step("q.b").to_proto()
    requests.start("a", "uid", plan, {"p", "q"}, POLICY, 0)
    with pytest.raises(Rejected, match="no participant 'q'"):
        requests.start("b", "uid", plan, {"p"}, POLICY, 0)
