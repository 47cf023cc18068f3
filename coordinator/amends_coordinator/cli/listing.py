"""`amends list`."""

from dataclasses import asdict
from itertools import islice
from typing import Any

import click

from amends.client import Client, StuckSummary, Summary
from amends_coordinator.cli.filters import chosen_filter, filter_options
from amends_coordinator.cli.remote import remote_command
from amends_coordinator.cli.terminal import (
    counted,
    local_time,
    print_json,
    print_json_array,
    say,
    status,
    table,
)


@remote_command(
    "list",
    examples="""
    amends list --name place-order --state aborted --since 1h
    amends list --stuck --summary
    amends list --stuck --action payments.charge --all --json | jq -r '.[].id'
    """,
)
@click.option("--stuck", is_flag=True, help="Only those that need an operator.")
@click.option("--summary", is_flag=True, help="Count the stuck ones by action, phase and error.")
@filter_options
@click.option(
    "--limit", type=click.IntRange(1), default=50, show_default=True, help="At most this many."
)
@click.option("--all", "unlimited", is_flag=True, help="No limit.")
def list_transactions(
    client: Client,
    as_json: bool,
    stuck: bool,
    summary: bool,
    limit: int,
    unlimited: bool,
    **options: Any,
) -> None:
    """List transactions, newest first."""
    chosen = chosen_filter(options)
    if summary:
        if not stuck:
            raise click.UsageError("--summary groups stuck transactions. Add --stuck.")
        _print_summary(client.stuck_summary(**chosen), as_json)
        return
    # One more than is shown tells whether the list is whole.
    found = client.list(stuck=stuck, limit=None if unlimited else limit + 1, **chosen)
    shown = islice(found, None if unlimited else limit)
    if as_json:
        print_json_array(map(asdict, shown))
    elif not table(("ID", "PLAN", "STATE", "STARTED", "STEP", "DETAIL"), map(_row, shown)):
        say(
            "No transaction matches." if stuck or chosen else "There are no transactions.", err=True
        )
    if next(found, None):
        say(f"These are the first {limit:,}. For more, pass --limit or --all.", err=True)


def _row(row: Summary) -> tuple[str, ...]:
    return (
        row.id,
        row.name,
        status(row.state, stuck=row.stuck),
        local_time(row.start_time),
        f"{row.phase} {row.step}" if row.phase else row.step,
        row.last_error,
    )


def _print_summary(summary: StuckSummary, as_json: bool) -> None:
    if as_json:
        print_json(asdict(summary))
        return
    rows = [
        (
            f"{group.count:,}",
            f"{group.participant}.{group.action}" if group.participant else "",
            group.phase or "",
            local_time(group.stuck_time),
            group.example_id,
            group.last_error,
        )
        for group in summary.groups
    ]
    if table(("COUNT", "ACTION", "PHASE", "SINCE", "EXAMPLE", "LAST ERROR"), rows):
        say()
    unlisted = summary.total - sum(group.count for group in summary.groups)
    more = f", {unlisted:,} of them in smaller groups" if unlisted else ""
    say(f"{counted(summary.total, 'stuck transaction')}{more}.")
    if summary.total:
        say("Once the cause is mended: amends retry --stuck --action ACTION")
