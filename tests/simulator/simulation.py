"""One seed, from the start of its transaction to the clean-up."""

import traceback
from collections import Counter

from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core import records
from tests.simulator.audit import Audit
from tests.simulator.cluster import Cluster
from tests.simulator.log import Log
from tests.simulator.network import Network
from tests.simulator.people import Caller, Operator
from tests.simulator.plans import Plan
from tests.simulator.services import Services
from tests.simulator.world import Violation, World

EXCEPTION = "no exception"
_FAULTY_MS = 30_000


class Simulation:
    def __init__(self, seed, transcript=None):
        self.world = world = World(seed, transcript)
        self.plan = plan = Plan(world)
        self.final = None
        self.was_stuck = False
        self._log = log = Log(world)
        self._audit = audit = Audit(world, plan, log)
        self._services = Services(world, plan, audit)
        self._cluster = cluster = Cluster(world, log, Network(world, self._services), self._meddle)
        self._caller = Caller(world, plan, cluster, audit)
        self.operator = Operator(world, plan, cluster, audit)
        log.watchers = [self.operator.saved, audit.saved, cluster.plan_sweep, self._saved]

    def run(self):
        """Give the promise that was broken, if any."""
        world = self.world
        for line in (self.plan, *self.plan.steps):
            world.say("plan", line)
        world.after(0, self._caller.start)
        world.after(_FAULTY_MS, world.stop_faults)
        try:
            world.run()
            self._audit.at_rest(self.final)
        except Violation as violation:
            world.say("BROKEN", violation)
            return violation
        except Exception as error:
            world.say("BROKEN", traceback.format_exc())
            return Violation(EXCEPTION, repr(error))
        return None

    def _meddle(self):
        self._caller.meddle()
        self.operator.meddle()

    def _saved(self, row):
        self.was_stuck |= bool(row.stuck_ms)
        if row.finished_ms:
            self.final = self._cluster.read()
            self._audit.finished(self.final)
            # With no retention at all, by a node whose clock may be ahead.
            row, journal = self._log.load()
            _, last_expiry_ms = records.leftovers(row.snapshot, journal)
            due_ms = last_expiry_ms + self._cluster.policy.clock_skew_ms - self.world.clock_offset()
            self.world.after(max(due_ms - self.world.now, 0), self._forget)

    def _forget(self):
        if self._services.busy:
            # Retention is taken to outlast a handler, though not a command.
            self.world.after(500, self._forget)
            return
        self.world.say("clean-up", "forgets every key, and deletes the transaction")
        row, journal = self._log.load()
        participants, _ = records.leftovers(row.snapshot, journal)
        for step in self.plan.steps[: len(participants)]:
            step.record = None
        self._log.is_deleted = True


class Totals:
    def __init__(self):
        self.outcomes = Counter()
        self.seen = Counter()
        self.faults = Counter()

    def add(self, simulation):
        final, plan = simulation.final, simulation.plan
        self.faults.update(simulation.world.faults)
        if final.state == pb.STATE_COMMITTED:
            self.outcomes["committed"] += 1
        else:
            cause = pb.FailureKind.Name(final.failure.kind).removeprefix("FAILURE_KIND_")
            self.outcomes[f"aborted: {cause.lower().replace('_', ' ')}"] += 1
        wishes = (pb.EVENT_KIND_ABORT_REQUESTED, pb.EVENT_KIND_DEADLINE_PASSED)
        seen = {
            "TCC": plan.is_tcc,
            "open": plan.is_open,
            "stuck": simulation.was_stuck,
            "resolved by an operator": simulation.operator.resolutions,
            "acted after its undo began": any(step.is_straggler for step in plan.steps),
            "committed despite a wish to abort": final.state == pb.STATE_COMMITTED
            and any(event.kind in wishes for event in final.history),
        }
        self.seen.update(name for name, is_so in seen.items() if is_so)


def failures(seeds, totals=None):
    """Each seed that breaks a promise, with that promise."""
    for seed in seeds:
        simulation = Simulation(seed)
        if violation := simulation.run():
            yield seed, violation
        elif totals:
            totals.add(simulation)


def replay(seed):
    """The seed's transcript, and the promise that it broke, if any."""
    transcript = []
    violation = Simulation(seed, transcript).run()
    return "\n".join(transcript), violation
