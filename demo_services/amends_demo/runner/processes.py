"""Child processes that never outlive this one."""

import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar

T = TypeVar("T")

# Only ends a wait that is lost, so it allows for a slow and busy machine.
PATIENCE_SECONDS = 120
_STOP_SECONDS = 20
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# Leads the children's process group. Its input closes when this process ends, even by SIGKILL.
_WATCHDOG = "import os, signal, sys; sys.stdin.read(); os.killpg(0, signal.SIGKILL)"


class DemoFailed(Exception):
    pass


class Interrupted(BaseException):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


@contextmanager
def signals_interrupt() -> Iterator[None]:
    """The first stop signal raises Interrupted. Later ones are ignored, to let clean-up finish."""

    def interrupt(signal_number: int, _frame: object) -> None:
        for each in _STOP_SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        raise Interrupted(signal_number)

    previous = {each: signal.signal(each, interrupt) for each in _STOP_SIGNALS}
    try:
        yield
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)


def reserved_port() -> int:
    """A free port that stays free while a slow process starts.

    A connection that has just closed keeps the system from handing its port to anyone else for
    a while, yet a server that asks for the port by number still gets it.
    """
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        listener.accept()[0].close()
        return int(listener.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Processes:
    """Named Python processes, each with a log file in the folder."""

    def __init__(self, folder: Path, environment: Mapping[str, str]) -> None:
        self._folder = folder
        self._environment = environment
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-c", _WATCHDOG],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.stop(*self._running)
        finally:
            self._watchdog.communicate()
            for process in self._running.values():
                process.wait()

    def start(self, name: str, module: str, arguments: Sequence[str]) -> None:
        with (self._folder / f"{name}.log").open("ab") as log:
            self._running[name] = subprocess.Popen(
                [sys.executable, "-m", module, *arguments],
                cwd=self._folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._watchdog.pid,
            )

    def pid(self, name: str) -> int:
        return self._running[name].pid

    def log(self, name: str) -> str:
        return (self._folder / f"{name}.log").read_text(errors="replace")

    def kill(self, name: str) -> None:
        process = self._running.pop(name)
        process.kill()
        process.wait()

    def stop(self, *names: str) -> None:
        """Ask politely, so that each can export its last spans."""
        running = [name for name in names if name in self._running]
        for name in running:
            self._running[name].terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        for name in running:
            with suppress(subprocess.TimeoutExpired):
                self._running[name].wait(deadline - time.monotonic())
            self.kill(name)

    @contextmanager
    def frozen(self, name: str) -> Iterator[None]:
        self._running[name].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._running[name].send_signal(signal.SIGCONT)

    def check(self) -> None:
        """Raise if a process has died by itself."""
        for name, process in self._running.items():
            if (code := process.poll()) is not None:
                ending = self.log(name)[-2000:]
                raise DemoFailed(f"{name} exited with code {code}. Its log ends:\n{ending}")

    def wait_until(self, condition: Callable[[], T | None], what: str) -> T:
        """The first true value of `condition()`."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (value := condition()):
            self.check()
            if time.monotonic() > deadline:
                raise DemoFailed(f"Gave up waiting for {what} after {PATIENCE_SECONDS} s.")
            time.sleep(0.02)
        return value
