"""A coordinator and all the demo's services, each a process on a free loopback port."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from amends import Client
from amends_demo import shop, travel
from amends_demo.books import sqlite_database
from amends_demo.runner.processes import Processes, is_listening, reserved_port
from amends_demo.shop import card_provider

COORDINATOR = "coordinator"
PARTICIPANTS = (*shop.PARTICIPANTS, *travel.PARTICIPANTS)
SERVICES = (*PARTICIPANTS, card_provider.NAME)
_WEBHOOK = "webhook"


class Stage:
    def __init__(self, folder: Path, processes: Processes) -> None:
        self._ports = {name: reserved_port() for name in (COORDINATOR, *SERVICES, _WEBHOOK)}
        self.folder = folder
        self.processes = processes
        self.databases = {name: sqlite_database(folder, name) for name in SERVICES}
        self.client = Client(self.address(COORDINATOR))

    def address(self, name: str) -> str:
        return f"127.0.0.1:{self._ports[name]}"

    def dashboard_url(self) -> str | None:
        """None without the `dashboard` extra."""
        urls = re.findall(r"Dashboard: (http\S+)", self.processes.log(COORDINATOR))
        return urls[-1] if urls else None

    def start(self) -> None:
        shop.reset(self.databases)
        travel.reset(self.databases)
        shared = [
            f"--folder={self.folder}",
            f"--coordinator={self.address(COORDINATOR)}",
            f"--provider-port={self._ports[card_provider.NAME]}",
            f"--webhook-port={self._ports[_WEBHOOK]}",
        ]
        for name in SERVICES:
            arguments = [name, f"--port={self._ports[name]}", *shared]
            self.processes.start(name, "amends_demo.service", arguments)
        for name in SERVICES:
            self._wait_for(name)
        self.start_coordinator()

    def start_coordinator(self) -> None:
        """Its log is a SQLite file in the folder, where a later start finds it."""
        arguments = ["serve", f"--listen={self.address(COORDINATOR)}"]
        arguments += [f"--participant={name}={self.address(name)}" for name in PARTICIPANTS]
        self.processes.start(COORDINATOR, "amends_coordinator", arguments)
        self._wait_for(COORDINATOR)

    def close(self) -> None:
        self.client.close()
        # The coordinator goes first, so that it does not see its participants vanish.
        self.processes.stop(COORDINATOR)
        for database in self.databases.values():
            database.dispose()

    def _wait_for(self, name: str) -> None:
        self.processes.wait_until(partial(is_listening, self._ports[name]), f"{name} to start")


@contextmanager
def running_stage(folder: Path, trace_url: str | None) -> Iterator[Stage]:
    environment = _child_environment() | ({"AMENDS_TRACE_URL": trace_url} if trace_url else {})
    with ExitStack() as stack:
        stage = Stage(folder, stack.enter_context(Processes(folder, environment)))
        stack.callback(stage.close)
        stage.start()
        yield stage


def _child_environment() -> dict[str, str]:
    """Without the user's own settings, which could point the demo at a real database."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith("AMENDS_") and name != "OTEL_SERVICE_NAME"
    }
