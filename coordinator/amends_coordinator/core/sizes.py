"""Limits that only show once outputs are known."""

from amends._shared.limits import MAX_COMMAND_BYTES, MAX_OUTPUTS_BYTES, MAX_PAYLOAD_BYTES
from amends._shared.payloads import payload_bytes
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core.graph import Graph
from amends_coordinator.core.steps import Step

TOO_LARGE = "too_large"
# The tags and lengths around one entry of a protobuf map.
_INPUT_ENVELOPE_BYTES = 16


def too_large(step: Step, reason: str) -> pb.Failure:
    return pb.Failure(kind=pb.FAILURE_KIND_TOO_LARGE, step=step.name, code=TOO_LARGE, reason=reason)


def input_problem(step: Step) -> str:
    """Why the step's Execute cannot be sent, going by the outputs so far; or nothing."""
    if not step.uses:
        return ""
    size = payload_bytes(step.spec.payload)
    for name, source in step.uses.items():
        if source.done and source.done.output_dropped:
            return f"It uses the output of {source.name!r}, which was too large to keep."
        size += source.output_bytes + len(name.encode()) + _INPUT_ENVELOPE_BYTES
    if size > MAX_COMMAND_BYTES:
        return (
            f"Its payload and inputs have {size:,} bytes, over the limit of {MAX_COMMAND_BYTES:,}."
        )
    return ""


def output_problem(size: int, earlier_bytes: int) -> str:
    if size > MAX_PAYLOAD_BYTES:
        return f"Its output has {size:,} bytes, over the limit of {MAX_PAYLOAD_BYTES:,}."
    if size + earlier_bytes > MAX_OUTPUTS_BYTES:
        return f"With its output, the outputs pass their limit of {MAX_OUTPUTS_BYTES:,} bytes."
    return ""


def oversized_before_pivot(graph: Graph) -> pb.Failure | None:
    """C7. A step that is known not to fit aborts the transaction while that is still possible."""
    if not graph.passes_outputs:
        return None
    for kind in (pb.STEP_KIND_PIVOT, pb.STEP_KIND_RETRIABLE):
        for step in graph.by_kind.get(kind, ()):
            if step.uses and (problem := input_problem(step)):
                return too_large(step, problem)
    return None
