"""Most plans differ from an earlier one only in their payloads, and can copy its graph."""

from collections.abc import Container
from functools import lru_cache

from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core.errors import Rejected
from amends_coordinator.core.graph import Graph
from amends_coordinator.core.record_pb2 import Journal, Outline

# Far below every limit on size, so a copy needs no check of those.
_MAX_PLAN_BYTES = 65_536
_MAX_OUTLINE_BYTES = 2048


def copied_graph(plan: pb.Plan, fragment: bytes, known: Container[str]) -> Graph | None:
    """`fragment` is a journal of the plan. None leaves the work, or the error, to `Graph.add`."""
    if plan.open or len(fragment) > _MAX_PLAN_BYTES:
        return None
    outline = Outline.FromString(fragment)
    outline.DiscardUnknownFields()
    key = outline.SerializeToString()
    if len(key) > _MAX_OUTLINE_BYTES or (template := _template(key)) is None:
        return None
    graph, participants = template
    for name in participants:
        if name not in known:
            return None
    return graph.copy_for(plan.steps, len(fragment))


@lru_cache(maxsize=128)
def _template(outline: bytes) -> tuple[Graph, set[str]] | None:
    plan = Journal.FromString(outline).plan
    graph, participants = Graph.of(plan), {step.participant for step in plan.steps}
    try:
        graph.add(plan.steps, len(outline), participants)
    except Rejected:
        return None
    return graph, participants
