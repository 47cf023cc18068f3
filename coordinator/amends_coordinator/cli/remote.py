"""What every command that calls a coordinator shares: its options, the client and the errors."""

import getpass
import inspect
import io
import os
import ssl
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import click
import grpc

from amends._shared.security import is_loopback
from amends.client import AmendsError, Client, NotAllowed
from amends_coordinator.cli.exits import Exit, exit_for_error
from amends_coordinator.cli.terminal import print_json, say

Function = TypeVar("Function", bound=Callable[..., Any])

# Somebody is waiting at the terminal, so an outage is reported sooner than in a service.
_RETRY_FOR = timedelta(seconds=10)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _connection_option(flag: str, variable: str, help: str, **more: Any) -> click.Option:
    return click.Option([flag], envvar=variable, show_envvar=True, help=help, **more)


_SHARED_OPTIONS = [
    click.Option(["--json", "as_json"], is_flag=True, help="Print JSON, for scripts."),
    _connection_option(
        "--coordinator",
        "AMENDS_COORDINATOR",
        "The coordinator; or several nodes, with commas between.",
        metavar="HOST:PORT",
        default="127.0.0.1:7400",
        show_default=True,
    ),
    _connection_option(
        "--token-file",
        "AMENDS_TOKEN_FILE",
        "A file that holds your token. Or set AMENDS_TOKEN to the token itself.",
        type=_FILE,
    ),
    _connection_option("--tls", "AMENDS_CLIENT_TLS", "Use TLS, with public CAs.", is_flag=True),
    _connection_option("--ca", "AMENDS_CLIENT_CA", "Use TLS, and trust this CA.", type=_FILE),
    _connection_option("--cert", "AMENDS_CLIENT_CERT", "Your TLS certificate.", type=_FILE),
    _connection_option("--key", "AMENDS_CLIENT_KEY", "The key of --cert.", type=_FILE),
    _connection_option(
        "--insecure",
        "AMENDS_CLIENT_INSECURE",
        "Send the token without TLS, where a service mesh encrypts.",
        is_flag=True,
    ),
]


def remote_command(name: str, *, examples: str) -> Callable[[Callable[..., Any]], click.Command]:
    """The function gets `client` and `as_json` before its own parameters, and may return an
    `Exit`."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        lines = inspect.cleandoc(examples).splitlines()
        epilog = "\n".join(["\b", "Examples:", *(f"  {line}" for line in lines)])
        command = click.command(name, epilog=epilog)(function)
        command.params += _SHARED_OPTIONS
        command.callback = lambda **arguments: sys.exit(_invoke(function, **arguments))
        return command

    return decorate


def _invoke(
    function: Callable[..., Exit | None],
    /,
    *,
    as_json: bool,
    coordinator: str,
    token_file: Path | None,
    tls: bool,
    ca: Path | None,
    cert: Path | None,
    key: Path | None,
    insecure: bool,
    **arguments: object,
) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        client = _client(
            coordinator, read_token(token_file), read_credentials(tls, ca, cert, key), insecure
        )
    except (ValueError, OSError) as error:
        raise click.UsageError(str(error)) from None
    try:
        with client:
            return int(function(client, as_json, **arguments) or Exit.OK)
    except (AmendsError, ValueError, KeyboardInterrupt) as error:
        _report(error, as_json)
        return int(exit_for_error(error))


def _client(
    addresses: str, token: str, credentials: grpc.ChannelCredentials | None, insecure: bool
) -> Client:
    client = Client(
        addresses, token=token, credentials=credentials, insecure=True, retry_for=_RETRY_FOR
    )
    # The client's own check would name its arguments, not these options.
    if token and not (credentials or insecure or all(map(is_loopback, client.addresses))):
        raise ValueError(
            "The token would leave this machine in clear text. Pass --tls or --ca FILE, "
            "or --insecure where a service mesh encrypts the traffic."
        )
    return client


def read_token(file: Path | None) -> str:
    if file is None:
        return os.environ.get("AMENDS_TOKEN", "").strip()
    if token := file.read_text("utf-8-sig", errors="replace").strip():
        return token
    raise ValueError(f"The token file {str(file)!r} is empty.")


def read_credentials(
    tls: bool, ca: Path | None, cert: Path | None, key: Path | None
) -> grpc.ChannelCredentials | None:
    if (cert is None) != (key is None):
        raise ValueError("Pass --cert and --key together.")
    if not (tls or ca or cert):
        return None
    authority, secret, chain = (file.read_bytes() if file else None for file in (ca, key, cert))
    # gRPC reports a bad file only as a failure to connect.
    for option, content in (("--ca", authority), ("--cert", chain)):
        if content is not None and ssl.PEM_HEADER.encode() not in content:
            raise ValueError(f"{option} takes a PEM file, which begins with {ssl.PEM_HEADER}.")
    return grpc.ssl_channel_credentials(authority, secret, chain)


def _report(error: BaseException, as_json: bool) -> None:
    message = " ".join([str(error), *getattr(error, "__notes__", ())]).strip()
    if isinstance(error, KeyboardInterrupt):
        message = f"Interrupted. What the coordinator has accepted goes on. {message}".strip()
    elif isinstance(error, NotAllowed):
        message += " Give a token with --token-file or AMENDS_TOKEN."
    elif isinstance(error, UnicodeError):
        message = "An argument is not valid UTF-8."
    if as_json:
        reason = getattr(error, "reason", "")
        problem = {"type": type(error).__name__, "reason": reason, "message": message}
        print_json({"error": problem}, one_line=True, err=True)
    else:
        say(f"Error: {message}", err=True)


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        # A container may run under a uid that has no name.
        return ""


def audit_options(*, note_required: bool = False) -> Callable[[Function], Function]:
    note = click.option(
        "--note",
        "-m",
        help="Why, for the history.",
        **({"required": True} if note_required else {"default": ""}),
    )
    actor = click.option(
        "--actor",
        envvar="AMENDS_ACTOR",
        show_envvar=True,
        default=_login_name,
        help="Who, for the history. By default your login name.",
    )
    return lambda function: note(actor(function))
