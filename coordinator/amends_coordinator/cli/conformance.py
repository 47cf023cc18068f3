"""`amends conformance`."""

import shlex
import subprocess
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

import click
from google.protobuf.any_pb2 import Any as AnyMessage
from google.protobuf.message import DecodeError

from amends._shared.limits import MAX_PAYLOAD_BYTES
from amends._shared.security import bearer, is_loopback
from amends._shared.text import one_line
from amends.v1.transaction_pb2 import Payload
from amends_coordinator.cli import remote
from amends_coordinator.cli.terminal import Styled, counted, print_json, say
from amends_coordinator.cli.values import DURATION, parse_json
from amends_coordinator.testing.conformance import (
    CannotCheck,
    Result,
    Role,
    Status,
    Subject,
    check_participant,
)

_FAILED, _NOT_CHECKED, _INTERRUPTED = 1, 2, 130
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_COLOURS = {Status.PASSED: "green", Status.FAILED: "red", Status.SKIPPED: "yellow"}
_STORY_LINES = 24

_EPILOG = """\b
Examples:
  amends conformance 127.0.0.1:50061 wallet.debit --as saga --as tcc \\
    --payload '{"account": "test", "amount": 1}' \\
    --refused-payload '{"account": "test", "amount": 1000000}' \\
    --observe "sqlite3 wallet.db 'select * from accounts'"
  amends conformance 127.0.0.1:50062 orders.create --payload '{"id": "{{id}}"}' --yes --json

A VALUE is the text itself, or @FILE. In JSON, {{id}} becomes text that is unique to each key.

Exit codes: 0 no check failed; 1 a check failed; 2 the checks could not be run.
"""


@click.command("conformance", epilog=_EPILOG)
@click.argument("address")
@click.argument("step", metavar="PARTICIPANT.ACTION")
@click.option("--payload", metavar="VALUE", help="A payload that succeeds, again and again.")
@click.option("--refused-payload", metavar="VALUE", help="A payload that is refused.")
@click.option("--pending-payload", metavar="VALUE", help="A payload that stays pending.")
@click.option("--input", "inputs", metavar="NAME=VALUE", multiple=True, help="An input it uses.")
@click.option(
    "--format",
    "value_format",
    type=click.Choice(["json", "proto", "raw"]),
    default="json",
    show_default=True,
    help="What each VALUE holds. proto is a serialized google.protobuf.Any.",
)
@click.option(
    "--as",
    "roles",
    type=click.Choice([role.value for role in Role]),
    multiple=True,
    default=[role.value for role in Subject.roles],
    show_default=True,
    help="How plans use the action. Repeat it for each use.",
)
@click.option(
    "--observe",
    metavar="COMMAND",
    help="Prints the data that the action changes and its undo restores. Runs without a shell.",
)
@click.option(
    "--race-rounds",
    type=click.IntRange(1, 1000),
    default=Subject.race_rounds,
    show_default=True,
    help="How often each race is run.",
)
@click.option(
    "--timeout",
    type=DURATION,
    default="10s",
    show_default=True,
    help="For one command to get a final answer.",
)
@click.option("--yes", "-y", is_flag=True, help="It is a test instance: do not ask.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
@click.option("--token-file", type=_FILE, help="A file that holds the participant's token.")
@click.option("--tls", is_flag=True, help="Use TLS, with public CAs.")
@click.option("--ca", type=_FILE, help="Use TLS, and trust this CA.")
@click.option("--cert", type=_FILE, help="Your TLS certificate.")
@click.option("--key", type=_FILE, help="The key of --cert.")
@click.option("--insecure", is_flag=True, help="Send the token without TLS, within a service mesh.")
def conformance(
    *,
    address: str,
    step: str,
    payload: str | None,
    refused_payload: str | None,
    pending_payload: str | None,
    inputs: Sequence[str],
    value_format: str,
    roles: Sequence[str],
    observe: str | None,
    race_rounds: int,
    timeout: timedelta,
    yes: bool,
    as_json: bool,
    token_file: Path | None,
    tls: bool,
    ca: Path | None,
    cert: Path | None,
    key: Path | None,
    insecure: bool,
) -> None:
    """Check that a participant, in any language, keeps the contract.

    It sends one action repeated, late, reordered and racing commands, as a coordinator may. The
    action really runs, and some of its effects stay, so use a test instance only.
    """

    def read(option: str, value: str | None) -> Payload | None:
        return None if value is None else _payload(option, value, value_format)

    participant, _, action = step.partition(".")
    try:
        if not (participant and action and step.isprintable()):
            raise ValueError(f"Write the step as PARTICIPANT.ACTION, not {step!r}.")
        if "://" in address and not address.startswith(("dns:", "unix:")):
            raise ValueError(f"Write the address as HOST:PORT, not {address!r}.")
        if not timeout:
            raise ValueError("--timeout must be more than zero.")
        subject = Subject(
            address=address,
            participant=participant,
            action=action,
            payload=read("--payload", payload) or Payload(),
            refused_payload=read("--refused-payload", refused_payload),
            pending_payload=read("--pending-payload", pending_payload),
            inputs=dict(_input(text, value_format) for text in inputs),
            roles=tuple(map(Role, roles)),
            observe=None if observe is None else _observer(observe, timeout),
            race_rounds=race_rounds,
            timeout=timeout,
            token=remote.read_token(token_file) if token_file else None,
            credentials=remote.read_credentials(tls, ca, cert, key),
        )
        _check_token(subject, insecure)
    except (ValueError, OSError) as error:
        raise click.UsageError(str(error)) from None
    _warn(subject, is_confirmed=yes)
    sys.exit(_run(subject, as_json))


def _payload(option: str, value: str, value_format: str) -> Payload:
    try:
        if value.startswith("@"):
            with open(value[1:], "rb") as file:
                content = file.read(MAX_PAYLOAD_BYTES + 1)
        else:
            content = value.encode()
        if len(content) > MAX_PAYLOAD_BYTES:
            raise ValueError("A payload may hold at most 1 MiB.")
        if value_format == "raw":
            return Payload(raw=content)
        if value_format == "proto":
            return Payload(proto=AnyMessage.FromString(content))
        parse_json(content)
        return Payload(json=content.decode("utf-8-sig"))
    except DecodeError:
        raise ValueError(f"{option}: This is not a serialized google.protobuf.Any.") from None
    except (ValueError, OSError) as error:
        raise ValueError(f"{option}: {error}") from None


def _input(text: str, value_format: str) -> tuple[str, Payload]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ValueError(f"Write --input as NAME=VALUE, not {one_line(text, 40)!r}.")
    return name, _payload(f"--input {name}", value, value_format)


def _observer(command: str, timeout: timedelta) -> Callable[[], str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise ValueError(f"--observe: {error}.") from None
    if not words:
        raise ValueError("--observe is empty. Give a command that prints the data.")

    def observe() -> str:
        # The command may hold a database's password, so no message quotes its arguments.
        try:
            process = subprocess.run(
                words,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=timeout.total_seconds(),
            )
        except subprocess.TimeoutExpired:
            raise CannotCheck("The command of --observe did not end within --timeout.") from None
        except OSError as error:
            raise CannotCheck(f"Cannot run the command of --observe: {error}") from None
        if process.returncode:
            raise CannotCheck(
                f"The command of --observe exited with {process.returncode}: "
                f"{one_line(process.stderr.strip())}"
            )
        return process.stdout.strip()

    return observe


def _check_token(subject: Subject, insecure: bool) -> None:
    if not subject.token:
        return
    bearer(subject.token)
    if not (subject.credentials or insecure or is_loopback(subject.address)):
        raise ValueError(
            "The token would leave this machine in clear text. Pass --tls or --ca FILE, "
            "or --insecure where a service mesh encrypts the traffic."
        )


def _warn(subject: Subject, *, is_confirmed: bool) -> None:
    say(
        f"Warning: this really runs {subject.participant}.{subject.action} at {subject.address}, "
        "many times, and some effects are never undone. Use a test instance only.",
        err=True,
    )
    if is_confirmed:
        return
    if not (sys.stdin.isatty() and click.confirm("Is it a test instance?", err=True)):
        say("Nothing was sent. For a test instance, pass --yes.", err=True)
        sys.exit(_NOT_CHECKED)


def _run(subject: Subject, as_json: bool) -> int:
    results: list[Result] = []
    problem, code = "", 0
    try:
        for result in check_participant(subject):
            if not as_json:
                _print_line(result, is_first=not results or results[-1].role != result.role)
            results.append(result)
    except CannotCheck as error:
        problem, code = str(error), _NOT_CHECKED
    except KeyboardInterrupt:
        problem, code = "Interrupted.", _INTERRUPTED
    counts = Counter(result.status for result in results)
    if as_json:
        print_json(
            {
                "ok": not (problem or counts[Status.FAILED]),
                "error": problem or None,
                "effects_observed": subject.observe is not None,
                "counts": {status: counts[status] for status in Status},
                "checks": [asdict(result) for result in results],
            }
        )
    elif results:
        _print_ending(subject, results, counts)
    if problem:
        say(f"Error: {problem}", err=True)
    return _FAILED if counts[Status.FAILED] else code


def _print_line(result: Result, *, is_first: bool) -> None:
    if is_first:
        say(f"As {result.role}:")
    word = Styled(f"{result.status:7}")
    word.colour = _COLOURS[result.status]
    say("  ", word, f"  {result.name}")


def _print_ending(subject: Subject, results: list[Result], counts: Counter[Status]) -> None:
    for result in results:
        if result.status is Status.FAILED:
            _print_failure(result)
    say()
    reasons = Counter(result.detail for result in results if result.status is Status.SKIPPED)
    for reason, number in reasons.items():
        say(f"Skipped {counted(number, 'check')}: {reason}")
    if subject.observe is None:
        say("Only answers were checked. Give --observe to check effects too.")
    say(", ".join(f"{counts[status]} {status}" for status in Status), ".")


def _print_failure(result: Result) -> None:
    say()
    say(f"FAILED as {result.role}: {result.name}")
    if len(result.story) > _STORY_LINES:
        say(f"    ({counted(len(result.story) - _STORY_LINES, 'earlier line')}: see --json)")
    for line in result.story[-_STORY_LINES:]:
        say(f"    {line}")
    for label, text in (("Problem", result.detail), ("Rule", result.rule)):
        for line in textwrap.wrap(f"{label}: {text}", 96, break_on_hyphens=False):
            say(f"  {line}")
