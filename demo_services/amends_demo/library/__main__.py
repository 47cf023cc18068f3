"""Lends five books in each style, and compares what is left: `python -m amends_demo.library`."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
from opentelemetry import trace

from amends import configure_tracing
from amends_demo.books import Databases
from amends_demo.library import running, tables
from amends_demo.library.work import loan_failing_at
from amends_demo.runner.processes import (
    DemoFailed,
    Interrupted,
    Processes,
    is_listening,
    reserved_port,
    signals_interrupt,
)

_tracer = trace.get_tracer(__name__)

STYLES = ("orchestrated", "choreographed")
_LOANS = {
    "all is well": loan_failing_at(None, "loan-0"),
    "no copy is left": loan_failing_at(1, "loan-1"),
    "the fee is not covered": loan_failing_at(2, "loan-2"),
    "the member has too many": loan_failing_at(3, "loan-3"),
    "the notice cannot be sent": loan_failing_at(4, "loan-4"),
}


@click.command()
@click.argument("style", type=click.Choice(STYLES), required=False)
def main(style: str | None) -> None:
    """Run the library's loans in one STYLE, or in both and compare the data.

    The choreographed style needs the nats extra and the program nats-server.
    """
    configure_tracing("library")
    try:
        with signals_interrupt(), tempfile.TemporaryDirectory(prefix="amends-library-") as folder:
            results = [_play(each, Path(folder)) for each in ([style] if style else STYLES)]
    except DemoFailed as error:
        raise click.ClickException(str(error)) from None
    except Interrupted as stop:
        raise SystemExit(128 + stop.signal_number) from None
    if style is None:
        if results[0] != results[1]:
            raise click.ClickException(f"The two styles left different data: {results}")
        click.echo("Both styles left the same data in all five databases.")


def _play(style: str, folder: Path) -> dict[str, object]:
    # The user's settings are for a coordinator of their own.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("AMENDS_")}
    services = _orchestrated if style == "orchestrated" else _choreographed
    with ExitStack() as stack:
        processes = stack.enter_context(Processes(folder, environment))
        databases = stack.enter_context(running.new_databases(folder / style))
        request_loan = stack.enter_context(services(databases, processes, folder))
        for loan in _LOANS.values():
            attributes = {"library.style": style, "library.loan": loan.id}
            with _tracer.start_as_current_span("request loan", attributes=attributes):
                request_loan(loan)
        desk = databases["desk"]
        processes.wait_until(lambda: "requested" not in tables.statuses(desk).values(), "the loans")

        statuses = tables.statuses(desk)
        journals = [tables.entries({name: database}) for name, database in databases.items()]
        click.secho(style.capitalize(), bold=True)
        for story, loan in _LOANS.items():
            done = ", ".join(" and ".join(each[loan.id]) for each in journals if loan.id in each)
            click.echo(f"  {story:<26} {statuses[loan.id]}: {done or 'nothing was done'}")
        return tables.contents(databases)


@contextmanager
def _orchestrated(
    databases: Databases, processes: Processes, folder: Path
) -> Iterator[running.RequestLoan]:
    port = reserved_port()
    addresses = {name: f"127.0.0.1:{reserved_port()}" for name in databases}
    arguments = ["serve", f"--listen=127.0.0.1:{port}", "--database=sqlite:///coordinator.db"]
    arguments += [f"--participant={name}={address}" for name, address in addresses.items()]
    processes.start("coordinator", "amends_coordinator", arguments)
    processes.wait_until(lambda: is_listening(port), "the coordinator")
    with running.with_coordinator(databases, f"127.0.0.1:{port}", addresses) as request_loan:
        yield request_loan


@contextmanager
def _choreographed(
    databases: Databases, processes: Processes, folder: Path
) -> Iterator[running.RequestLoan]:
    try:
        from amends.events.nats import Nats
    except ModuleNotFoundError as error:
        raise DemoFailed(str(error)) from None
    # Debian puts it in /usr/sbin, which is not on every user's path.
    program = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")
    if program is None:
        raise DemoFailed("The choreographed style needs nats-server. Install it on your PATH.")
    port = reserved_port()
    command = [program, "-a", "127.0.0.1", "-p", str(port), "-js", "-sd", str(folder)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            processes.wait_until(
                lambda: is_listening(port) or server.poll() is not None, "nats-server"
            )
            if server.poll() is not None:
                raise DemoFailed(f"nats-server exited with code {server.returncode}.")
            with running.with_broker(databases, Nats(f"nats://127.0.0.1:{port}")) as request_loan:
                yield request_loan
        finally:
            server.kill()


if __name__ == "__main__":
    main()
