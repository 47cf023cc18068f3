"""The inbox, as a service declares it: one handler for each type of event."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, get_type_hints

from amends._shared.codec import Decoder, decoder
from amends.events._event import check_type
from amends.events._outbox import Outbox, positive_ms
from amends.participant.errors import SetupError

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class EventContext:
    """What a handler knows of its event."""

    # A Session; an AsyncSession in an async handler. It commits with the inbox's record.
    session: Any
    id: str
    type: str
    source: str
    saga: str | None
    # Counts from 1.
    attempt: int
    outbox: Outbox

    def publish(self, type: str, payload: object = None) -> str:
        """Publish the next event of this saga, in the handler's transaction."""
        return self.outbox.publish(type, payload, session=self.session, saga=self.saga)

    async def publish_async(self, type: str, payload: object = None) -> str:
        """`publish`, in an async handler."""
        return await self.outbox.publish_async(type, payload, session=self.session, saga=self.saga)


class Handler(NamedTuple):
    function: Callable[..., Any]
    decode: Decoder
    is_async: bool


class Inbox:
    """Applies each event once, and those of one saga in order. A `Relay` feeds it.

    It shares the outbox's name and database. An event becomes a dead letter when its handler
    has failed `max_attempts` times, or when it has waited `max_wait` for an earlier event.
    """

    def __init__(
        self, outbox: Outbox, *, max_attempts: int = 20, max_wait: timedelta = timedelta(days=1)
    ) -> None:
        if not isinstance(outbox, Outbox):
            raise TypeError(f"An inbox takes the service's Outbox, not {type(outbox).__name__}.")
        if max_attempts < 1:
            raise ValueError("max_attempts counts the first attempt, so it is at least 1.")
        self.outbox = outbox
        self._max_attempts = max_attempts
        self._max_wait_ms = positive_ms(max_wait, "max_wait")
        self._handlers: dict[str, Handler] = {}
        self._relays: set[object] = set()

    def on(self, type: str, *more_types: str) -> Callable[[Function], Function]:
        """Handle these types with a function of (ctx, payload), sync or async.

        The payload is read as its parameter's annotation says.
        """
        types = (type, *more_types)
        for each in types:
            check_type(each)

        def register(function: Function) -> Function:
            if self._relays:
                raise SetupError("The relay is running already. Add every handler before that.")
            handler = _handler_of(function)
            for each in types:
                if each in self._handlers:
                    raise SetupError(
                        f"The inbox {self.outbox.service!r} has a handler for {each!r} already. "
                        "Do both things in that one."
                    )
            self._handlers |= dict.fromkeys(types, handler)
            return function

        return register


def _handler_of(function: Callable[..., Any]) -> Handler:
    name = getattr(function, "__name__", repr(function))
    signature = inspect.signature(function)
    try:
        _, payload = signature.bind("ctx", "payload").arguments
    except (TypeError, ValueError):
        raise SetupError(f"The handler {name} must take two arguments: (ctx, payload).") from None
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise SetupError(f"The handler {name} yields, so its body would never run.")
    annotation = signature.parameters[payload].annotation
    if annotation is inspect.Parameter.empty:
        annotation = Any
    elif isinstance(annotation, str):
        annotation = get_type_hints(function, include_extras=True)[payload]
    return Handler(function, decoder(annotation), inspect.iscoroutinefunction(function))
