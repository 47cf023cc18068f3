"""Carries commands to the participants, and gives each attempt exactly one outcome."""

from amends.participant.record import Phase
from amends.v1 import participant_pb2 as wire
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core import answers, commands

_PHASES = {phase.value: phase for phase in Phase}
_TIMED_OUT = wire.ExecuteResponse(error=wire.Error(code="deadline_exceeded"))
_OUTAGES = {
    "participant unreachable": pb.WAIT_REASON_UNREACHABLE,
    "participant paused": pb.WAIT_REASON_PAUSED,
    "participant busy": pb.WAIT_REASON_BUSY,
}
# Some are late by more than a command's whole life.
_LATENESS_MS = (40, 3000, 12_000)


class Network:
    def __init__(self, world, services):
        self.world = world
        self.services = services
        # For each participant that has been unusable: until when, and why.
        self._outages = {}

    def outage_left_ms(self, participant):
        until_ms, _ = self._outages.get(participant, (0, None))
        return max(until_ms - self.world.now, 0)

    def send(self, hold, attempt):
        world, participant = self.world, attempt.activity.step.participant
        for fault, reason in _OUTAGES.items():
            if world.fault(fault):
                self._outages[participant] = world.now + world.up_to(12_000), reason
        if self._outages and self.outage_left_ms(participant):
            self.defer(hold, attempt, self._outages[participant][1])
        elif world.fault("command queued"):
            hold.later(world.up_to(2500), self._leave, hold, attempt)
        else:
            self._leave(hold, attempt)

    def defer(self, hold, attempt, reason):
        step = attempt.activity.step
        self.world.say(hold.name, "defers", step.name, pb.WaitReason.Name(reason))
        answers.defer(attempt, reason, "unusable", hold.now)
        left_ms = self.outage_left_ms(step.participant)
        hold.later(left_ms + 100, hold.unblock, step.participant)

    def delay_ms(self, fault):
        world = self.world
        return world.up_to(world.pick(_LATENESS_MS) if world.fault(fault) else 10)

    def _leave(self, hold, attempt):
        if hold.is_stopping or not commands.stamp(attempt, hold.now):
            self.world.say(hold.name, "withdraws a command for", attempt.activity.step.name)
            answers.withdraw(attempt, hold.now)
        else:
            _Call(self, hold, attempt).send()


class _Call:
    is_over = False

    def __init__(self, network, hold, attempt):
        self._network = network
        self._hold = hold
        self._attempt = attempt
        command = wire.BatchCommand()
        commands.write_command(attempt, command)
        field = command.WhichOneof("request")
        self._phase, self._request = _PHASES[field], getattr(command, field)
        self._name = f"{field} {attempt.activity.step.name}"

    def send(self):
        network, hold, world = self._network, self._hold, self._network.world
        world.say(hold.name, "sends", self._name)
        if not world.fault("command lost"):
            world.after(network.delay_ms("command late"), self._arrive)
        if world.fault("command repeated"):
            world.after(world.up_to(world.pick(_LATENESS_MS)), self._arrive)
        if world.fault("command repeated as it expires"):
            clock_ms = network.services.clock(self._request.command.participant)
            world.after(max(self._attempt.expiry_ms - clock_ms - 1, 0), self._arrive)
        if world.fault("connection cut"):
            world.after(world.up_to(10), self._end, None)
        world.after(self._attempt.timeout_ms, self._end, _TIMED_OUT)

    def _arrive(self):
        participant = self._attempt.activity.step.participant
        self._network.world.say(participant, "gets", self._name, "from", self._hold.name)
        self._network.services.handle(self._phase, self._request, self._answer)

    def _answer(self, response):
        world = self._network.world
        if not (self.is_over or world.fault("answer lost")):
            world.after(self._network.delay_ms("answer late"), self._end, response)

    def _end(self, response):
        if not self.is_over:
            self.is_over = True
            self._hold.do(self._land, (response,))

    def _land(self, response):
        hold, world = self._hold, self._network.world
        if response is None:
            self._network.defer(hold, self._attempt, pb.WAIT_REASON_UNREACHABLE)
            return
        if world.transcript is not None:
            outcome = response.WhichOneof("outcome")
            world.say(hold.name, f"hears of {self._name}: {outcome} {response.error.code}".strip())
        answers.answer(self._attempt, response, hold.now)
        hold.disturb()
