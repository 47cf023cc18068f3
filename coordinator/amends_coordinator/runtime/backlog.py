"""How long work for a participant can wait here for company, at no cost to anyone.

Python pays for each call and each commit, so batches matter most when the CPU is short. A
participant that answers later than it has shown it can has a backlog, and a further command would
only queue there. Waiting here for part of that time keeps it as busy, and makes batches large.
With no backlog nothing waits, however slow the action is by nature.
"""

from collections import deque

from amends_coordinator.core.attempts import Attempt

_SHARE = 3
_MAX_WAIT_MS = 50
# Below this, a delay is noise rather than a queue.
_MIN_WAIT_MS = 2
_MAX_ACTIONS = 1000
# Commands that continue a transaction pass the queue, so they count only where no others come.
_FIRSTS_ONLY_MS = 250


class Backlog:
    def __init__(self) -> None:
        self.wait_ms = 0
        self._quickest_ms: dict[tuple[str, int], int] = {}
        self._delays_ms = deque([0], maxlen=4)
        self._last_first_ms = 0

    def observe(self, attempt: Attempt, now: int) -> None:
        if not attempt.tx.is_under_way:
            self._last_first_ms = now
        elif abs(now - self._last_first_ms) < _FIRSTS_ONLY_MS:
            return
        action, phase = attempt.activity.step.action, attempt.phase
        latency_ms = now - attempt.sent_ms
        if len(self._quickest_ms) >= _MAX_ACTIONS:
            self._quickest_ms.clear()
        quickest_ms = min(self._quickest_ms.get((action, phase), latency_ms), latency_ms)
        self._quickest_ms[action, phase] = max(quickest_ms, 0)
        self._delays_ms.append(latency_ms - quickest_ms)
        wait_ms = min(min(self._delays_ms) // _SHARE, _MAX_WAIT_MS)
        self.wait_ms = wait_ms if wait_ms >= _MIN_WAIT_MS else 0
