"""Random plans. Their order is worked out here from the contract, and not taken from the core."""

from amends.participant.record import Phase
from amends.v1 import transaction_pb2 as pb
from amends.v1.transaction_pb2 import STEP_KIND_COMPENSABLE as COMPENSABLE
from amends.v1.transaction_pb2 import STEP_KIND_ON_ABORT as ON_ABORT
from amends.v1.transaction_pb2 import STEP_KIND_PIVOT as PIVOT
from amends.v1.transaction_pb2 import STEP_KIND_RETRIABLE as RETRIABLE

PARTICIPANTS = ("p", "q")
_PREFIXES = {COMPENSABLE: "step", PIVOT: "pivot", RETRIABLE: "retriable", ON_ABORT: "on-abort"}
_PHASES = tuple(Phase)


class Step:
    """What was planned, how its handlers behave, and what has truly happened to it."""

    uses = ()
    tested = None
    # The phase whose handler always fails, so that only an operator can move it on.
    broken = None

    record = None
    # A pending answer leaves a request behind, which an abort must withdraw.
    is_requested = False
    is_applied = False
    was_applied = False
    was_refused = False
    is_confirmed = False
    # The outside system will never act on its key again.
    is_void = False
    # An attempt that outlived its lease acted after the undo began, as P1 allows for a while.
    is_straggler = False
    is_waived = False
    is_done_by_hand = False
    # Phases whose commands must all have expired, since an operator's word has taken effect.
    closed_phases = ()

    def __init__(self, world, index, kind):
        chance = world.chance
        self.kind = kind
        self.name = f"{_PREFIXES[kind]}{index}"
        self.participant = world.pick(PARTICIPANTS)
        self.spec = pb.Step(name=self.name, participant=self.participant, action="act", kind=kind)
        self.ancestors = {}
        self.label = world.pick(("", "", "yes", "no"))
        self.output = f'"{self.name}"' if chance() < 0.5 else ""
        self.is_external = chance() < 0.4
        self.undo_voids_key = self.is_external and chance() < 0.5
        self.wants_confirm = chance() < 0.2
        self.pendings = world.up_to(3) if chance() < 0.15 else 0
        self.refusal_chance = 0
        if kind in (COMPENSABLE, PIVOT) and chance() < 0.15:
            self.refusal_chance = world.pick((0.5, 1))
        if world.fault("handler broken for good"):
            self.broken = world.pick(_PHASES)
        self.stored_phases = set()

    @property
    def stands(self):
        return self.is_applied or self.is_requested

    @property
    def is_skipped(self):
        tested = self.tested
        return self.is_waived or bool(tested and (tested.is_skipped or tested.label != "yes"))

    def __str__(self):
        traits = [
            f"at {self.participant}",
            "external" if self.is_external else "transactional",
            self.undo_voids_key and "its undo voids the key",
            self.ancestors and "after " + " ".join(step.name for step in self.ancestors),
            self.uses and "uses " + " ".join(step.name for step in self.uses),
            self.tested and f"when {self.tested.name} says yes",
            self.label and f"says {self.label}",
            self.wants_confirm and "wants a confirm",
            self.pendings and f"pending {self.pendings} times",
            self.refusal_chance and "may refuse",
            self.broken and f"its {self.broken} is broken",
        ]
        return f"{self.name}: {', '.join(filter(None, traits))}"


class Plan:
    def __init__(self, world):
        self.is_tcc = world.chance() < 0.35
        self.is_open = world.chance() < 0.25
        self.deadline_ms = world.up_to(world.pick((60, 4000))) if world.chance() < 0.2 else 60_000
        self.steps = []
        for index, kind in enumerate(_kinds(world)):
            step = Step(world, index, kind)
            self._link(world, step)
            _set_options(world, step.spec)
            self.steps.append(step)
        self.by_name = {step.name: step for step in self.steps}

        count = len(self.steps)
        self.first_steps = world.up_to(count + 1) - 1 if self.is_open else count
        self.message = pb.Plan(
            name="simulated",
            mode=pb.MODE_TCC if self.is_tcc else pb.MODE_SAGA,
            open=self.is_open,
            steps=[step.spec for step in self.steps[: self.first_steps]],
        )
        self.message.deadline.FromMilliseconds(self.deadline_ms)

    def __str__(self):
        mode = ("open " if self.is_open else "") + ("TCC" if self.is_tcc else "saga")
        return f"{mode}, deadline {self.deadline_ms} ms"

    def needs_confirm(self, step):
        # An operator's "done" cannot ask for a confirm.
        is_try = self.is_tcc and step.kind == COMPENSABLE
        return is_try or (step.wants_confirm and not step.is_done_by_hand)

    def _link(self, world, step):
        chance, spec = world.chance, step.spec
        earlier = [s for s in self.steps if (s.kind == ON_ABORT) == (step.kind == ON_ABORT)]
        if not earlier:
            return
        if chance() < 0.35:
            required = () if step.kind in (COMPENSABLE, ON_ABORT) else (COMPENSABLE, PIVOT)
            after = [s for s in earlier if s.kind in required or chance() < 0.4]
            spec.after.SetInParent()
            spec.after.names.extend(s.name for s in after)
        else:
            after = [] if self.is_tcc and step.kind == COMPENSABLE else list(earlier)
        if chance() < 0.25:
            step.uses = [s for s in earlier if chance() < 0.6]
            spec.uses.update({s.name: s.name for s in step.uses})
            after += step.uses
        if chance() < 0.2:
            step.tested = world.pick(earlier)
            if chance() < 0.4:
                step.tested.label = "yes"
            spec.when.step = step.tested.name
            spec.when.labels.append("yes")
            after.append(step.tested)
        for other in after:
            step.ancestors |= other.ancestors
            step.ancestors[other] = None


def _kinds(world):
    kinds = [COMPENSABLE] * world.pick((0, 1, 1, 2, 2, 2, 3, 3, 5))
    if world.chance() < 0.5 or not kinds:
        kinds.append(PIVOT if world.chance() < 0.9 else RETRIABLE)
    kinds += [RETRIABLE] * world.pick((0, 0, 0, 0, 1, 2))
    for _ in range(world.pick((0, 0, 0, 0, 1, 2))):
        kinds.insert(int(world.chance() * (len(kinds) + 1)), ON_ABORT)
    return kinds


def _set_options(world, spec):
    if world.chance() < 0.1:
        spec.timeout.FromMilliseconds(world.pick((300, 5000)))
    if world.chance() < 0.2:
        spec.retry.max_attempts = world.up_to(3)
    if world.chance() < 0.05:
        # Large enough to move the journal's tail into a part.
        spec.payload.raw = bytes(3900)
