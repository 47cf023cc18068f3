"""A transaction as a person reads it: where it is, why, and what to do next."""

from datetime import UTC, datetime

import click

from amends._shared.security import is_loopback
from amends.client import Activity, Client, Event, StepStatus, Transaction, WaitReason
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.cli.documents import transaction_document
from amends_coordinator.cli.terminal import (
    command_line,
    counted,
    local_time,
    print_json,
    say,
    span,
    status,
    table,
)

_LOCAL_JAEGER = "http://localhost:16686/trace/{trace_id}"
_PREVIEW_CHARS = 80

trace_url_option = click.option(
    "--trace-url",
    envvar="AMENDS_TRACE_URL",
    show_envvar=True,
    metavar="URL",
    help=f"Where traces are. For a local coordinator, {_LOCAL_JAEGER}.",
)


def trace_link(client: Client, transaction: Transaction, template: str | None) -> str:
    is_local = all(map(is_loopback, client.addresses))
    return trace_address(transaction.trace_id, template, is_local=is_local)


def trace_address(trace_id: str | None, template: str | None, *, is_local: bool) -> str:
    if template is None and is_local:
        template = _LOCAL_JAEGER
    if not (template and trace_id):
        return ""
    if "{trace_id}" not in template:
        # The address of Jaeger itself.
        template = template.rstrip("/").removesuffix("/trace") + "/trace/{trace_id}"
    return template.replace("{trace_id}", trace_id)


def print_transaction(transaction: Transaction, link: str, as_json: bool) -> None:
    if as_json:
        print_json(transaction_document(transaction, link))
        return
    print_headline(transaction)
    say()
    table(None, _facts(transaction, link))
    if transaction.steps:
        say()
        steps = transaction.to_proto().steps
        table(
            ("STEP", "KIND", "STATE", "DETAIL"),
            (_step_row(transaction.steps[step.name], step) for step in steps),
        )
    say()
    table(
        ("TIME", "AFTER", "EVENT", "STEP", "DETAIL"),
        (event_row(transaction, event) for event in transaction.history),
    )
    print_next_steps(transaction)


def print_answer(
    client: Client, transaction: Transaction, as_json: bool, trace_url: str | None, remark: str = ""
) -> None:
    """The short form, for the answer to an operator's action."""
    if as_json:
        print_json(transaction_document(transaction, trace_link(client, transaction, trace_url)))
        return
    if remark:
        say(remark)
    print_headline(transaction)


def print_headline(transaction: Transaction) -> None:
    failure, state = transaction.failure, status(transaction.state, stuck=transaction.stuck)
    why = ""
    if failure:
        why = f": {failure}" if transaction.decision == "abort" else f", and may abort: {failure}"
    say(f"{transaction.id} is ", state, why)
    if not transaction.finished and (cause := transaction.held_up_by()):
        say(cause)


def print_next_steps(transaction: Transaction) -> None:
    id, hints = transaction.id, []
    if transaction.restored:
        hints += [
            "It was undecided in a restored log. Find out what its caller was told, then:",
            f"  {command_line('commit', id, options='--override-restored')}",
            f"  {command_line('abort', id, options='--override-restored')}",
        ]
    for step in transaction.steps.values():
        if step.activity and step.activity.stuck and step.activity.wait_reason != "resolving":
            outcome = {"compensate": "compensated", "confirm": "confirmed"}.get(step.activity.phase)
            if outcome is None or (step.kind == "pivot" and outcome == "compensated"):
                outcome = "OUTCOME"
            hints += [
                "Mend the cause and retry, or do the step's work by hand and record that:",
                f"  {command_line('retry', id)}",
                f"  {command_line('resolve', id, step.name, outcome, options='--note WHY')}",
            ]
            break
    for line in ["", *hints] if hints else ():
        say(line)


def event_row(transaction: Transaction, event: Event) -> tuple[str, ...]:
    details = [
        f"{event.phase}:" if event.phase and event.detail else event.phase,
        event.detail,
        f"(after {counted(event.failed_attempts, 'failed attempt')})"
        if event.failed_attempts
        else "",
        f"(by {event.actor})" if event.actor else "",
    ]
    return (
        event.time.astimezone().strftime("%m-%d %H:%M:%S"),
        f"+{span(event.time - transaction.start_time)}",
        status(event.kind),
        event.step,
        " ".join(filter(None, details)),
    )


def _facts(transaction: Transaction, link: str) -> list[tuple[str, str]]:
    facts = [
        ("Plan", f"{transaction.name} ({transaction.mode})"),
        ("Started", local_time(transaction.start_time)),
    ]
    if finish := transaction.finish_time:
        took = span(finish - transaction.start_time)
        facts.append(("Finished", f"{local_time(finish)}, after {took}"))
    elif transaction.decision == "undecided" and transaction.deadline_time:
        facts.append(("Deadline", local_time(transaction.deadline_time)))
    if transaction.trace_id:
        facts.append(("Trace", link or f"{transaction.trace_id} (--trace-url makes it a link)"))
    return facts


def _step_row(step: StepStatus, message: pb.StepStatus) -> tuple[str, ...]:
    action = f"{step.participant}.{step.action}"
    details = [
        *(_activity(step.activity) if step.activity else ()),
        _preview("progress", message.activity.progress),
        f"label {step.label}" if step.label else "",
        "output dropped: too large" if step.output_dropped else _preview("output", message.output),
    ]
    return (
        step.name if step.name == action else f"{step.name} ({action})",
        status(step.kind),
        status(step.state, stuck=bool(step.activity and step.activity.stuck)),
        "; ".join(filter(None, details)),
    )


def _activity(activity: Activity) -> list[str]:
    details = []
    if activity.failed_attempts:
        details.append(counted(activity.failed_attempts, "failed attempt"))
    if activity.wait_reason not in (None, WaitReason.ERROR, WaitReason.UNREACHABLE):
        details.append(status(str(activity.wait_reason)))
    if activity.wait_reason is WaitReason.UNREACHABLE:
        details.append("next attempt as soon as it is back")
    elif activity.next_attempt_time:
        what = "takes effect" if activity.wait_reason is WaitReason.RESOLVING else "next attempt"
        details.append(f"{what} in {span(activity.next_attempt_time - datetime.now(UTC))}")
    return [*details, activity.last_error]


def _preview(what: str, payload: pb.Payload) -> str:
    match payload.WhichOneof("value"):
        case "json":
            cut = "..." if len(payload.json) > _PREVIEW_CHARS else ""
            return f"{what} {payload.json[:_PREVIEW_CHARS]}{cut}"
        case "proto":
            return f"{what} of type {payload.proto.TypeName()[:_PREVIEW_CHARS]}"
        case "raw":
            return f"{what} of {counted(len(payload.raw), 'byte')}"
    return ""
