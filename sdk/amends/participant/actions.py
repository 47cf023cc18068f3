"""Actions: a step's handler, with its undo and its confirm."""

import inspect
from collections.abc import Callable
from functools import cached_property, update_wrapper
from types import SimpleNamespace
from typing import Any, Generic, ParamSpec, TypeVar, get_type_hints

from amends._shared.codec import Decoder, PayloadError, decoder
from amends._shared.limits import MAX_NAME_CHARS
from amends._shared.text import UNPRINTABLE
from amends.participant.errors import CommandError, SetupError
from amends.participant.record import Phase
from amends.v1.participant_pb2 import Command
from amends.v1.transaction_pb2 import MODE_TCC, STEP_KIND_COMPENSABLE, Payload

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


def is_name(name: object) -> bool:
    return (
        isinstance(name, str) and 0 < len(name) <= MAX_NAME_CHARS and not UNPRINTABLE.search(name)
    )


class Handler:
    """One of the service's functions, and the types that it asks for."""

    def __init__(self, function: Callable[..., Any], step: "Handler | None" = None) -> None:
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self._step = step
        shape = "(ctx, payload, output)" if step else "(ctx, payload)"
        if not callable(function):
            raise SetupError(f"A handler is a function of {shape}, not a {self.name}.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise SetupError(f"The handler {self.name} yields, so it would never run. Use return.")
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

        signature = inspect.signature(function)
        for count in range(3 if step else 2, 0, -1):
            try:
                signature.bind(*[None] * count)
            except TypeError:
                continue
            self._count = count
            break
        else:
            raise SetupError(f"The handler {self.name} must take {shape}, or the first of those.")
        self._annotations = [p.annotation for p in signature.parameters.values()][: self._count]
        first = self._annotations[0]
        if hasattr(first, "__dataclass_fields__") or hasattr(first, "model_fields"):
            raise SetupError(f"The handler {self.name} must take the context first: {shape}.")
        # Whether its last run was short enough to share a database transaction with others.
        self.is_quick = False

    @cached_property
    def decoders(self) -> list[Decoder]:
        """For the payload and the output. Built late, since a type may be defined further down."""
        try:
            return [decoder(self._type_at(position)) for position in range(1, self._count)]
        except PayloadError as error:
            raise SetupError(f"The handler {self.name} cannot be called. {error}") from None

    def arguments(self, payload: Payload, output: Payload | None) -> list[Any]:
        decoders = self.decoders
        values = [decoders[0](payload)] if decoders else []
        if len(decoders) == 2:
            values.append(None if output is None else decoders[1](output))
        return values

    def _type_at(self, position: int) -> Any:
        if position >= len(self._annotations) or self._annotations[position] is inspect._empty:
            return self._step._type_at(1) if self._step and position == 1 else Any
        # One at a time, since the context's type is often imported for type checkers only.
        holder = SimpleNamespace(__annotations__={"it": self._annotations[position]})
        function = inspect.unwrap(getattr(self.function, "func", self.function))
        names = getattr(function, "__globals__", {})
        try:
            return get_type_hints(holder, names, include_extras=True)["it"]
        except NameError as error:
            raise SetupError(
                f"An annotation of the handler {self.name} cannot be resolved: {error}. Define or "
                "import that type at the top level of the module, outside `if TYPE_CHECKING`."
            ) from None


class Action(Generic[P, R]):
    """What `@participant.transactional` and `@participant.external` give."""

    def __init__(
        self, name: str, function: Callable[P, R], *, is_external: bool, read_only: bool
    ) -> None:
        self.handlers = {Phase.EXECUTE: Handler(function)}
        update_wrapper(self, function, updated=())
        self.name = name
        self.is_external = is_external
        self.read_only = read_only
        self._function = function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the plain function, with no guard and no record."""
        return self._function(*args, **kwargs)

    def compensate(self, function: F) -> F:
        """Register the undo, or the TCC cancel: `(ctx, payload, output)`."""
        return self._add(Phase.COMPENSATE, function)

    def confirm(self, function: F) -> F:
        """Register what runs once the step is there to stay: `(ctx, payload, output)`."""
        return self._add(Phase.CONFIRM, function)

    def handler_for(self, phase: Phase, command: Command) -> Handler | None:
        """None where the phase has nothing to run. Raises unless the step can be finished (P5)."""
        if command.kind == STEP_KIND_COMPENSABLE and not self.read_only:
            if phase is not Phase.CONFIRM and Phase.COMPENSATE not in self.handlers:
                raise self._lacks(Phase.COMPENSATE, "a compensable step")
            needs_confirm = command.mode == MODE_TCC and phase is not Phase.COMPENSATE
            if needs_confirm and Phase.CONFIRM not in self.handlers:
                raise self._lacks(Phase.CONFIRM, "a TCC try")
        return self.handlers.get(phase)

    def _lacks(self, phase: Phase, use: str) -> CommandError:
        return CommandError(
            "missing_handler",
            f"The action {self.name!r} is used as {use}, and has no {phase} handler. Add one with "
            f"@{self.handlers[Phase.EXECUTE].name}.{phase}, or declare the action read_only=True "
            "if it changes nothing.",
        )

    def _add(self, phase: Phase, function: F) -> F:
        if self.read_only:
            raise SetupError(
                f"The action {self.name!r} is read-only, so it has nothing to {phase}. "
                "Remove read_only=True."
            )
        if phase in self.handlers:
            raise SetupError(
                f"The action {self.name!r} already has a {phase} handler, "
                f"{self.handlers[phase].name}."
            )
        self.handlers[phase] = Handler(function, self.handlers[Phase.EXECUTE])
        return function
