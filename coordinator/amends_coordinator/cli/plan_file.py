"""A plan, written as JSON. It becomes the same message that the SDK's builders make."""

from datetime import timedelta
from typing import Annotated, Any, BinaryIO

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from amends._shared.limits import MAX_PLAN_BYTES, MIB
from amends._shared.text import one_line, suggest
from amends.client import Mode, Plan, Retry, Saga, StepKind, Tcc
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.cli.values import parse_duration, parse_json

# Indentation and escapes make a file larger than its plan.
_MAX_FILE_BYTES = 4 * MAX_PLAN_BYTES
_MAX_PROBLEMS = 5

_EXPECTED = {
    "missing": "This key is required.",
    "model_type": "Write an object here, in { }.",
    "dict_type": "Write an object here, in { }.",
    "list_type": "Write a list here, in [ ].",
    "string_type": "Write a string here, in double quotes.",
    "int_type": "Write a whole number here, with no quotes.",
    "bool_type": "Write true or false here, with no quotes.",
}


class PlanFileError(ValueError):
    """The file does not hold a plan."""


def _duration(value: object) -> timedelta:
    if not isinstance(value, str):
        raise ValueError('A duration is a string with a unit, such as "30s" or "5m".')
    if not (duration := parse_duration(value)):
        raise ValueError("It must be longer than zero. Leave it out for the default.")
    return duration


def _member_of(members: type[Mode] | type[StepKind]) -> BeforeValidator:
    def member(value: object) -> object:
        typed = str(value).strip().lower().replace("-", "_").replace(" ", "_")
        try:
            return members(typed)
        except ValueError:
            known = [member.value for member in members]
            raise ValueError(
                f"{one_line(typed, 40)!r} is unknown. {suggest(typed, known)}"
            ) from None

    return BeforeValidator(member)


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _inputs(value: object) -> object:
    names = _listed(value)
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return {name: name for name in names}
    return value


_Duration = Annotated[timedelta, BeforeValidator(_duration)]
_Names = Annotated[list[str], BeforeValidator(_listed)]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        for key in value:
            if key not in cls.model_fields:
                nearest = suggest(one_line(key, 40).lower(), cls.model_fields)
                raise ValueError(f"The key {one_line(key, 40)!r} is unknown. {nearest}")
        # Programs that write JSON give null for what is not set.
        return {key: member for key, member in value.items() if member is not None}


class _Condition(_Object):
    step: str
    labels: _Names


class _Retry(_Object):
    max_attempts: Annotated[int, Field(ge=1, lt=2**32), BeforeValidator(_whole)] | None = None
    initial_backoff: _Duration | None = None
    max_backoff: _Duration | None = None


class _Step(_Object):
    action: str
    kind: Annotated[StepKind, _member_of(StepKind)] = StepKind.COMPENSABLE
    payload: Any = None
    name: str | None = None
    after: _Names | None = None
    uses: Annotated[dict[str, str], BeforeValidator(_inputs)] | None = None
    when: _Condition | None = None
    timeout: _Duration | None = None
    retry: _Retry | None = None

    def add_to(self, plan: Plan) -> None:
        add = {
            StepKind.COMPENSABLE: plan.step,
            StepKind.PIVOT: plan.pivot,
            StepKind.RETRIABLE: plan.retriable,
            StepKind.ON_ABORT: plan.on_abort,
        }[self.kind]
        add(
            self.action,
            self.payload,
            name=self.name,
            after=self.after,
            uses=self.uses,
            when=(self.when.step, self.when.labels) if self.when else None,
            timeout=self.timeout,
            retry=Retry(**dict(self.retry)) if self.retry else None,
        )


class _Plan(_Object):
    name: str
    mode: Annotated[Mode, _member_of(Mode)] = Mode.SAGA
    deadline: _Duration | None = None
    open: bool = False
    steps: list[_Step]


def read_plan(file: BinaryIO) -> pb.Plan:
    try:
        return _parse(file.read(_MAX_FILE_BYTES + 1))
    except ValidationError as error:
        problems = [_describe(problem) for problem in error.errors()]
        more = len(problems) - _MAX_PROBLEMS
        problem = " ".join(problems[:_MAX_PROBLEMS]) + (f" And {more} more." if more > 0 else "")
    except ValueError as error:
        problem = str(error)
    raise PlanFileError(f"{getattr(file, 'name', '<stdin>')}: {problem}")


def _parse(source: bytes) -> pb.Plan:
    if len(source) > _MAX_FILE_BYTES:
        raise ValueError(f"A plan holds at most {MAX_PLAN_BYTES // MIB} MiB, and this is larger.")
    document = parse_json(source)
    if not isinstance(document, dict):
        raise ValueError('A plan is one object, such as {"name": "place-order", "steps": [...]}.')
    written = _Plan.model_validate(document)
    plan = (Tcc if written.mode is Mode.TCC else Saga)(written.name, deadline=written.deadline)
    for index, step in enumerate(written.steps):
        try:
            step.add_to(plan)
        except ValueError as error:
            raise ValueError(f"At steps[{index}]: {error}") from None
    message = plan.to_proto()
    message.open = written.open
    return message


def _describe(problem: ErrorDetails) -> str:
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    message = _EXPECTED.get(problem["type"]) or problem["msg"].removeprefix("Value error, ")
    message += "" if message.endswith((".", "?")) else "."
    return f"At {one_line(place[1:], 100)}: {message}" if place else message
