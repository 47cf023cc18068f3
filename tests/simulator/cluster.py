"""The nodes: how calls reach the transaction, and who takes it up from the log."""

from amends_coordinator.core import records, requests, views
from amends_coordinator.core.policy import Policy, Retries
from tests.simulator.holds import Hold
from tests.simulator.plans import PARTICIPANTS
from tests.simulator.world import CLOCK_SKEW_MS

_RETRIES = Retries(max_attempts=4, initial_backoff_ms=50, max_backoff_ms=1000)


class Node:
    def __init__(self, letter, offset_ms):
        self.letter = letter
        self.offset_ms = offset_ms
        self.hold = None
        self._starts = 0
        self.restart()

    def restart(self):
        self._starts += 1
        self.name = f"node-{self.letter}{self._starts}"


class Cluster:
    def __init__(self, world, log, network, meddle):
        self.world = world
        self.log = log
        self.network = network
        # Gives callers and operators their chance to interfere.
        self.meddle = meddle
        self.policy = Policy(
            world.chance,
            _RETRIES,
            step_timeout_ms=2000,
            stuck_after_ms=6000,
            stuck_probe_ms=5000,
            clock_skew_ms=CLOCK_SKEW_MS,
        )
        self.lazy_save_ms = world.pick((4, 30, 150, 150))
        self._nodes = [Node(letter, world.clock_offset()) for letter in "abc"]
        self._starts = 0
        self._sweeps = 0

    def read(self):
        """What a caller would see now."""
        record = self.log.load()
        return record and views.describe(records.read(record, self.policy))

    def submit(self, call):
        node = self.world.pick(self._nodes)
        self.world.say(node.name, "is asked to", call.name)
        if call.plan and not (node.hold or self.log.is_deleted):
            # A node saves a start without looking first, and a repeat loses its insert.
            self._starts += 1
            now = self.world.now + node.offset_ms
            uid = f"uid{self._starts}"
            tx = requests.start("id", uid, call.plan, PARTICIPANTS, self.policy, now)
            node.hold = Hold(self, node, tx)
            node.hold.calls.append(call)
            node.hold.drive()
        else:
            self._route(node, call)

    def steal(self):
        """As when a lease lapses, though its node lives."""
        if idle := [node for node in self._nodes if not node.hold]:
            self._load(self.world.pick(idle), None)

    def release(self, hold, *, restart=False):
        hold.is_live = False
        hold.node.hold = None
        if restart:
            hold.node.restart()
        for call in hold.calls + hold.inbox:
            self.world.after(self.world.up_to(20), self._route, self.world.pick(self._nodes), call)
        if self.log.row:
            self.plan_sweep(self.log.row)

    def plan_sweep(self, row):
        """Only the row says when to load it, so one that says too little stays unfinished."""
        self._sweeps += 1
        if row.finished_ms or any(node.name == row.holder for node in self._nodes):
            return
        node, waits = self.world.pick(self._nodes), []
        if row.due_ms:
            waits.append(max(row.due_ms - node.offset_ms - self.world.now, 0))
        if row.blocked_on:
            waits.append(self.network.outage_left_ms(row.blocked_on))
        if waits:
            self.world.after(min(waits) + self.world.up_to(100), self._sweep, node, self._sweeps)

    def _sweep(self, node, number):
        if number == self._sweeps:
            self._load(node, None)
            # That node may have a stale copy, or die before its first save.
            self.world.after(1000, self._sweep, self.world.pick(self._nodes), number)

    def _route(self, node, call):
        if hold := node.hold:
            hold.receive(call)
        else:
            self._load(node, call)

    def _load(self, node, call):
        delay_ms = self.world.up_to(1500 if self.world.fault("load slow") else 3)
        self.world.after(delay_ms, self._loaded, node, self.log.load(), call)

    def _loaded(self, node, record, call):
        now = self.world.now + node.offset_ms
        if record and not (node.hold or record.row.finished_ms):
            self.world.say(node.name, "loads version", record.row.version)
            node.hold = Hold(self, node, records.take_over(record, self.policy, now))
            if not call:
                node.hold.drive()
        if not call:
            return
        if node.hold:
            self._route(node, call)
        elif record:
            tx = records.read(record, self.policy)
            call.apply(tx, now)
            call.answer(views.describe(tx))
        elif call.plan and not self.log.is_deleted:
            self.submit(call)
