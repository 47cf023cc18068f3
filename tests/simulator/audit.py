"""The promises, checked against what truly happened and what the log holds."""

from amends.participant.record import Phase
from amends.v1 import transaction_pb2 as pb
from tests.simulator.plans import COMPENSABLE, ON_ABORT, PIVOT, RETRIABLE
from tests.simulator.world import CLOCK_SKEW_MS, START_MS, Violation

ATOMIC = "all or nothing"
ONCE = "each effect once"
ORDER = "step order"
UNDO_ORDER = "undo order"
TRUTH = "told stays true"
EXPIRY = "no late command"
PROGRESS = "progress"

_COMMIT = (pb.STATE_COMMITTING, pb.STATE_COMMITTED)
_ABORT = (pb.STATE_ABORTING, pb.STATE_ABORTED)
_NEXT_STATES = {
    pb.STATE_RUNNING: (pb.STATE_RUNNING, *_COMMIT, *_ABORT),
    pb.STATE_COMMITTING: _COMMIT,
    pb.STATE_ABORTING: _ABORT,
    pb.STATE_COMMITTED: (),
    pb.STATE_ABORTED: (),
}


class Audit:
    # Whether any call asked for it.
    commit_asked = False
    abort_asked = False

    def __init__(self, world, plan, log):
        self._world = world
        self._plan = plan
        self._log = log
        self._state = pb.STATE_RUNNING
        self._told = []

    def command_accepted(self, step, phase, command):
        """A participant found that it has not expired."""
        row = self._log.row
        if row is None or not command.key.startswith(f"{row.uid}."):
            raise Violation(ONCE, f"{phase} {step.name} belongs to a start that was not saved")
        if self._log.is_deleted:
            raise Violation(EXPIRY, f"{phase} {step.name} has outlived its record")
        if phase in step.closed_phases:
            raise Violation(EXPIRY, f"{phase} {step.name} has outlived an operator's resolution")

    def handler_begins(self, step, phase, request):
        stored = step.stored_phases
        if phase is Phase.EXECUTE:
            if stored:
                raise Violation(ONCE, f"{step.name} runs after the answer to its {min(stored)}")
            self._check_execute(step, request)
        elif phase in stored and not (step.is_external and phase is Phase.COMPENSATE):
            raise Violation(ONCE, f"the {phase} handler of {step.name} runs after its answer")
        elif phase is Phase.CONFIRM:
            self._check_confirm(step)
        else:
            self._check_undo(step)

    def saved(self, row):
        if row.state not in _NEXT_STATES[self._state]:
            change = f"{pb.State.Name(self._state)} to {pb.State.Name(row.state)}"
            raise Violation(TRUTH, f"the log goes from {change}")
        self._state = row.state
        if row.state in _ABORT:
            for step in self._plan.steps:
                if step.kind in (PIVOT, RETRIABLE) and step.stands:
                    raise Violation(ATOMIC, f"it aborts, but {step.name} has happened")
        elif row.state in _COMMIT and self._plan.is_open and not self.commit_asked:
            raise Violation(ATOMIC, "it commits, but its caller has not asked for that")

    def tell(self, view):
        """A caller hears this."""
        self._told.append(view)
        self._world.say("caller", "is told", pb.State.Name(view.state), "at version", view.version)
        if view.state not in (self._state, *_earlier_states(self._state)):
            raise Violation(TRUTH, f"a caller hears {pb.State.Name(view.state)} before the log")

    def finished(self, final):
        """The final state has just been saved, so its work must be complete already."""
        self._check_effects(final, excuse_stragglers=True)
        if final.state == pb.STATE_ABORTED:
            self._check_cause(final.failure)
        elif final.HasField("failure"):
            raise Violation(TRUTH, "it has committed, but shows a failure")

    def at_rest(self, final):
        """Nothing is left to happen."""
        if final is None:
            raise Violation(PROGRESS, "it is unfinished, and nothing will ever move it")
        self._check_effects(final, excuse_stragglers=False)
        for view in self._told:
            _check_still_true(view, final)
        if not self._log.is_deleted or any(step.record for step in self._plan.steps):
            raise Violation(PROGRESS, "clean-up has left a record behind")

    def _check_execute(self, step, request):
        if step.is_skipped:
            raise Violation(ORDER, f"{step.name} runs, though its condition does not hold")
        for earlier in step.ancestors:
            if not (earlier.was_applied or earlier.is_skipped):
                raise Violation(ORDER, f"{step.name} runs before {earlier.name}")
        if step.uses:
            inputs = {name: payload.json for name, payload in request.inputs.items()}
            if inputs != {s.name: s.output for s in step.uses if s.output and not s.is_skipped}:
                raise Violation(ORDER, f"{step.name} gets the wrong inputs: {inputs}")
        state = self._log.state
        if step.kind == PIVOT:
            if state in _ABORT or (self._plan.is_open and not self.commit_asked):
                raise Violation(ATOMIC, f"{step.name} runs after an abort, or before the commit")
        elif step.kind == RETRIABLE and state not in _COMMIT:
            raise Violation(ATOMIC, f"{step.name} runs with no saved decision to commit")
        elif step.kind == ON_ABORT:
            if state not in _ABORT:
                raise Violation(ATOMIC, f"{step.name} runs with no saved decision to abort")
            for other in self._plan.steps:
                if other.kind == COMPENSABLE and other.stands and not other.is_straggler:
                    raise Violation(UNDO_ORDER, f"{step.name} runs before {other.name} is undone")

    def _check_confirm(self, step):
        if self._log.state not in (_ABORT if step.kind == ON_ABORT else _COMMIT):
            raise Violation(ATOMIC, f"{step.name} is confirmed with no saved decision for it")
        if not step.is_applied:
            raise Violation(ATOMIC, f"{step.name} is confirmed, but has not happened")

    def _check_undo(self, step):
        if self._log.state not in _ABORT or step.kind != COMPENSABLE:
            raise Violation(ATOMIC, f"{step.name} is undone with no saved decision for it")
        for later in self._plan.steps:
            if step in later.ancestors and later.stands and not later.is_straggler:
                raise Violation(UNDO_ORDER, f"{step.name} is undone before {later.name}")

    def _check_effects(self, final, *, excuse_stragglers):
        is_aborted = final.state == pb.STATE_ABORTED
        outcome = "aborted" if is_aborted else "committed"
        statuses = {status.name: status for status in final.steps}
        for step in self._plan.steps:
            status = statuses.get(step.name)
            if not status or step.is_skipped or (step.kind == ON_ABORT) != is_aborted:
                if step.stands and not (excuse_stragglers and step.is_straggler):
                    raise Violation(ATOMIC, f"it has {outcome}, but {step.name} stands")
            elif not step.is_applied:
                raise Violation(ATOMIC, f"it has {outcome} without {step.name}")
            elif self._plan.needs_confirm(step) and not step.is_confirmed:
                raise Violation(ATOMIC, f"it has {outcome}, but {step.name} is not confirmed")
            elif status.state not in (pb.STEP_STATE_DONE, pb.STEP_STATE_CONFIRMED):
                raise Violation(TRUTH, f"{step.name} has happened, but does not show as done")
            elif (status.output.json, status.label) != (step.output, step.label):
                raise Violation(TRUTH, f"{step.name} shows the wrong output or label")

    def _check_cause(self, failure):
        """Aborting everything would keep every other promise."""
        world = self._world
        if failure.kind == pb.FAILURE_KIND_REFUSED:
            step = self._plan.by_name[failure.step]
            is_true = step.was_refused or step.is_waived
        elif failure.kind == pb.FAILURE_KIND_DEADLINE:
            is_true = world.now + CLOCK_SKEW_MS >= START_MS + self._plan.deadline_ms
        elif failure.kind == pb.FAILURE_KIND_REQUESTED:
            is_true = self.abort_asked
        else:
            is_true = failure.kind == pb.FAILURE_KIND_RETRIES_SPENT and world.faults
        if not is_true:
            raise Violation(TRUTH, f"it aborted for {pb.FailureKind.Name(failure.kind)}, untruly")


def _earlier_states(state):
    return (earlier for earlier, later in _NEXT_STATES.items() if state in later)


def _check_still_true(view, final):
    said = f"version {view.version}, which a caller saw,"
    if view.uid != final.uid or view.decision not in (pb.DECISION_UNDECIDED, final.decision):
        raise Violation(TRUTH, f"{said} had another uid or decision")
    if view.decision == pb.DECISION_ABORT and view.failure != final.failure:
        raise Violation(TRUTH, f"{said} gave another reason for the abort")
    if view.history[:] != final.history[: len(view.history)]:
        raise Violation(TRUTH, f"{said} had another history")
    if len(view.steps) > len(final.steps):
        raise Violation(TRUTH, f"{said} had steps that are gone")
    for then, now in zip(view.steps, final.steps, strict=False):
        if then.state == pb.STEP_STATE_DONE and (then.output, then.label) != (
            now.output,
            now.label,
        ):
            raise Violation(TRUTH, f"{said} had another output for {then.name}")
