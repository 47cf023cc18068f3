"""The participants: the real guard and record changes, around handlers that keep the truth."""

from amends.participant import guard as guards
from amends.participant import record as records
from amends.participant.guard import Verdict
from amends.participant.record import Ending, Phase, State
from amends.participant.replies import reply, respond
from amends.v1 import participant_pb2 as wire
from amends_coordinator.core.times import milliseconds
from tests.simulator.plans import PARTICIPANTS, PIVOT

_LEASE_MS = 400
_INSIST_MS = 700


class Services:
    def __init__(self, world, plan, audit):
        # External attempts that have not ended, and undos that they owe.
        self.busy = 0
        self._world = world
        self._plan = plan
        self._audit = audit
        self._offsets = {name: world.clock_offset() for name in PARTICIPANTS}
        self._attempts = 0

    def handle(self, phase, request, answer):
        """Calls `answer` with the response: at once, later, or if the process dies, never."""
        command = request.command
        step = self._plan.by_name[command.step]
        if self.clock(step.participant) > milliseconds(command.expire_time):
            answer(respond(phase, error=wire.Error(code="expired")))
            return
        self._audit.command_accepted(step, phase, command)
        self._run(step, phase, request, answer)

    def clock(self, participant):
        return self._world.now + self._offsets[participant]

    def _verdict(self, step, phase):
        return guards.guard(
            step.record, phase, pivot=step.kind == PIVOT, now_ms=self.clock(step.participant)
        )

    def _run(self, step, phase, request, answer):
        verdict = self._verdict(step, phase)
        if verdict is not Verdict.RUN:
            if verdict is Verdict.BURY:
                self._store(step, records.TOMBSTONE)
            answer(reply(verdict, phase, step.record))
            return
        self._audit.handler_begins(step, phase, request)
        record = records.begun(step.record, phase)
        if step.is_external:
            self._begin_attempt(step, phase, request, record, answer)
            return
        outcome, response = self._call(step, phase, request, record)
        if outcome:
            self._store_outcome(step, phase, outcome)
        answer(response)

    def _store(self, step, record):
        step.record = record
        self._world.say(step.participant, "records", step.name, "as", record.state)

    def _store_outcome(self, step, phase, record):
        self._store(step, record)
        if record.state is not State.PENDING:
            step.stored_phases.add(phase)
            step.was_refused |= record.state is State.REFUSED

    # External attempts take three moments: the lease, the effect, and the end.

    def _begin_attempt(self, step, phase, request, record, answer):
        world = self._world
        self._attempts += 1
        self.busy += 1
        attempt = str(self._attempts)
        self._store(step, records.leased(record, attempt, self.clock(step.participant) + _LEASE_MS))
        is_slow = world.fault("attempt outlives its lease")
        most_ms = 6000 if is_slow else 10
        # One that acts late and then dies is beyond any SDK, unless the undo voids its key (P1).
        dies = (not is_slow or step.undo_voids_key) and world.fault("attempt dies")
        job = (step, phase, request, record, attempt, answer)
        world.after(world.up_to(most_ms), self._act, job, dies, world.up_to(most_ms))

    def _act(self, job, dies, rest_ms):
        step, phase, request, record, attempt, _ = job
        world = self._world
        if not dies or world.chance() < 0.5:
            if phase is Phase.EXECUTE and step.record.state in (State.UNDOING, State.COMPENSATED):
                step.is_straggler = not step.is_void
            outcome, response = self._call(step, phase, request, record)
        if dies:
            world.say(step.participant, f"dies in attempt {attempt} at {phase} {step.name}")
            self.busy -= 1
            return
        if world.fault("attempt raises after its effect"):
            outcome, response = None, respond(phase, error=wire.Error(code="raised"))
        world.after(rest_ms, self._end_attempt, job, outcome, response)

    def _end_attempt(self, job, outcome, response):
        step, phase, request, _, attempt, answer = job
        ending = records.ending(step.record, phase, attempt)
        self._world.say(step.participant, "ends attempt", attempt, "at", step.name, ending)
        if ending is not Ending.STORE:
            if ending is Ending.UNDO_AGAIN:
                self._store(step, records.reopened(step.record))
                self.busy += 1
                self._undo_again(step, wire.CompensateRequest(command=request.command))
            response = reply(self._verdict(step, phase), phase, step.record)
        elif outcome:
            self._store_outcome(step, phase, outcome)
        else:
            step.record = records.interrupted(step.record)
        self.busy -= 1
        answer(response)

    def _undo_again(self, step, request):
        """Its process lives until this is through: see the gap in P1."""
        is_by_hand = Phase.COMPENSATE in step.closed_phases and step.broken is Phase.COMPENSATE
        if is_by_hand or self._verdict(step, Phase.COMPENSATE) is Verdict.UNDONE:
            self.busy -= 1
            return
        self._run(step, Phase.COMPENSATE, request, lambda _: None)
        self._world.after(_INSIST_MS, self._undo_again, step, request)

    # The handlers.

    def _call(self, step, phase, request, record):
        """The record to store, if any, and the answer to give once it is stored."""
        world = self._world
        if step.broken is phase or world.fault("handler error"):
            return None, respond(phase, error=wire.Error(code="raised"))
        if world.fault("handler permanent error"):
            return None, respond(phase, error=wire.Error(code="raised", permanent=True))
        if world.fault("handler retry later"):
            return None, respond(phase, retry_later=wire.RetryLater())
        if phase is Phase.EXECUTE:
            return self._execute(step, request, record)
        if phase is Phase.CONFIRM:
            step.is_confirmed = True
            world.say("effect", step.name, "is confirmed")
            return records.confirmed(record), reply(Verdict.CONFIRMED, phase, None)
        step.is_applied = step.is_requested = False
        step.is_void |= step.undo_voids_key
        world.say("effect", step.name, "is undone")
        return records.compensated(record), reply(Verdict.UNDONE, phase, None)

    def _execute(self, step, request, record):
        world = self._world
        gives_up = request.abort_requested and world.chance() < 0.5
        if step.pendings and not (gives_up or step.is_void or step.is_applied):
            step.pendings -= 1
            step.is_requested = True
            world.say("effect", step.name, "is requested")
            pending = wire.Pending()
            if world.chance() < 0.5:
                pending.check_after.FromMilliseconds(world.up_to(5000))
            return records.pending(record, b""), wire.ExecuteResponse(pending=pending)
        if step.is_void or gives_up or world.chance() < step.refusal_chance:
            if step.kind != PIVOT or not step.is_external or world.fault("careless refusal"):
                return self._refuse(step, record, no_effect=False)
            if not step.is_applied:
                step.is_void = True
                return self._refuse(step, record, no_effect=True)
        step.is_applied = step.was_applied = True
        step.is_requested = False
        world.say("effect", step.name, "happens")
        done = wire.Done(label=step.label, wants_confirm=step.wants_confirm)
        if step.output:
            done.output.json = step.output
        return records.done(record, done.SerializeToString()), wire.ExecuteResponse(done=done)

    def _refuse(self, step, record, *, no_effect):
        if records.refusal_problem(record, Phase.EXECUTE, step.kind, no_effect):
            return None, wire.ExecuteResponse(error=wire.Error(code="cannot_refuse"))
        if no_effect or records.refusal_keeps_writes(record, step.kind):
            step.is_requested = False
        refused = wire.Refused(code="no")
        stored = records.refused(record, step.kind, refused.SerializeToString())
        return stored, wire.ExecuteResponse(refused=refused)
