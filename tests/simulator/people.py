"""The caller, and an operator who says only what is true."""

from amends.participant.record import Phase, State
from amends.v1 import coordinator_pb2 as api
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core import requests
from amends_coordinator.core.errors import Reason, Rejected
from tests.simulator.audit import TRUTH
from tests.simulator.plans import COMPENSABLE, PARTICIPANTS, PIVOT
from tests.simulator.world import Violation

_CALLER = api.Audit(actor="caller")
_OPERATOR = api.Audit(actor="operator", note="checked")
_PHASES = {
    pb.PHASE_EXECUTE: Phase.EXECUTE,
    pb.PHASE_CONFIRM: Phase.CONFIRM,
    pb.PHASE_COMPENSATE: Phase.COMPENSATE,
}
_RECORDED = {
    State.DONE: api.RESOLUTION_DONE,
    State.REFUSED: api.RESOLUTION_FAILED,
    State.CONFIRMED: api.RESOLUTION_CONFIRMED,
    State.COMPENSATED: api.RESOLUTION_COMPENSATED,
    State.TOMBSTONE: api.RESOLUTION_COMPENSATED,
}


class Call:
    """It is repeated until a node answers it."""

    def __init__(self, name, change, on_answer, plan=None, may_be_rejected=False):
        self.name = name
        self.plan = plan
        self._change = change
        self._on_answer = on_answer
        self._may_be_rejected = may_be_rejected
        self._rejection = None

    def apply(self, tx, now):
        # A stale copy may reject a good call, so that too counts only once a save has landed.
        self._rejection = None
        try:
            self._change(tx, now)
        except Rejected as rejection:
            self._rejection = rejection

    def answer(self, view):
        if self._rejection is None:
            self._on_answer(view)
        elif not (self._may_be_rejected and self._rejection.reason is Reason.NOT_RESOLVABLE):
            raise Violation(TRUTH, f"a good call to {self.name} is rejected: {self._rejection}")


class Caller:
    def __init__(self, world, plan, cluster, audit):
        self._world = world
        self._plan = plan
        self._cluster = cluster
        self._audit = audit
        self._sent_steps = plan.first_steps

    def start(self):
        message = self._plan.message
        self._call(
            "start", lambda tx, _: requests.check_same_plan(tx, message), self._go_on, message
        )

    def meddle(self):
        world = self._world
        if world.fault("abort"):
            world.after(world.up_to(15), self._abort)
        if world.fault("wake"):
            world.after(world.up_to(300), self._call, "wake", lambda tx, _: requests.wake(tx, ""))
        if world.chance() < 0.03 and (view := self._cluster.read()):
            self._audit.tell(view)

    def _call(self, name, change, then=None, plan=None):
        def answer(view):
            self._audit.tell(view)
            if then:
                then(view)

        world, submit = self._world, self._cluster.submit
        submit(Call(name, change, answer, plan))
        if world.fault("call repeated"):
            repeat = Call(f"{name} again", change, self._audit.tell, plan)
            world.after(world.up_to(60) - 1, submit, repeat)

    def _go_on(self, view):
        world = self._world
        if view.open and len(view.steps) != self._sent_steps:
            raise Violation(TRUTH, "it has taken steps that it does not show")
        if view.open and world.chance() < 0.95:
            world.after(world.up_to(world.pick((40, 40, 3000))), self._next_call)

    def _next_call(self):
        world, steps = self._world, self._plan.steps
        if left := len(steps) - self._sent_steps:
            # A caller that reruns its code sends some steps again.
            first = 0 if world.chance() < 0.2 else self._sent_steps
            self._sent_steps += world.up_to(left)
            specs = [step.spec for step in steps[first : self._sent_steps]]
            name = "add " + " ".join(spec.name for spec in specs)
            self._call(
                name, lambda tx, now: requests.extend(tx, specs, PARTICIPANTS, now), self._go_on
            )
        elif world.chance() < 0.9:
            self._audit.commit_asked = True
            self._call("commit", lambda tx, now: requests.commit(tx, _CALLER, now), _check_closed)
        else:
            self._abort()

    def _abort(self):
        self._audit.abort_asked = True
        self._call("abort", lambda tx, now: requests.abort(tx, _CALLER, now), _check_abort_heeded)


def _check_closed(view):
    if view.open:
        raise Violation(TRUTH, "it is still open after the answer to a commit")


def _check_abort_heeded(view):
    if view.decision == pb.DECISION_UNDECIDED and not view.HasField("failure"):
        raise Violation(TRUTH, "the answer to an abort shows neither a decision nor a wish")


class Operator:
    def __init__(self, world, plan, cluster, audit):
        self.resolutions = 0
        self._world = world
        self._plan = plan
        self._cluster = cluster
        self._audit = audit
        self._is_alerted = False
        self._has_resolved = False
        self._seen_events = 0

    def meddle(self):
        world = self._world
        if world.fault("retry"):
            call = Call(
                "retry", lambda tx, now: requests.retry(tx, _OPERATOR, now), self._audit.tell
            )
            world.after(world.up_to(300), self._cluster.submit, call)
        if world.fault("resolve"):
            world.after(world.up_to(world.pick((20, 1000))), self._look, True)

    def saved(self, row):
        if row.stuck_ms and not self._is_alerted:
            self._is_alerted = True
            self._world.after(self._world.up_to(4000), self._look, False)
        if self._has_resolved:
            history = self._cluster.read().history
            for event in history[self._seen_events :]:
                if event.actor and event.step and event.kind != pb.EVENT_KIND_RESOLVE_REQUESTED:
                    self._make_true(self._plan.by_name[event.step], event.kind)
            self._seen_events = len(history)

    def _look(self, is_eager):
        """Unless eager, it helps only broken steps: other stuck ones must recover by themselves."""
        self._is_alerted &= is_eager
        view = self._cluster.read()
        for status in view.steps if view else ():
            step, activity = self._plan.by_name[status.name], status.activity
            if not activity.phase:
                continue
            phase = Phase.EXECUTE if view.state == pb.STATE_RUNNING else _PHASES[activity.phase]
            if step.broken is phase:
                if is_eager or activity.wait_reason != pb.WAIT_REASON_RESOLVING:
                    self._resolve(step, self._by_hand(step, phase))
            elif is_eager and step.record and step.record.state in _RECORDED:
                self._resolve(step, _RECORDED[step.record.state])

    def _by_hand(self, step, phase):
        if phase is Phase.CONFIRM:
            return api.RESOLUTION_CONFIRMED
        if phase is Phase.COMPENSATE:
            return api.RESOLUTION_COMPENSATED
        # A participant could not undo what was done behind its back.
        if step.kind == COMPENSABLE or self._world.chance() < 0.5:
            return api.RESOLUTION_FAILED
        return api.RESOLUTION_DONE

    def _resolve(self, step, resolution):
        request = api.ResolveRequest(step=step.name, resolution=resolution, audit=_OPERATOR)
        if resolution == api.RESOLUTION_DONE:
            request.label = step.label
            if step.output:
                request.output.json = step.output

        def change(tx, now):
            requests.resolve(tx, request, now)

        self._has_resolved = True
        name = f"resolve {step.name} as {api.Resolution.Name(resolution)}"
        # The step may have moved on by the time that the call arrives.
        self._cluster.submit(Call(name, change, self._audit.tell, may_be_rejected=True))

    def _make_true(self, step, kind):
        """A resolution has taken effect. What a broken handler could not do is done by hand."""
        self._world.say("operator", "has resolved", step.name, pb.EventKind.Name(kind))
        self.resolutions += 1
        is_settled = step.kind == PIVOT or kind == pb.EVENT_KIND_COMPENSATED
        step.closed_phases = (Phase.EXECUTE, Phase.COMPENSATE) if is_settled else (Phase.EXECUTE,)
        if kind == pb.EVENT_KIND_CONFIRMED:
            step.closed_phases = tuple(Phase)
            step.is_confirmed |= step.broken is Phase.CONFIRM
        elif kind == pb.EVENT_KIND_COMPENSATED:
            if step.broken is Phase.COMPENSATE:
                step.is_applied = step.is_requested = False
                step.is_void = step.is_external
        elif kind == pb.EVENT_KIND_DONE:
            step.is_done_by_hand = True
            if step.broken is Phase.EXECUTE:
                step.is_applied = step.was_applied = True
        elif step.broken is Phase.EXECUTE:
            step.is_waived = True
