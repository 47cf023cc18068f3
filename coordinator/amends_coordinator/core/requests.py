"""What callers and operators can ask of a transaction. Each request is safe to repeat."""

from collections.abc import Collection, Sequence

from amends._shared.limits import MAX_NAME_CHARS
from amends._shared.text import one_line, suggest
from amends.v1 import coordinator_pb2 as api
from amends.v1 import participant_pb2 as wire
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core import checks
from amends_coordinator.core.checks import invalid_plan, quoted
from amends_coordinator.core.errors import Reason, Rejected
from amends_coordinator.core.graph import Graph
from amends_coordinator.core.machine import EXECUTING, Transaction
from amends_coordinator.core.policy import Policy
from amends_coordinator.core.record_pb2 import Journal, Verdict
from amends_coordinator.core.stages import Stage, Trigger
from amends_coordinator.core.steps import Activity, Step
from amends_coordinator.core.templates import copied_graph
from amends_coordinator.core.times import milliseconds

_RESOLUTIONS = {
    pb.PHASE_EXECUTE: (api.RESOLUTION_DONE, api.RESOLUTION_FAILED),
    pb.PHASE_CONFIRM: (api.RESOLUTION_CONFIRMED,),
    pb.PHASE_COMPENSATE: (api.RESOLUTION_COMPENSATED,),
}


def start(
    transaction_id: str,
    uid: str,
    plan: pb.Plan,
    participants: Collection[str],
    policy: Policy,
    now: int,
) -> Transaction:
    checks.check_id(transaction_id)
    checks.check_name(plan.name, "A plan's name")
    if not pb.MODE_UNSPECIFIED <= plan.mode <= pb.MODE_TCC:
        raise invalid_plan(f"The plan has the unknown mode {plan.mode}.")
    if plan.HasField("deadline"):
        allowed_ms = checks.check_duration(plan.deadline, "A plan's deadline")
    else:
        allowed_ms = policy.open_deadline_ms if plan.open else policy.deadline_ms
    count = len(plan.steps)
    if not (count or plan.open):
        raise invalid_plan(f"The plan {plan.name!r} has no steps. Add one, or make it open.")
    origin = Journal(first_steps=count, deadline_ms=now + allowed_ms)
    # A copy, so that the whole batch of requests is not kept alive for it.
    kept = origin.plan
    kept.CopyFrom(plan)
    fragment = origin.SerializeToString()
    if (graph := copied_graph(kept, fragment, participants)) is None:
        graph = Graph.of(plan)
        graph.add(kept.steps, len(fragment), participants)
    tx = Transaction(transaction_id, uid, origin, now, policy, graph)
    tx.open = plan.open
    tx.unsaved.append(fragment)
    tx.record(pb.EVENT_KIND_STARTED, now)
    tx.open_stage(now)
    if not tx.remaining:
        tx.fire(Trigger.COMPLETE, now)
    return tx


def set_trace(tx: Transaction, traceparent: str, tracestate: str) -> None:
    tx.origin.traceparent = tx.traceparent = traceparent
    tx.origin.tracestate = tracestate
    tx.unsaved.append(Journal(traceparent=traceparent, tracestate=tracestate).SerializeToString())


def check_same_plan(tx: Transaction, plan: pb.Plan) -> None:
    """A repeated start must bring the plan that the first one brought."""
    first = tx.origin.plan
    if (tx.name, tx.mode, first.open) != (plan.name, plan.mode or pb.MODE_SAGA, plan.open):
        difference = f"it was started as {tx.name!r}, and the name or the mode differs"
    elif milliseconds(first.deadline) != milliseconds(plan.deadline):
        difference = "the deadline differs"
    elif tx.origin.first_steps != len(plan.steps):
        difference = f"it has {tx.origin.first_steps} steps, not {len(plan.steps)}"
    else:
        pairs = zip(tx.graph.steps, plan.steps, strict=False)
        other = next((step for step, spec in pairs if not _is_same_step(step, spec)), None)
        if other is None:
            return
        difference = f"step {other.name!r} differs"
    raise Rejected(
        Reason.ID_REUSED,
        f"The id {tx.id!r} belongs to a transaction with another plan: {difference}. "
        "Use a new id for a new operation; to attach to the first, send exactly its plan.",
    )


def extend(
    tx: Transaction, specs: Sequence[pb.Step], participants: Collection[str], now: int
) -> None:
    new = []
    for spec in specs:
        known = tx.graph.by_name.get(Step(0, spec).name)
        if known is None:
            new.append(spec)
        elif not _is_same_step(known, spec):
            raise Rejected(
                Reason.STEP_REUSED,
                f"Transaction {tx.id!r} already has a different step named {known.name!r}. "
                "A rerun must add the same steps; a further step needs a name of its own.",
            )
    if not new or tx.failure:
        return
    if not tx.open:
        raise Rejected(Reason.NOT_OPEN, f"Transaction {tx.id!r} is closed and takes no new steps.")
    journal = Journal(plan=pb.Plan(steps=new))
    fragment = journal.SerializeToString()
    added = tx.graph.add(journal.plan.steps, len(fragment), participants)
    tx.unsaved.append(fragment)
    tx.require_save()
    tx.enlist([step for step in added if step.kind == pb.STEP_KIND_COMPENSABLE], now)


def commit(tx: Transaction, audit: api.Audit, now: int, *, override_restored: bool = False) -> None:
    if not tx.origin.plan.open:
        raise Rejected(
            Reason.NOT_OPEN, f"Transaction {tx.id!r} was not started open. It commits by itself."
        )
    if tx.open:
        _check_restored(tx, override_restored)
        _audit(tx, pb.EVENT_KIND_COMMIT_REQUESTED, audit, now)
        tx.open = False
        if not tx.remaining:
            tx.fire(Trigger.COMPLETE, now)


def abort(tx: Transaction, audit: api.Audit, now: int, *, override_restored: bool = False) -> None:
    if tx.stage <= Stage.PIVOTING:
        _check_restored(tx, override_restored)
        _audit(tx, pb.EVENT_KIND_ABORT_REQUESTED, audit, now)
        reason = one_line(audit.note) or "An abort was requested."
        tx.wish_abort(pb.Failure(kind=pb.FAILURE_KIND_REQUESTED, reason=reason), now)


def wake(tx: Transaction, step_name: str) -> None:
    only = _step_named(tx, step_name) if step_name else None
    for activity in tx.active.values():
        is_waiting = activity.reason in (pb.WAIT_REASON_PENDING, pb.WAIT_REASON_RETRY_LATER)
        if only in (None, activity.step) and (is_waiting or activity.in_flight):
            _send_now(tx, activity)


def retry(tx: Transaction, audit: api.Audit, now: int) -> None:
    if not tx.finished_ms:
        _audit(tx, pb.EVENT_KIND_RETRY_REQUESTED, audit, now)
        for activity in tx.active.values():
            _send_now(tx, activity)


def resolve(tx: Transaction, request: api.ResolveRequest, now: int) -> None:
    step = _step_named(tx, request.step)
    verdict = _verdict(request)
    activity = tx.active.get(step.index)
    if activity is None:
        if any(_is_resolution_by(event, step, request) for event in tx.history):
            return
        state = pb.StepState.Name(step.state).removeprefix("STEP_STATE_").lower().replace("_", " ")
        raise Rejected(
            Reason.NOT_RESOLVABLE,
            f"Step {step.name!r} is {state} and has no command under way, so there is nothing "
            "to resolve.",
        )
    allowed = _RESOLUTIONS[pb.PHASE_EXECUTE if tx.stage is Stage.QUESTIONING else activity.phase]
    if request.resolution not in allowed:
        choices = " or ".join(map(_resolution_name, allowed))
        raise Rejected(Reason.NOT_RESOLVABLE, f"Step {step.name!r} can now only be {choices}.")
    if activity.verdict == verdict:
        return
    tx.note(pb.EVENT_KIND_RESOLVE_REQUESTED, now, activity, _resolve_detail(request), verdict.actor)
    tx.require_save()
    if activity.verdict is None:
        # C6. Until then a command that is still on its way could contradict the operator.
        tx.wait(activity, max(tx.last_expiry_ms + tx.policy.clock_skew_ms, now))
    activity.verdict, activity.reason = verdict, pb.WAIT_REASON_RESOLVING


def mark_restored(tx: Transaction, now: int) -> bool:
    """The log came from a backup, so this transaction may since have committed or aborted.

    Every compensable step is sent again: one that was undone is refused, which aborts, and
    otherwise all replay. Later stages need no mark, as the pivot or a saved decision settles them.
    """
    if tx.stage is not EXECUTING:
        return False
    tx.restored = True
    tx.record(pb.EVENT_KIND_RESTORED, now)
    tx.active.clear()
    tx.ready.clear()
    tx.remaining = 0
    for step in tx.graph.steps:
        step.state = pb.STEP_STATE_NOT_STARTED
    tx.open_stage(now)
    tx.require_save()
    return True


def _is_same_step(step: Step, spec: pb.Step) -> bool:
    return step.spec == spec or _spelled_out(step.spec) == _spelled_out(spec)


def _spelled_out(spec: pb.Step) -> pb.Step:
    step, copy = Step(0, spec), pb.Step()
    copy.CopyFrom(spec)
    copy.name, copy.kind = step.name, step.kind
    copy.payload.SetInParent()
    return copy


def _step_named(tx: Transaction, name: str) -> Step:
    if step := tx.graph.by_name.get(name):
        return step
    hint = suggest(name[: 2 * MAX_NAME_CHARS], tx.graph.by_name)
    raise Rejected(
        Reason.STEP_NOT_FOUND, f"Transaction {tx.id!r} has no step {quoted(name)}. {hint}"
    )


def _send_now(tx: Transaction, activity: Activity) -> None:
    activity.woken = activity.in_flight
    tx.hasten(activity)
    tx.require_save()


def _audit(tx: Transaction, kind: pb.EventKind.ValueType, audit: api.Audit, now: int) -> None:
    tx.note(kind, now, detail=one_line(audit.note), actor=one_line(audit.actor))
    tx.require_save()


def _check_restored(tx: Transaction, overridden: bool) -> None:
    if tx.restored and not overridden:
        raise Rejected(
            Reason.RESTORED,
            f"Transaction {tx.id!r} was undecided in a restored backup, and may have been decided "
            "since. An operator must check its participants, then commit or abort it with "
            "--override-restored.",
        )


def _verdict(request: api.ResolveRequest) -> Verdict:
    if not request.audit.note.strip():
        raise Rejected(Reason.INVALID_REQUEST, "Resolving needs a note that says what was done.")
    verdict = Verdict(resolution=max(request.resolution, 0), actor=one_line(request.audit.actor))
    if request.HasField("output") or request.label:
        if request.resolution != api.RESOLUTION_DONE:
            raise Rejected(
                Reason.INVALID_REQUEST, "Only a done step can have an output or a label."
            )
        checks.check_payload(request.output, "The output", Reason.INVALID_REQUEST)
        output = request.output if request.HasField("output") else None
        verdict.done.CopyFrom(wire.Done(output=output, label=request.label))
    return verdict


def _resolution_name(resolution: api.Resolution.ValueType) -> str:
    return api.Resolution.Name(resolution).removeprefix("RESOLUTION_").lower()


def _resolve_detail(request: api.ResolveRequest) -> str:
    return one_line(f"{_resolution_name(request.resolution)}: {request.audit.note}")


def _is_resolution_by(event: pb.Event, step: Step, request: api.ResolveRequest) -> bool:
    return (
        event.kind == pb.EVENT_KIND_RESOLVE_REQUESTED
        and event.step == step.name
        and request.resolution in api.Resolution.values()
        and event.detail == _resolve_detail(request)
    )
