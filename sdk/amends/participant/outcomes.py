"""What a handler returns or raises."""

from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Any, Generic

from typing_extensions import TypeVar

from amends._shared.limits import MAX_NAME_CHARS
from amends._shared.text import UNPRINTABLE
from amends.participant.errors import CommandError

T = TypeVar("T", default=Any, covariant=True)

_LONGEST = timedelta(days=36_525)


@dataclass(frozen=True, slots=True)
class Done(Generic[T]):
    """The step took effect. Later steps can test its `label`; with none, return the output."""

    output: T | None = None
    _: KW_ONLY
    label: str = ""

    def __post_init__(self) -> None:
        label = self.label
        if not isinstance(label, str) or len(label) > MAX_NAME_CHARS or UNPRINTABLE.search(label):
            raise CommandError(
                "bad_label",
                f"A label is a string of at most {MAX_NAME_CHARS} printable characters.",
            )


@dataclass(frozen=True, slots=True)
class Pending:
    """The step has begun. Its handler runs again after `check_after`, or at `client.wake`."""

    progress: Any = None
    _: KW_ONLY
    check_after: timedelta | None = None

    def __post_init__(self) -> None:
        if self.check_after is not None:
            check_duration("check_after", self.check_after)


class Refuse(Exception):
    """A business "no". The handler's writes are rolled back, and the transaction aborts.

    `no_effect=True` promises that the outside system has not acted on this key and never will.
    A pivot needs it to refuse after an interrupted attempt.
    """

    def __init__(self, reason: str = "", *, code: str = "", no_effect: bool = False) -> None:
        super().__init__(reason)
        self.reason = str(reason)
        self.code = str(code)
        self.no_effect = no_effect


class RetryLater(Exception):
    """Not now. The command is sent again, after `delay` if given, and spends no attempt."""

    def __init__(self, reason: str = "", *, delay: timedelta | None = None) -> None:
        if delay is not None:
            check_duration("delay", delay)
        if isinstance(reason, timedelta):
            raise CommandError("bad_duration", "Write RetryLater(delay=...) to set the delay.")
        super().__init__(reason)
        self.reason = str(reason)
        self.delay = delay


class LockTaken(RetryLater):
    def __init__(self, reason: str, delay: timedelta, holder: str) -> None:
        super().__init__(reason, delay=delay)
        self.holder = holder


def check_duration(name: str, value: object) -> None:
    if not (isinstance(value, timedelta) and timedelta(0) <= value <= _LONGEST):
        raise CommandError("bad_duration", f"{name}= takes a timedelta of zero to 100 years.")
