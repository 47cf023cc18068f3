"""Child processes, and what they cost."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "amends"
HOST = "127.0.0.1"
# Settings from the shell would change what is measured, or send telemetry elsewhere.
_FOREIGN_SETTINGS = ("AMENDS_", "OTEL_", "DBOS_", "RESTATE_", "GRANIAN_", "PYTHONDONTWRITEBYTECODE")


class BenchmarkError(Exception):
    """A run gave no figure that can be trusted."""


def child_environment() -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN_SETTINGS)}
    return {**inherited, "PYTHONPATH": str(ROOT), "PYTHONPYCACHEPREFIX": str(CACHE / "bytecode")}


class Process:
    """A program in a process group of its own, which `kill` ends with all its workers."""

    def __init__(
        self, command: Sequence[object], log: Path, env: Mapping[str, str], *, talks: bool = False
    ) -> None:
        self.log = log
        with log.open("ab") as output:
            self._popen = subprocess.Popen(
                [str(part) for part in command],
                cwd=log.parent,
                env={**child_environment(), **env},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if talks else output,
                stderr=output,
                text=True,
                start_new_session=True,
            )
        self.pid = self._popen.pid

    def send(self, line: str) -> None:
        self.check()
        print(line, file=self._popen.stdin, flush=True)

    def receive(self) -> str:
        line: str = self._popen.stdout.readline() if self._popen.stdout else ""
        if not line:
            raise self._stopped()
        return line

    def check(self) -> None:
        if self._popen.poll() is not None:
            raise self._stopped()

    def wait_for_port(self, port: int) -> None:
        def is_listening() -> bool:
            self.check()
            with socket.socket() as probe:
                return probe.connect_ex((HOST, port)) == 0

        wait_until(is_listening, f"{self.log.stem} to listen")

    def abandon(self, reason: str) -> None:
        """End the process from another thread, so that `receive` raises with the reason."""
        with self.log.open("a") as log:
            print(reason, file=log)
        self._popen.kill()

    def kill(self) -> None:
        if self._popen.returncode is None:
            os.killpg(self.pid, signal.SIGKILL)
        self._popen.__exit__(None, None, None)

    def _stopped(self) -> BenchmarkError:
        ending = self.log.read_text(errors="replace")[-3000:]
        return BenchmarkError(f"The {self.log.stem} process stopped:\n{ending}")


def wait_until(
    condition: Callable[[], object], what: str, *, seconds: float = 60, pause: float = 0.02
) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise BenchmarkError(f"Gave up waiting for {what} after {seconds:g} s.")
        time.sleep(pause)


_given_ports: set[int] = set()


def free_port() -> int:
    """Never the same one twice, since a server may be slow to bind the port that it was given."""
    while True:
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            port: int = probe.getsockname()[1]
        if port not in _given_ports:
            _given_ports.add(port)
            return port


def _over_family(pid: int, measure: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for member in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess, OSError):
                total += measure(member)
    return total


def cpu_seconds(pid: int) -> float:
    """User and system time of a process and its descendants, ended ones included."""

    def measure(member: psutil.Process) -> float:
        times = member.cpu_times()
        # Linux's clock for that process, as from clock_getcpuclockid. /proc counts only in 10 ms.
        own = time.clock_gettime(~member.pid << 3 | 2)
        return own + times.children_user + times.children_system

    return _over_family(pid, measure)


def resident_bytes(pid: int) -> float:
    return _over_family(pid, lambda member: member.memory_info().rss)


def machine_cpu_seconds() -> float:
    times = psutil.cpu_times()
    return float(sum(times) - times.idle - getattr(times, "iowait", 0))
