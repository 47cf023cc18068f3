"""Turns a plan's steps into a graph, and turns down a plan that could not be undone."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Self

from amends._shared.limits import MAX_NAME_CHARS, MAX_PAYLOAD_BYTES, MAX_PLAN_BYTES, MAX_STEPS
from amends._shared.text import suggest
from amends.v1 import transaction_pb2 as pb
from amends.v1.transaction_pb2 import STEP_KIND_COMPENSABLE as COMPENSABLE
from amends.v1.transaction_pb2 import STEP_KIND_ON_ABORT as ON_ABORT
from amends.v1.transaction_pb2 import STEP_KIND_PIVOT as PIVOT
from amends.v1.transaction_pb2 import STEP_KIND_RETRIABLE as RETRIABLE
from amends_coordinator.core import checks
from amends_coordinator.core.checks import invalid_plan, quoted
from amends_coordinator.core.errors import Rejected
from amends_coordinator.core.steps import Step

# Steps that nothing follows yet. To follow these is to follow all, so edges stay linear.
Ends = dict[Step, None]

_KIND_NAMES = {COMPENSABLE: "compensable", PIVOT: "pivot", RETRIABLE: "retriable"}


@dataclass(slots=True, eq=False, repr=False)
class Graph:
    mode: pb.Mode.ValueType
    size_bytes: int = 0
    # Whether any step may use another's output.
    passes_outputs: bool = False
    steps: list[Step] = field(default_factory=list)
    by_kind: dict[int, list[Step]] = field(default_factory=dict)
    _by_name: dict[str, Step] | None = None
    _ends: Ends = field(default_factory=dict)
    _abort_ends: Ends = field(default_factory=dict)
    # The first step that is past the point of no return, or is that point.
    _turning: Step | None = None
    _compensable_ends: frozenset[Step] = frozenset()

    @classmethod
    def of(cls, plan: pb.Plan) -> Self:
        """With none of its steps yet."""
        return cls(plan.mode or pb.MODE_SAGA)

    @property
    def by_name(self) -> dict[str, Step]:
        if self._by_name is None:
            self._by_name = {step.name: step for step in self.steps}
        return self._by_name

    def copy_for(self, specs: Sequence[pb.Step], size_bytes: int) -> "Graph":
        """For the same steps with other payloads. Neither graph may take more steps."""
        steps: list[Step] = []
        by_kind: dict[int, list[Step]] = {}
        for step in self.steps:
            steps.append(copy := step.copy_for(specs[step.index], steps))
            by_kind.setdefault(step.kind, []).append(copy)
        ends = self._ends, self._abort_ends
        return Graph(self.mode, size_bytes, self.passes_outputs, steps, by_kind, None, *ends)

    def add(
        self, specs: Sequence[pb.Step], size_bytes: int, participants: Collection[str] | None
    ) -> list[Step]:
        """Add all the steps or none. Steps from the log pass None for `participants`."""
        first = len(self.steps)
        self._check_totals(first + len(specs), self.size_bytes + size_bytes)
        before = (dict(self._ends), dict(self._abort_ends), self._turning)
        try:
            for spec in specs:
                step = Step(len(self.steps), spec)
                if participants is not None:
                    self._check_fields(step, participants, size_bytes)
                self._link(step)
        except Rejected:
            for step in self.steps[first:]:
                del self.by_name[step.name]
            del self.steps[first:]
            self._ends, self._abort_ends, self._turning = before
            raise
        self.size_bytes += size_bytes
        added = self.steps[first:]
        for step in added:
            self.by_kind.setdefault(step.kind, []).append(step)
            for earlier in step.after:
                earlier.followers.append(step.index)
        return added

    @staticmethod
    def _check_totals(count: int, size_bytes: int) -> None:
        if count > MAX_STEPS:
            raise invalid_plan(
                f"The plan has {count:,} steps, over the limit of {MAX_STEPS:,}. "
                "Let one step handle several items, or split the transaction."
            )
        if size_bytes > MAX_PLAN_BYTES:
            raise invalid_plan(
                f"The plan has {size_bytes:,} bytes, over the limit of {MAX_PLAN_BYTES:,}. "
                "Store large data elsewhere and pass references to it."
            )

    def _check_fields(self, step: Step, participants: Collection[str], size_bytes: int) -> None:
        spec = step.spec
        if step.participant not in participants:
            checks.check_participant(step.participant, participants, f" (step {quoted(step.name)})")
        checks.check_name(step.action, "A step's action")
        if spec.name:
            checks.check_name(step.name, "A step's name")
        if step.name in self.by_name:
            raise invalid_plan(f"Two steps are named {step.name!r}. Give one a name of its own.")
        if not COMPENSABLE <= step.kind <= ON_ABORT:
            raise invalid_plan(f"Step {step.name!r} has the unknown kind {step.kind}.")
        if size_bytes > MAX_PAYLOAD_BYTES:
            checks.check_payload(spec.payload, f"The payload of step {step.name!r}")
        if spec.HasField("retry"):
            checks.check_retry(spec.retry, step.name)

    def _link(self, step: Step) -> None:
        spec = step.spec
        ends = self._abort_ends if step.kind == ON_ABORT else self._ends
        if spec.HasField("after"):
            after = {self._earlier(step, name, "follows"): None for name in spec.after.names}
        elif self.mode == pb.MODE_TCC and step.kind == COMPENSABLE:
            after = {}
        else:
            after = dict(ends)
        if spec.uses:
            self.passes_outputs = True
            for input_name in spec.uses:
                checks.check_name(input_name, f"The name of an input of step {step.name!r}")
            step.uses = {key: self._earlier(step, name, "uses") for key, name in spec.uses.items()}
            after.update(dict.fromkeys(step.uses[key] for key in sorted(step.uses)))
        if spec.HasField("when"):
            step.tested = self._earlier(step, spec.when.step, "tests")
            after[step.tested] = None
            if not spec.when.labels:
                raise invalid_plan(f"The condition of step {step.name!r} needs a label to test.")
        if spec.HasField("timeout"):
            what = f"The timeout of step {step.name!r}"
            step.timeout_ms = checks.check_duration(spec.timeout, what)
        if step.kind != ON_ABORT and (self._turning or step.kind != COMPENSABLE):
            self._check_order(step, after)
        step.after = tuple(after)
        for earlier in after:
            ends.pop(earlier, None)
        ends[step] = None
        self.steps.append(step)
        self.by_name[step.name] = step

    def _earlier(self, step: Step, name: str, verb: str) -> Step:
        earlier = self.by_name.get(name)
        if earlier is None:
            raise invalid_plan(
                f"Step {step.name!r} {verb} {quoted(name)}, but no step before it has that name. "
                f"{suggest(name[: 2 * MAX_NAME_CHARS], self.by_name)}"
            )
        if (earlier.kind == ON_ABORT) != (step.kind == ON_ABORT):
            raise invalid_plan(
                f"Step {step.name!r} {verb} {name!r}, but only one of them is an on-abort step. "
                "On-abort steps run after every abort, however early, so they can follow, use "
                "and test only each other."
            )
        return earlier

    def _check_order(self, step: Step, after: Ends) -> None:
        turning = self._turning
        if turning is None:
            self._turning = step
            self._compensable_ends = frozenset(self._ends)
        elif step.kind == COMPENSABLE:
            raise invalid_plan(
                f"Step {step.name!r} can fail, but comes after the {_KIND_NAMES[turning.kind]} "
                f"step {turning.name!r}, which cannot be undone. Move it before that step, or "
                "make it retriable."
            )
        elif step.kind == PIVOT and turning.kind == PIVOT:
            raise invalid_plan(
                f"Steps {turning.name!r} and {step.name!r} are both pivots, and a plan has at "
                "most one. Make the first compensable, or the second retriable."
            )
        elif step.kind == PIVOT:
            raise invalid_plan(
                f"The retriable step {turning.name!r} comes before the pivot {step.name!r}, which "
                "can still abort the transaction. Move it after the pivot."
            )
        if any(earlier.kind != COMPENSABLE for earlier in after):
            return
        required = {turning} if turning and turning.kind == PIVOT else self._compensable_ends
        if missing := required - after.keys():
            name = min(missing, key=lambda earlier: earlier.index).name
            raise invalid_plan(
                f"The {_KIND_NAMES[step.kind]} step {step.name!r} cannot be undone, so it must "
                f"follow {name!r}. Add that to its `after`, or leave `after` out."
            )
