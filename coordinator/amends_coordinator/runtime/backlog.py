"""How long work for a participant can wait here for company, at no cost to anyone.

Python pays for each call and each commit, so batches matter most when the CPU is short. A
participant that answers later than it has shown it can has a backlog, and a further command would
only queue there. Waiting here for part of that time keeps it as busy, and makes batches large.
With no backlog nothing waits, however slow the action is by nature.
"""

from collections import deque

_SHARE = 3
_MAX_WAIT_MS = 50
# Below this, a delay is noise rather than a queue.
_MIN_WAIT_MS = 2
_MAX_ACTIONS = 1000


class Backlog:
    def __init__(self) -> None:
        self.wait_ms = 0
        self._quickest_ms: dict[tuple[str, int], int] = {}
        self._delays_ms = deque([0], maxlen=4)

    def observe(self, action: str, phase: int, latency_ms: int) -> None:
        if len(self._quickest_ms) >= _MAX_ACTIONS:
            self._quickest_ms.clear()
        quickest_ms = min(self._quickest_ms.get((action, phase), latency_ms), latency_ms)
        self._quickest_ms[action, phase] = max(quickest_ms, 0)
        self._delays_ms.append(latency_ms - quickest_ms)
        wait_ms = min(min(self._delays_ms) // _SHARE, _MAX_WAIT_MS)
        self.wait_ms = wait_ms if wait_ms >= _MIN_WAIT_MS else 0
