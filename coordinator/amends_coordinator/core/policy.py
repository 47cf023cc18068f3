"""The coordinator's defaults, and the arithmetic of waiting."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from amends.v1.transaction_pb2 import RetryPolicy
from amends_coordinator.core.times import milliseconds

# Beyond this many doublings every backoff has reached its cap.
_MAX_DOUBLINGS = 40


@dataclass(frozen=True, slots=True)
class Retries:
    max_attempts: int = 25
    initial_backoff_ms: int = 100
    max_backoff_ms: int = 5000

    def overridden_by(self, asked: RetryPolicy) -> "Retries":
        initial_ms = milliseconds(asked.initial_backoff)
        return Retries(
            asked.max_attempts or self.max_attempts,
            initial_ms or self.initial_backoff_ms,
            milliseconds(asked.max_backoff) or max(self.max_backoff_ms, initial_ms),
        )

    def backoff_ms(self, failures: int) -> int:
        doublings = min(failures - 1, _MAX_DOUBLINGS)
        return min(self.initial_backoff_ms << doublings, self.max_backoff_ms)

    def patience_ms(self, failures: int) -> int:
        """How long the remaining attempts would take, if each failed at once."""
        remaining = range(failures, self.max_attempts)
        growing = sum(map(self.backoff_ms, remaining[:_MAX_DOUBLINGS]))
        return growing + len(remaining[_MAX_DOUBLINGS:]) * self.max_backoff_ms


@dataclass(frozen=True)
class Policy:
    # Gives a number from 0 to 1.
    chance: Callable[[], float]
    retries: Retries = Retries()
    step_timeout_ms: int = 30_000
    deadline_ms: int = 3_600_000
    open_deadline_ms: int = 300_000
    stuck_after_ms: int = 900_000
    stuck_probe_ms: int = 60_000
    clock_skew_ms: int = 10_000

    @cached_property
    def fresh_ms(self) -> int:
        """How long after a save its holder may send without proving again that it holds."""
        return max(self.clock_skew_ms, 1000)

    @cached_property
    def grace_ms(self) -> int:
        """A command expires this long, plus its timeout, after its holder's last save."""
        return self.fresh_ms + self.clock_skew_ms

    def jittered(self, delay_ms: int) -> int:
        return max(round(delay_ms * (1 - self.chance() / 4)), 1)

    def wait_ms(self, asked_ms: int, waits: int, *, cap_ms: int) -> int:
        """The pause after "pending" or "retry later". No participant can ask for a spin."""
        growth = 1.5 ** min(waits, _MAX_DOUBLINGS)
        if asked_ms > 0:
            return max(asked_ms, min(round(10 * growth), 1000))
        return self.jittered(min(round(50 * growth), cap_ms))
