"""What goes wrong, and when. A seed fixes the faults and their order, but not the timing."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.chaos.world import DATABASES, NODES, REPLICAS
from tests.support.freezing import frozen

# A run draws from a shuffled deck of these, so a dozen faults already cover every kind.
DECK = [
    *((kind, NODES) for kind in ("kill", "freeze", "restart", "cut")),
    *((kind, REPLICAS) for kind in ("kill", "freeze", "restart", "cut")),
    *((kind, DATABASES) for kind in ("kill", "freeze", "restart", "cut")),
    # The log's server carries a save out, and the node never hears of it.
    ("deafen", ("log-database",)),
]
_RESTART_SECONDS = 90


class Fault(NamedTuple):
    kind: str
    target: str
    seconds: float

    def __str__(self):
        return f"{self.kind} {self.target} for {self.seconds:.1f} s"


def schedule(seed, count, longest_seconds):
    """Rounds of up to three faults at once, each on a target of its own."""
    chance = random.Random(seed)
    rounds, deck = [[]], []
    for _ in range(count):
        deck = deck or chance.sample(DECK, len(DECK))
        kind, targets = deck.pop()
        fault = Fault(kind, chance.choice(targets), chance.uniform(0.2, longest_seconds))
        current = rounds[-1]
        is_taken = any(other.target == fault.target for other in current)
        if is_taken or len(current) >= chance.randint(1, 3):
            rounds.append([])
        rounds[-1].append(fault)
    return [each for each in rounds if each]


class Saboteur:
    """Whatever happens, a fault that it began leaves nothing frozen."""

    def __init__(self, world):
        self.done = []
        self.stopping = threading.Event()
        self._world = world

    def inflict(self, faults):
        """Return once all of them are mended."""
        with ThreadPoolExecutor(len(faults)) as threads:
            list(threads.map(self._inflict, faults))
        self.done += faults

    def _inflict(self, fault):
        member = self._world.members[fault.target]
        if member.process.poll() is not None:
            raise AssertionError(f"{fault.target} stopped by itself:\n{member.log[-3000:]}")
        match fault.kind:
            case "kill" | "restart":
                (member.kill if fault.kind == "kill" else member.stop)()
                self.stopping.wait(fault.seconds)
                self._restart(member)
            case "freeze":
                with frozen(member.process):
                    self.stopping.wait(fault.seconds)
            case "cut" | "deafen":
                until = time.monotonic() + fault.seconds
                while time.monotonic() < until and not self.stopping.is_set():
                    self._cut(fault)
                    self.stopping.wait(0.25)

    def _cut(self, fault):
        proxy = self._world.proxies.get(fault.target)
        if fault.kind == "deafen":
            # Only a save has a transfer's id in quotes.
            proxy.cut_at(b'"transfer-', delivered=True)
        elif proxy:
            proxy.cut_all()
        else:
            self._world.members[fault.target].end_sessions()

    def _restart(self, member):
        """As a supervisor would, since a program does not start while its database is down."""
        until = time.monotonic() + _RESTART_SECONDS
        while not self.stopping.is_set():
            try:
                return member.start()
            except RuntimeError:
                if time.monotonic() > until:
                    raise
                self.stopping.wait(0.5)
        return None
