"""One run of one check: it sends commands as a coordinator would, and keeps their story."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import count, groupby

from amends._shared.text import one_line
from amends.participant import Phase
from amends.v1 import participant_pb2 as pb
from amends_coordinator.testing.conformance.commands import Command, Key, new_uid
from amends_coordinator.testing.conformance.subject import (
    ALL_ROLES,
    UNDOABLE,
    CannotCheck,
    Role,
    Sample,
    Subject,
)
from amends_coordinator.testing.conformance.wire import NO_ANSWER, Answer, Wire

_WAITS = ("retry_later", "pending")
_ERRORS = ("error", NO_ANSWER)
# Racing commands may deadlock or fail to serialize, which the contract allows.
_MAX_ERRORS = 8
_FIRST_BACKOFF_SECONDS = 0.01
_MAX_BACKOFF_SECONDS = 0.5


class Violation(Exception):
    """The participant broke the contract."""


class Skip(Exception):
    """The check needs an option that was not given, or an RPC that is optional."""


@dataclass(frozen=True)
class Check:
    name: str
    # What the contract asks and what goes wrong otherwise, for the report of a failure.
    rule: str
    run: Callable[["Trial"], None]
    roles: frozenset[Role] = ALL_ROLES
    # Only for a step that would be sent a Confirm.
    needs_confirm: bool = False
    # Its subject is the same in every role, so it runs in the first that it fits.
    once: bool = False


class Trial:
    def __init__(self, subject: Subject, wire: Wire, role: Role) -> None:
        self.subject = subject
        self.wire = wire
        self.role = role
        self._lines: list[str] = []
        self._key_numbers = count(1)
        self._executed: dict[Key, None] = {}
        # An attempt at these was pending or failed, and so may have left something to undo.
        self.interrupted: set[Key] = set()

    def need(self, sample: Sample) -> None:
        if self.subject.sample(sample) is None:
            raise Skip(f"Give --{sample}.")

    def new_key(
        self, sample: Sample = Sample.GOOD, *, text: str = "", transaction_id: str = ""
    ) -> Key:
        self.need(sample)
        uid = new_uid()
        name = f"k{next(self._key_numbers)}"
        return Key(name, text or f"{uid}.0", transaction_id or f"conformance-{uid}", sample)

    def note(self, line: str) -> None:
        self._lines.append(line)

    def story(self) -> list[str]:
        runs = [(line, len(list(copies))) for line, copies in groupby(self._lines)]
        return [line if times == 1 else f"{line} ({times} times)" for line, times in runs]

    def start_over(self) -> None:
        """Between the rounds of a race, so that a report tells only the one that failed."""
        self.tidy()
        self._lines.clear()

    def messages(self, commands: Sequence[Command]) -> list[pb.BatchCommand]:
        self._executed.update({c.key: None for c in commands if c.phase is Phase.EXECUTE})
        return [command.message(self.subject, self.role) for command in commands]

    def send(
        self, commands: Sequence[Command], *, accept: Collection[str] = (), gap_seconds: float = 0
    ) -> list[Answer]:
        """Send them at once, and repeat each until its answer is final or is one of `accept`."""
        deadline = time.monotonic() + self.subject.timeout.total_seconds()
        backoff = _FIRST_BACKOFF_SECONDS
        answers: dict[int, Answer] = {}
        errors: Counter[int] = Counter()
        due = list(range(len(commands)))
        while True:
            sent = [commands[index] for index in due]
            for index, answer in zip(
                due, self.wire.send(self.messages(sent), gap_seconds), strict=True
            ):
                answers[index] = answer
                errors[index] += answer.outcome in _ERRORS
                self._record(commands[index], answer, is_racing=len(sent) > 1)
            due = [
                index
                for index in due
                if answers[index].outcome not in accept and _may_change(answers[index])
                if errors[index] < _MAX_ERRORS
            ]
            if not due or time.monotonic() + backoff > deadline:
                return list(answers.values())
            time.sleep(backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    def expect(self, command: Command, *outcomes: str) -> Answer:
        [answer] = self.send([command], accept=outcomes)
        require(command, answer, *outcomes)
        return answer

    def begin(self, key: Key) -> Answer:
        """Execute a new key. Another answer than its sample promises is the sample's fault."""
        outcome = {Sample.GOOD: "done", Sample.REFUSED: "refused", Sample.PENDING: "pending"}
        [answer] = self.send([Command(Phase.EXECUTE, key)], accept=[outcome[key.sample]])
        if answer.outcome != outcome[key.sample]:
            raise CannotCheck(
                f"As a {self.role} step with --{key.sample}, Execute must answer "
                f"{outcome[key.sample]} for every new key, but it answered {answer}."
            )
        return answer

    def data(self) -> object:
        return self.subject.observe() if self.subject.observe else None

    def expect_data(self, expected: object, complaint: str) -> None:
        if (found := self.data()) != expected:
            raise Violation(
                f"{complaint} The data should be {_shown(expected)}, but is {_shown(found)}."
            )

    def tidy(self) -> None:
        """Undo what can still be undone, so that the checks do not use up the test data."""
        if self.role in UNDOABLE:
            for key in list(self._executed):
                self.send([Command(Phase.COMPENSATE, key)], accept=_ERRORS)
        self._executed.clear()

    def _record(self, command: Command, answer: Answer, *, is_racing: bool) -> None:
        self.note(f"{'At once: ' if is_racing else ''}{command} -> {answer}")
        if command.phase is Phase.EXECUTE and answer.outcome in ("pending", *_ERRORS):
            self.interrupted.add(command.key)


def require(command: Command, answer: Answer, *outcomes: str) -> None:
    if answer.outcome not in outcomes:
        raise Violation(f"{command}: expected {' or '.join(outcomes)}, but got {answer}.")


def require_same(command: Command, answer: Answer, first: Answer) -> None:
    if answer.body != first.body:
        raise Violation(f"{command}: expected the stored answer, {first}, but got {answer}.")


def _may_change(answer: Answer) -> bool:
    is_permanent = isinstance(answer.body, pb.Error) and answer.body.permanent
    return answer.outcome in (*_WAITS, *_ERRORS) and not is_permanent


def _shown(data: object) -> str:
    return one_line(repr(data), 200)
