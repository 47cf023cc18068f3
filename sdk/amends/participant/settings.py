"""What a participant was set up with."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from opentelemetry.trace import TracerProvider

from amends.participant.errors import SetupError
from amends.participant.record import Phase
from amends.v1.participant_pb2 import Command


@dataclass(frozen=True)
class Settings:
    name: str
    workers: int
    lease: timedelta
    reveal_errors: bool
    tracer_provider: TracerProvider | None
    clock: Callable[[], float] = time.time
    after_handler: Callable[[Phase, Command], object] | None = None
    on_error: Callable[[BaseException], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.workers, int) or self.workers < 1:
            raise SetupError("workers= takes a whole number, 1 or more.")
        if not isinstance(self.lease, timedelta) or self.lease <= timedelta(0):
            raise SetupError("lease= takes a timedelta above zero, such as timedelta(seconds=15).")

    def now_ms(self) -> int:
        return int(self.clock() * 1000)
