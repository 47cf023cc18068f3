"""`amends participants`, `amends pause` and `amends resume`."""

from dataclasses import asdict

import click

from amends.client import Client, ParticipantStatus
from amends_coordinator.cli.remote import audit_options, remote_command
from amends_coordinator.cli.terminal import (
    command_line,
    local_time,
    print_json,
    say,
    status,
    table,
)


@remote_command(
    "participants",
    examples="""
    amends participants
    amends participants --json | jq -r '.[] | select(.reachable | not) | .name'
    """,
)
def participants(client: Client, as_json: bool) -> None:
    """List the participants, as the node that answers sees them."""
    found = client.participants()
    if as_json:
        print_json([asdict(participant) for participant in found])
    elif not table(("PARTICIPANT", "STATE", "IN FLIGHT", "QUEUED", "DETAIL"), map(_row, found)):
        say("There are none. Add one with: amends serve --participant NAME=ADDRESS", err=True)


def _row(participant: ParticipantStatus) -> tuple[str, ...]:
    state, detail = "up" if participant.reachable else "unreachable", ""
    if participant.paused:
        state = "paused" if participant.reachable else "paused, unreachable"
        detail = f"since {local_time(participant.audit_time)}"
        detail += f", by {participant.actor}" if participant.actor else ""
        detail += f": {participant.note}" if participant.note else ""
    return (
        participant.name,
        status(state),
        f"{participant.commands_in_flight:,}",
        f"{participant.commands_queued:,}",
        detail,
    )


@remote_command("pause", examples='amends pause payments --note "Database upgrade"')
@click.argument("participant")
@audit_options()
def pause(client: Client, as_json: bool, participant: str, note: str, actor: str) -> None:
    """Stop sending commands to a PARTICIPANT. No attempts are spent, but deadlines keep running."""
    answer = client.pause(participant, note=note, actor=actor)
    if as_json:
        print_json(asdict(answer))
    else:
        say(f"Paused {participant}. Deadlines keep running.")
        say(f"To go on: {command_line('resume', participant)}")


@remote_command("resume", examples='amends resume payments --note "The upgrade is done"')
@click.argument("participant")
@audit_options()
def resume(client: Client, as_json: bool, participant: str, note: str, actor: str) -> None:
    """Send commands to a paused PARTICIPANT again."""
    answer = client.resume(participant, note=note, actor=actor)
    if as_json:
        print_json(asdict(answer))
    else:
        say(f"Resumed {participant}.")
