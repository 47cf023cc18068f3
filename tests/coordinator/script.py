"""Drives the pure core by hand, and writes down what it does."""

from amends.v1 import coordinator_pb2 as api
from amends.v1 import participant_pb2 as wire
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core import answers, commands, records, requests, timers, views
from amends_coordinator.core.policy import Policy

POLICY = Policy(chance=lambda: 0.0)
AUDIT = api.Audit(actor="operator", note="checked by hand")
_RESPONSES = {
    "execute": wire.ExecuteResponse,
    "confirm": wire.ConfirmResponse,
    "compensate": wire.CompensateResponse,
}


class Script:
    """Saves land at once, and only where the core waits for one. Commands wait for `answer`."""

    def __init__(self, plan, policy=POLICY):
        self.now = 1_000_000
        self.policy = policy
        self.transcript = []
        self.flying = {}
        self._parts = []
        message = plan if isinstance(plan, pb.Plan) else plan.to_proto()
        self.tx = requests.start("id", "uid", message, {"p", "q"}, policy, self.now)
        self.settle()

    @property
    def view(self):
        """What a caller would read from the log."""
        return views.describe(records.read(self.record, self.policy))

    @property
    def history(self):
        names = (pb.EventKind.Name(event.kind)[11:].lower() for event in self.tx.history)
        return [f"{n} {e.step}".strip() for n, e in zip(names, self.tx.history, strict=True)]

    def save(self, holder="node"):
        save = records.begin_save(self.tx, holder, self.now)
        self._parts += [save.part] if save.part else []
        self.record = records.Record(save.row, b"".join([*self._parts, save.row.tail]))
        records.saved(self.tx, save)
        self.transcript.append(f"save {self.tx.stage.name.lower()}")

    def settle(self):
        while True:
            for attempt in commands.take_attempts(self.tx, self.now):
                assert commands.stamp(attempt, self.now)
                command = wire.BatchCommand()
                commands.write_command(attempt, command)
                phase = command.WhichOneof("request")
                name = f"{phase} {attempt.activity.step.name}"
                self.flying[name] = attempt, getattr(command, phase)
                self.transcript.append(name)
            if not self.tx.needs_save:
                return
            self.save()

    def request(self, name):
        return self.flying[name][1]

    def answer(self, name, outcome="done", **fields):
        attempt, _ = self.flying.pop(name)
        answers.answer(attempt, _RESPONSES[name.split()[0]](**{outcome: fields}), self.now)
        self.settle()

    def defer(self, name, reason):
        answers.defer(self.flying.pop(name)[0], reason, "unreachable: no route", self.now)
        self.settle()

    def finish(self):
        """Answer every command well, oldest first."""
        good = {"execute": "done", "confirm": "confirmed", "compensate": "undone"}
        while self.flying:
            name = next(iter(self.flying))
            self.answer(name, good[name.split()[0]])

    def wait(self, ms=None):
        """By default, until the next timer. Gives how long that was."""
        ms = timers.next_tick_ms(self.tx) - self.now if ms is None else ms
        self.now += ms
        timers.tick(self.tx, self.now)
        self.settle()
        return ms

    def ask(self, request, *arguments, **options):
        request(self.tx, *arguments, self.now, **options)
        self.settle()

    def crash(self):
        self.flying.clear()
        self.transcript.append("crash")
        self.tx = records.take_over(self.record, self.policy, self.now)
        self.settle()
