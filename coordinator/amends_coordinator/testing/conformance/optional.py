"""Checks of what a participant may do without: Batch, Stream, Forget and a token."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from amends._shared.limits import MAX_BATCH_ITEMS, MAX_FORGET_KEYS
from amends.participant import Phase
from amends.v1.participant_pb2 import BatchReply
from amends_coordinator.testing.conformance.commands import Command, Flaw, new_uid
from amends_coordinator.testing.conformance.subject import ABORTABLE
from amends_coordinator.testing.conformance.trial import (
    Check,
    Skip,
    Trial,
    Violation,
    require,
    require_same,
)
from amends_coordinator.testing.conformance.wire import DENIED, UNIMPLEMENTED, Answer, Wire

_UNSETTLED = ("retry_later", "pending")


def _failure_of(rpc: str, answer: Answer) -> Exception:
    if answer.outcome == UNIMPLEMENTED:
        return Skip(f"{rpc} is optional, and the participant does not implement it.")
    return Violation(f"{rpc} failed with {answer}.")


def _batch(trial: Trial, commands: Sequence[Command]) -> list[Answer]:
    return _answers(trial, "Batch", commands, trial.wire.batch(trial.messages(commands)))


def _stream(trial: Trial, commands: Sequence[Command]) -> list[Answer]:
    messages = trial.messages(commands)
    return _answers(trial, "Stream", commands, trial.wire.stream([], messages[:2], messages[2:]))


def _answers(
    trial: Trial, rpc: str, commands: Sequence[Command], replies: list[BatchReply] | Answer
) -> list[Answer]:
    if isinstance(replies, Answer):
        raise _failure_of(rpc, replies)
    trial.note(f"{rpc} of {len(commands)} commands -> {len(replies)} replies")
    counts = Counter(reply.index for reply in replies)
    for index in range(len(commands)):
        if counts[index] != 1:
            raise Violation(f"The command at index {index} got {counts[index]} replies, not one.")
    if len(replies) > len(commands):
        raise Violation(f"A reply has the index {max(counts)}, which no command has.")
    answers = []
    for command, reply in zip(commands, sorted(replies, key=lambda r: r.index), strict=True):
        if (kind := reply.WhichOneof("response")) != command.phase:
            raise Violation(f"{command}, at index {reply.index}, got a reply of the kind {kind}.")
        answers.append(Answer.of(getattr(reply, command.phase)))
    return answers


def _mixed(send: Callable[[Trial, Sequence[Command]], list[Answer]], trial: Trial) -> None:
    done, new, cancelled, late, unknown = (trial.new_key() for _ in range(5))
    first = trial.begin(done)
    expected = {
        Command(Phase.EXECUTE, late, flaw=Flaw.EXPIRED): "error",
        Command(Phase.EXECUTE, done): "done",
        Command(Phase.EXECUTE, new): "done",
        Command(Phase.COMPENSATE, cancelled): "nothing_to_undo",
        Command(Phase.CONFIRM, unknown): "conflict",
    }
    answers = send(trial, list(expected))
    for (command, outcome), answer in zip(expected.items(), answers, strict=True):
        trial.note(f"In the batch: {command} -> {answer}")
        if command.key is new and answer.outcome in _UNSETTLED:
            continue
        require(command, answer, outcome)
        if command.key is done:
            require_same(command, answer, first)
        if command.key is new:
            require_same(command, trial.expect(command, "done"), answer)
    trial.expect(Command(Phase.EXECUTE, cancelled), "refused")


def _full_batch(trial: Trial) -> None:
    commands = [Command(Phase.COMPENSATE, trial.new_key()) for _ in range(MAX_BATCH_ITEMS)]
    for command, answer in zip(commands, _batch(trial, commands), strict=True):
        # So many inserts at once may deadlock, or wait too long for a connection.
        if answer.outcome != "nothing_to_undo":
            trial.note(f"In the batch: {command} -> {answer}")
            require(command, answer, "nothing_to_undo", "error", "retry_later")
            trial.expect(command, "nothing_to_undo")


def _forget(trial: Trial) -> None:
    uid = new_uid()
    forgotten, kept = trial.new_key(text=f"{uid}.1"), trial.new_key(text=f"{uid}.10")
    for key in (forgotten, kept):
        trial.expect(Command(Phase.COMPENSATE, key), "nothing_to_undo")
    unknown = [f"{new_uid()}.0" for _ in range(MAX_FORGET_KEYS - 1)]
    for _ in range(2):
        if failure := trial.wire.forget(trial.subject.participant, [forgotten.text, *unknown]):
            raise _failure_of("Forget", failure)
        trial.note(f"Forget {forgotten.name} and {len(unknown)} keys with no record -> OK")
    trial.expect(Command(Phase.EXECUTE, forgotten, flaw=Flaw.EXPIRED), "error")
    trial.expect(Command(Phase.EXECUTE, kept), "refused")


def _token_is_needed(trial: Trial) -> None:
    if not trial.subject.token:
        raise Skip("Give --token-file, if the participant has a token.")
    key = trial.new_key()
    # Expired, so that a participant that lets them in still changes nothing.
    messages = trial.messages([Command(phase, key, flaw=Flaw.EXPIRED) for phase in Phase])
    for token, what in ((None, "no token"), (new_uid(), "a wrong token")):
        with Wire(trial.subject, token) as wire:
            answers: dict[str, object] = {
                **dict(zip(Phase, wire.send(messages), strict=True)),
                "batch": wire.batch(messages[:1]),
                "stream": wire.stream(messages[:1]),
                "forget": wire.forget(trial.subject.participant, [key.text]),
            }
        for rpc, answer in answers.items():
            if not (isinstance(answer, Answer) and answer.outcome in (DENIED, UNIMPLEMENTED)):
                raise Violation(f"{rpc.capitalize()} let in a call with {what}.")


_BATCH = (
    "Batch takes up to 256 commands. Handle each as its unary RPC would, on the same records, "
    "and send one reply for each, with its index. A command that fails leaves the others alone."
)

CHECKS = [
    Check(
        "Batch: each command is handled as if alone",
        _BATCH,
        partial(_mixed, _batch),
        ABORTABLE,
        once=True,
    ),
    Check("Batch: 256 commands get one reply each", _BATCH, _full_batch, ABORTABLE, once=True),
    Check(
        "Stream: one batch follows another",
        "Stream takes one request after another, and answers each as Batch would, without waiting "
        "for the call's end. Indexes count on from the call's first command. A request with no "
        "commands gets one response with no replies.",
        partial(_mixed, _stream),
        ABORTABLE,
        once=True,
    ),
    Check(
        "Forget: only the named keys go",
        "Forget names up to 1,000 keys, and may be repeated. Delete exactly those records, and "
        "ignore keys that have none. Any other record may still have a late command to stop.",
        _forget,
        ABORTABLE,
        once=True,
    ),
    Check(
        "token: every RPC needs it",
        "Answer a missing or wrong token with the status UNAUTHENTICATED, in every RPC. An "
        "interceptor for unary calls does not cover Batch and Stream.",
        _token_is_needed,
        once=True,
    ),
]
