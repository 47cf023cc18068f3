"""`amends run`."""

import uuid
from datetime import timedelta
from typing import BinaryIO

import click

from amends.client import Client, StillRunning
from amends_coordinator.cli.exits import Exit, exit_for_outcome
from amends_coordinator.cli.plan_file import read_plan
from amends_coordinator.cli.remote import remote_command
from amends_coordinator.cli.reports import print_transaction, trace_link, trace_url_option
from amends_coordinator.cli.terminal import command_line, say
from amends_coordinator.cli.values import DURATION


@remote_command(
    "run",
    examples="""
    amends run order.json --id order-17
    make-plan | amends run --no-wait --json
    """,
)
@click.argument("file", type=click.File("rb"), default="-")
@click.option("--id", help="Running the same id and plan again attaches. By default a random id.")
@click.option("--timeout", type=DURATION, default="30s", show_default=True, help="Wait this long.")
@click.option("--no-wait", is_flag=True, help="Return as soon as the start is saved.")
@trace_url_option
def run(
    client: Client,
    as_json: bool,
    file: BinaryIO,
    id: str | None,
    timeout: timedelta,
    no_wait: bool,
    trace_url: str | None,
) -> Exit:
    """Run the plan in a JSON FILE, or on standard input, and show how it ended.

    \b
      {"name": "place-order", "mode": "saga", "deadline": "5m", "steps": [
        {"action": "payments.charge", "payload": {"order": 17}},
        {"action": "inventory.reserve", "payload": {"order": 17}, "kind": "pivot"}]}

    Exits with 0 if it committed, 3 if it aborted, and 4 if it is still under way.
    """
    if file.isatty():
        raise click.UsageError("Give a plan file, or pipe a plan to standard input.")
    plan = read_plan(file)
    id = str(uuid.uuid4()) if id is None else id
    # An open transaction cannot finish before somebody commits it.
    waits = not (no_wait or plan.open)
    try:
        result = client.run(plan, id=id, timeout=timeout) if waits else client.start(plan, id=id)
    except StillRunning as unfinished:
        result = unfinished.transaction
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"See: {command_line('show', id)}")
        raise
    print_transaction(result, trace_link(client, result, trace_url), as_json)
    if not (result.finished or as_json):
        say()
        say(f"It goes on. Follow it with: {command_line('watch', id)}")
    return exit_for_outcome(result) if waits or result.finished else Exit.OK
