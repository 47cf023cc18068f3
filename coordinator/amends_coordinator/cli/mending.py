"""`amends wake`, `amends retry` and `amends resolve`."""

from dataclasses import asdict
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from amends.client import AmendsError, Client, Resolution, RetryReport
from amends_coordinator.cli.exits import Exit
from amends_coordinator.cli.filters import chosen_filter, filter_options
from amends_coordinator.cli.remote import audit_options, remote_command
from amends_coordinator.cli.reports import print_answer, trace_url_option
from amends_coordinator.cli.terminal import counted, local_time, print_json, say
from amends_coordinator.cli.values import parse_json

_DEFAULT_RATE = 100


@remote_command(
    "wake",
    examples="""
    amends wake order-17
    amends wake order-17 payments.charge
    """,
)
@click.argument("id")
@click.argument("step", default="")
def wake(client: Client, as_json: bool, id: str, step: str) -> None:
    """Ask a STEP that answered "pending" or "retry later" again, now; by default, all of them."""
    client.wake(id, step)
    if as_json:
        print_json({"id": id, "step": step})
    else:
        say(f"Woke {step or 'the waiting steps'} of {id}.")


@remote_command(
    "retry",
    examples="""
    amends retry order-17
    amends retry --stuck --action payments.charge --phase compensate --dry-run
    amends retry --stuck --error "no such column" --rate 200 --note "Rolled back"
    """,
)
@click.argument("id", required=False)
@click.option("--stuck", is_flag=True, help="Retry each stuck transaction that the filters match.")
@filter_options
@click.option(
    "--rate",
    type=click.FloatRange(0, min_open=True),
    metavar="NUMBER",
    help=f"At most this many a second.  [default: {_DEFAULT_RATE}]",
)
@click.option("--limit", type=click.IntRange(1), help="At most this many in all.")
@click.option("--dry-run", is_flag=True, help="Print the ids that match, and retry nothing.")
@audit_options()
@trace_url_option
def retry(
    client: Client,
    as_json: bool,
    id: str | None,
    stuck: bool,
    rate: float | None,
    limit: int | None,
    dry_run: bool,
    note: str,
    actor: str,
    trace_url: str | None,
    **options: Any,
) -> Exit:
    """Send the waiting commands of one transaction now, or of all that are --stuck.

    It does not wait for their answers. Exits with 1 if a retry was turned down.
    """
    chosen = chosen_filter(options)
    if (id is not None) == stuck:
        raise click.UsageError("Give either a transaction's ID or --stuck.")
    if id is not None:
        if chosen or dry_run or rate or limit:
            raise click.UsageError("Filters, --rate, --limit and --dry-run go with --stuck.")
        answer = client.retry(id, note=note, actor=actor)
        remark = "There is nothing to retry." if answer.finished else "The retry is on its way."
        print_answer(client, answer, as_json, trace_url, remark)
        return Exit.OK
    rate = _DEFAULT_RATE if rate is None else rate
    report = _retry_stuck(
        client, rate=rate, limit=limit, dry_run=dry_run, note=note, actor=actor, **chosen
    )
    if as_json:
        print_json({**asdict(report), "dry_run": dry_run})
    else:
        _print_report(report, dry_run)
    return Exit.TURNED_DOWN if report.failed else Exit.OK


def _retry_stuck(client: Client, **request: Any) -> RetryReport:
    console = Console(stderr=True)
    columns = ("Retrying", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    latest = RetryReport([])

    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)

        def advance(report: RetryReport) -> None:
            nonlocal latest
            latest = report
            done = report.retried + len(report.failed)
            bar.update(task, total=len(report.matched), completed=done)

        try:
            return client.retry_stuck(on_progress=advance, **request)
        except (AmendsError, KeyboardInterrupt) as error:
            if latest.retried:
                error.add_note(
                    f"{latest.retried:,} of {len(latest.matched):,} were retried. "
                    "It is safe to run the command again."
                )
            raise


def _print_report(report: RetryReport, dry_run: bool) -> None:
    matched = counted(len(report.matched), "stuck transaction")
    if dry_run:
        for id in report.matched:
            say(id)
        say(f"Would retry {matched}.", err=True)
        return
    for id, message in report.failed.items():
        say(f"{id}: {message}", err=True)
    say(f"Retried {report.retried:,} of {matched}.")
    if report.retried:
        say("See what is left with: amends list --stuck --summary")


@remote_command(
    "resolve",
    examples="""
    amends resolve order-17 payments.charge compensated --note "Refunded by hand"
    amends resolve order-18 payments.charge done --output '{"id": "ch_1"}' -m "It was paid"
    """,
)
@click.argument("id")
@click.argument("step")
@click.argument(
    "outcome",
    metavar="OUTCOME",
    type=click.Choice([member.value for member in Resolution], case_sensitive=False),
)
@click.option("--output", metavar="JSON", help="With done: the output, for later steps.")
@click.option("--label", default="", help="With done: the label, for later conditions.")
@audit_options(note_required=True)
@trace_url_option
def resolve(
    client: Client,
    as_json: bool,
    id: str,
    step: str,
    outcome: str,
    output: str | None,
    trace_url: str | None,
    **request: str,
) -> None:
    """Record what you found or did by hand. Amends believes you, and cannot check it.

    The step's commands stop at once. The OUTCOME takes effect when the last one has expired,
    unless the participant settles the step first.

    \b
      done         An executing step, or a pivot in doubt, took effect.
      failed       It had no effect, and never will.
      compensated  Nothing of a compensating step is left standing.
      confirmed    A confirming step is confirmed.
    """
    try:
        value = None if output is None else parse_json(output)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--output") from None
    answer = client.resolve(id, step, outcome, output=value, **request)
    activity = answer.steps[step].activity
    remark = f"{step} is resolved as {outcome}."
    if activity and activity.wait_reason == "resolving" and activity.next_attempt_time:
        remark += f" That takes effect at {local_time(activity.next_attempt_time)}."
    print_answer(client, answer, as_json, trace_url, remark)
