"""Plans: the steps of a transaction, as data. The coordinator checks their order."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import ClassVar, Self, TypedDict, Unpack

from amends._shared.codec import encode
from amends._shared.text import suggest
from amends.client._durations import set_duration
from amends.v1 import transaction_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class Retry:
    """How a step's errors are retried. A field left out takes the coordinator's default."""

    # Counts the first attempt.
    max_attempts: int | None = None
    initial_backoff: timedelta | None = None
    max_backoff: timedelta | None = None

    def __post_init__(self) -> None:
        if self.max_attempts is not None and self.max_attempts < 1:
            raise ValueError("max_attempts counts the first attempt, so it is at least 1.")


class StepOptions(TypedDict, total=False):
    """The keyword arguments of a step. None is the same as leaving one out."""

    # Unique in the plan; by default "participant.action".
    name: str | None
    # The steps that must be done or skipped first. Empty means none.
    after: str | Iterable[str] | None
    # Input name to step name; or step names alone, which then name the inputs too.
    uses: Mapping[str, str] | str | Iterable[str] | None
    # A step, and the label or labels that it must have answered with.
    when: tuple[str, str | Iterable[str]] | None
    # How long one command may take before its outcome counts as unknown.
    timeout: timedelta | None
    retry: Retry | None


class Plan:
    """What `Saga` and `Tcc` share. Each method adds a step, and returns the plan.

    Payloads are encoded as they are added, so later changes to them do not reach the plan.
    """

    __slots__ = ("_message",)
    _MODE: ClassVar["pb.Mode.ValueType"] = pb.MODE_UNSPECIFIED

    def __init__(self, name: str, *, deadline: timedelta | None = None) -> None:
        """`name` is the kind of operation, with no id in it: it labels spans and metrics."""
        self._message = pb.Plan(name=name, mode=self._MODE)
        if deadline is not None:
            set_duration(self._message.deadline, deadline, "deadline")

    def step(self, action: str, payload: object = None, **options: Unpack[StepOptions]) -> Self:
        """Add a step that can be undone. `action` is "participant.action"."""
        self._message.steps.append(build_step(pb.STEP_KIND_COMPENSABLE, action, payload, options))
        return self

    def pivot(self, action: str, payload: object = None, **options: Unpack[StepOptions]) -> Self:
        """Add the point of no return: if it is done, the transaction commits."""
        self._message.steps.append(build_step(pb.STEP_KIND_PIVOT, action, payload, options))
        return self

    def retriable(
        self, action: str, payload: object = None, **options: Unpack[StepOptions]
    ) -> Self:
        """Add a step that runs after the decision to commit, until it succeeds."""
        self._message.steps.append(build_step(pb.STEP_KIND_RETRIABLE, action, payload, options))
        return self

    def on_abort(self, action: str, payload: object = None, **options: Unpack[StepOptions]) -> Self:
        """Add a step that runs after the compensations of any abort, until it succeeds."""
        self._message.steps.append(build_step(pb.STEP_KIND_ON_ABORT, action, payload, options))
        return self

    @property
    def name(self) -> str:
        return self._message.name

    def to_proto(self) -> pb.Plan:
        """A copy of the plan, as the contract's message."""
        copy = pb.Plan()
        copy.CopyFrom(self._message)
        return copy

    def __repr__(self) -> str:
        steps = [step_name(step) for step in self._message.steps]
        return f"<{type(self).__name__} {self.name!r} {steps}>"


class Saga(Plan):
    """Each step takes effect at once, in the order written, and is undone on abort."""

    __slots__ = ()
    _MODE = pb.MODE_SAGA


class Tcc(Plan):
    """All steps reserve at once; then all are confirmed, or all are cancelled."""

    __slots__ = ()
    _MODE = pb.MODE_TCC


def plan_message(plan: Plan | pb.Plan) -> pb.Plan:
    """The plan's own message, not a copy."""
    if isinstance(plan, Plan):
        return plan._message
    if isinstance(plan, pb.Plan):
        return plan
    raise TypeError(f"A plan is a Saga(...) or a Tcc(...), not {type(plan).__name__}.")


def step_name(step: pb.Step) -> str:
    return step.name or f"{step.participant}.{step.action}"


def build_step(
    kind: "pb.StepKind.ValueType", action: str, payload: object, options: StepOptions
) -> pb.Step:
    participant, _, verb = action.partition(".") if isinstance(action, str) else ("", "", "")
    if not (participant and verb):
        raise ValueError(
            f'A step names "participant.action", such as "payments.charge", not {action!r}.'
        )
    try:
        step = pb.Step(participant=participant, action=verb, kind=kind, payload=encode(payload))
        if options:
            _apply(options, step)
    except Exception as error:
        error.add_note(f"In the step {action!r}.")
        raise
    return step


def _apply(options: StepOptions, step: pb.Step) -> None:
    known = StepOptions.__optional_keys__
    for option in options.keys() - known:
        raise TypeError(f"A step has no option {option!r}. {suggest(option, known)}")
    if (name := options.get("name")) is not None:
        step.name = name
    if (after := options.get("after")) is not None:
        step.after.SetInParent()
        step.after.names.extend(_names(after))
    if (uses := options.get("uses")) is not None:
        step.uses.update(uses if isinstance(uses, Mapping) else {n: n for n in _names(uses)})
    if (when := options.get("when")) is not None:
        if not isinstance(when, tuple | list) or len(when) != 2:
            raise TypeError('when= takes a step and a label, such as ("risk.check", "low").')
        step.when.step = when[0]
        step.when.labels.extend(_names(when[1]))
    if (timeout := options.get("timeout")) is not None:
        set_duration(step.timeout, timeout, "timeout")
    if (retry := options.get("retry")) is not None:
        _apply_retry(retry, step.retry)


def _apply_retry(retry: Retry, policy: pb.RetryPolicy) -> None:
    if not isinstance(retry, Retry):
        raise TypeError(f"retry= takes a policy, such as Retry(max_attempts=3), not {retry!r}.")
    policy.max_attempts = retry.max_attempts or 0
    if retry.initial_backoff is not None:
        set_duration(policy.initial_backoff, retry.initial_backoff, "initial_backoff")
    if retry.max_backoff is not None:
        set_duration(policy.max_backoff, retry.max_backoff, "max_backoff")


def _names(names: str | Iterable[str]) -> Iterable[str]:
    if isinstance(names, str):
        return (names,)
    # A set's order differs between processes, and a repeated start must send the same plan.
    return sorted(names) if isinstance(names, set | frozenset) else names
