"""Time, chance and faults: all that a seed decides."""

from heapq import heappop, heappush
from random import Random

START_MS = 1_800_000_000_000
# No two clocks differ by this much.
CLOCK_SKEW_MS = 500
# Far more than any transaction needs once the faults have stopped.
_MAX_EVENTS = 50_000

# Each fault's chance at each opportunity, before a seed scales it or turns it off.
FAULTS = {
    "command lost": 0.08,
    "command late": 0.08,
    "command repeated": 0.08,
    "command repeated as it expires": 0.2,
    "command queued": 0.05,
    "answer lost": 0.08,
    "answer late": 0.05,
    "connection cut": 0.03,
    "participant unreachable": 0.03,
    "participant paused": 0.01,
    "participant busy": 0.01,
    "handler error": 0.06,
    "handler permanent error": 0.02,
    "handler retry later": 0.05,
    "handler broken for good": 0.03,
    "careless refusal": 0.3,
    "attempt raises after its effect": 0.1,
    "attempt dies": 0.1,
    "attempt outlives its lease": 0.15,
    "crash before a save": 0.04,
    "crash during a save": 0.04,
    "crash after a save": 0.04,
    "crash between saves": 0.04,
    "save slow": 0.08,
    "commit unknown": 0.06,
    "load slow": 0.2,
    "node frozen": 0.02,
    "node stopped": 0.02,
    "takeover from a living node": 0.05,
    "call repeated": 0.1,
    "abort": 0.03,
    "wake": 0.03,
    "retry": 0.02,
    "resolve": 0.06,
}


class Violation(Exception):
    def __init__(self, rule, detail):
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


class World:
    def __init__(self, seed, transcript=None):
        self.random = Random(seed)
        self.chance = chance = self.random.random
        self.now = START_MS
        self.transcript = transcript
        self.faults = []
        self._events = []
        self._sequence = 0
        # A few kinds at a high rate reach states that all kinds at once would cut short.
        share, scale = self.pick((0.15, 0.4, 0.7, 1)), self.pick((0.5, 1, 2, 3))
        self._rates = {name: rate * scale for name, rate in FAULTS.items() if chance() < share}
        self._budget = self.pick((2, 4, 8, 16, 32))

    def pick(self, choices):
        return choices[int(self.chance() * len(choices))]

    def up_to(self, most):
        """From 1 to `most`, and small more often than large."""
        return 1 + int(self.chance() ** 2 * most)

    def clock_offset(self):
        return self.pick((0, 0, CLOCK_SKEW_MS // 2, CLOCK_SKEW_MS - 1))

    def fault(self, name):
        if name not in self._rates or self.chance() >= self._rates[name]:
            return False
        self.faults.append(name)
        self.say("fault", name)
        if len(self.faults) == self._budget:
            self.stop_faults()
        return True

    def stop_faults(self):
        if self._rates:
            self._rates = {}
            self.say("fault", "no more faults from here on")

    def after(self, delay_ms, action, *arguments):
        self._sequence += 1
        heappush(self._events, (self.now + delay_ms, self._sequence, action, arguments))

    def run(self):
        events = self._events
        for _ in range(_MAX_EVENTS):
            if not events:
                return
            self.now, _, action, arguments = heappop(events)
            action(*arguments)
        raise Violation("progress", f"it is still busy after {_MAX_EVENTS:,} events")

    def say(self, who, *words):
        if self.transcript is not None:
            seconds = (self.now - START_MS) / 1000
            self.transcript.append(f"{seconds:8.3f}  {who:<9} {' '.join(map(str, words))}")
