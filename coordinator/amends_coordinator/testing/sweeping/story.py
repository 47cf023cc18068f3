"""Tells a run in plain words."""

from itertools import groupby

from amends._shared.text import one_line
from amends.participant import Phase
from amends.testing._replica import Delivery, Twist
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.testing.sweeping.coordinator import Message


class Story:
    def __init__(self, plan_count: int) -> None:
        self._labels = ["first: ", "second: "] if plan_count > 1 else [""]
        self._lines: list[str] = []

    def tell(self, plan: int, sentence: str) -> None:
        self._lines.append(self._labels[plan] + sentence)

    @property
    def lines(self) -> list[str]:
        counted = [(line, len(list(same))) for line, same in groupby(self._lines)]
        return [line if count == 1 else f"{line} ({count} times)" for line, count in counted]


def subject(message: Message) -> str:
    command, phase = message.request.command, message.point.phase
    if phase is Phase.EXECUTE:
        return command.step
    if phase is Phase.CONFIRM:
        return f"the confirm of {command.step}"
    if command.kind == pb.STEP_KIND_PIVOT:
        return f"the question whether {command.step} happened"
    return f"the {'cancel' if command.mode == pb.MODE_TCC else 'undo'} of {command.step}"


def what_happened(message: Message, delivery: Delivery) -> str:
    """The words that follow the subject."""
    participant = message.request.command.participant
    if delivery.crashed and delivery.twist is Twist.CRASH_BEFORE_HANDLER:
        return f"begins, and {participant} crashes before the handler has done anything"
    if delivery.crashed:
        return f"runs, and {participant} crashes before it has recorded that"
    outcome = delivery.response.WhichOneof("outcome") or "error"
    body = getattr(delivery.response, outcome)
    match outcome:
        case "done" | "undone" | "confirmed" if delivery.handler_ran:
            return "runs"
        case "done" | "undone" | "confirmed":
            return "is answered with no handler run"
        case "refused" if body.code == "compensated" and not delivery.handler_ran:
            return "is turned away, since the abort got there first"
        case "refused" if delivery.twist is Twist.REFUSE:
            return "is made to refuse"
        case "refused":
            return f"refuses: {_unstopped(body.reason or body.code)}"
        case "nothing_to_undo" if message.request.command.kind == pb.STEP_KIND_PIVOT:
            return "is answered with no"
        case "nothing_to_undo":
            return "finds nothing to undo"
        case "too_late":
            return "is answered with yes"
        case "pending":
            return "answers that it is pending"
        case "retry_later":
            return f"is put off: {_unstopped(body.reason or 'not now')}"
        case "conflict":
            return f"contradicts its record: {_unstopped(body.reason)}"
    return f"fails with {body.code}: {_unstopped(body.message)}"


def _unstopped(text: str) -> str:
    return one_line(text).rstrip(".")


def numbered(lines: list[str]) -> str:
    return "\n".join(f"{number:4}. {line}" for number, line in enumerate(lines, start=1))
