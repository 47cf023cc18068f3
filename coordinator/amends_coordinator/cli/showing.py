"""`amends show` and `amends watch`."""

from collections import Counter
from collections.abc import Iterable
from datetime import timedelta

import click

from amends.client import Client, Event, Transaction
from amends_coordinator.cli.documents import transaction_document
from amends_coordinator.cli.exits import Exit, exit_for_outcome
from amends_coordinator.cli.remote import remote_command
from amends_coordinator.cli.reports import (
    event_row,
    print_headline,
    print_transaction,
    trace_link,
    trace_url_option,
)
from amends_coordinator.cli.terminal import print_json, say
from amends_coordinator.cli.values import DURATION


@remote_command(
    "show",
    examples="""
    amends show order-17
    amends show order-17 --json | jq .failure
    """,
)
@click.argument("id")
@trace_url_option
def show(client: Client, as_json: bool, id: str, trace_url: str | None) -> None:
    """Show where a transaction is and why: its steps, attempts, errors, timeline and trace."""
    transaction = client.get(id)
    print_transaction(transaction, trace_link(client, transaction, trace_url), as_json)


@remote_command(
    "watch",
    examples="""
    amends watch order-17
    amends watch order-17 --timeout 5m --json | jq -r .state
    """,
)
@click.argument("id")
@click.option("--timeout", type=DURATION, help="Stop after this long. By default, never.")
@trace_url_option
def watch(
    client: Client, as_json: bool, id: str, timeout: timedelta | None, trace_url: str | None
) -> Exit:
    """Print a transaction's events as they happen. With --json, each state on one line.

    Exits with 0 if it committed, 3 if it aborted, and 4 at the timeout.
    """
    versions = client.watch(id, timeout=timeout)
    if not as_json:
        return exit_for_outcome(_narrate(versions))
    for transaction in versions:
        link = trace_link(client, transaction, trace_url)
        print_json(transaction_document(transaction, link), one_line=True)
    return exit_for_outcome(transaction)


def _narrate(versions: Iterable[Transaction]) -> Transaction:
    told: Counter[Event] = Counter()
    told_cause = ""
    for transaction in versions:
        history = Counter(transaction.history)
        for event in (history - told).elements():
            time, after, kind, step, detail = event_row(transaction, event)
            rest = f"{step}  {detail}".strip()
            padding = " " * (18 - len(kind)) if rest else ""
            say(f"{time}  {after:8}  ", kind, padding, rest)
        told |= history
        # A step that is merely under way is not news.
        waits = any(s.activity and s.activity.wait_reason for s in transaction.steps.values())
        if (waits or transaction.open) and (cause := transaction.held_up_by()) != told_cause:
            say(told_cause := cause)
    print_headline(transaction)
    return transaction
