"""The real coordinator and the test's own participants in one process, with time to skip."""

import asyncio
import tempfile
import threading
from collections.abc import Coroutine
from contextlib import AbstractContextManager, ExitStack
from datetime import timedelta
from typing import Any, Literal, Self

from opentelemetry.trace import TracerProvider

from amends._shared.text import suggest
from amends.client import Client
from amends.participant import Participant, Phase
from amends.testing._replica import action_named, copy_for_test, refusing
from amends.v1 import participant_pb2 as wire
from amends_coordinator.api.server import Server
from amends_coordinator.runtime.node import Node, wall_clock
from amends_coordinator.settings import Settings
from amends_coordinator.store.log import Log
from amends_coordinator.testing.participants import Participants, by_name

_ANY_PORT = "127.0.0.1:0"
_SETTLE = timedelta(seconds=30)
# So that skipping time never cleans up a transaction that the test still wants to read.
_RETENTION = timedelta(days=3650)
# A node looks for the transactions of a dead one after this long.
_TAKEOVER_MS = 1000


class EmbeddedCoordinator:
    """Serves on loopback until `close()`. `settings` are those of `amends.toml`.

    The log is a temporary SQLite file, unless `database=` names another.
    """

    def __init__(
        self,
        participants: Participants,
        *,
        tracer_provider: TracerProvider | None = None,
        **settings: Any,
    ) -> None:
        for key in settings.keys() - Settings.model_fields.keys():
            raise TypeError(f"There is no setting {key!r}. {suggest(key, Settings.model_fields)}")
        # Each exception that a handler raised, oldest first.
        self.errors: list[BaseException] = []
        self.crashes = 0
        self._tracer_provider = tracer_provider
        self._ahead_ms = 0
        self._crash_points: list[tuple[str, str, Phase]] = []
        self._lock = threading.Lock()
        self._twins: dict[str, Participant] = {}
        self._restarting = asyncio.Lock()
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="amends-"))
            self._loop = self._start_loop(stack)
            addresses = {
                name: self._serve(participant, stack)
                for name, participant in by_name(participants).items()
            }
            defaults: dict[str, Any] = {
                "listen": _ANY_PORT,
                "database": f"sqlite:///{folder}/amends.db",
                "retention": _RETENTION,
            }
            self._settings = Settings(**{**defaults, **settings, "participants": addresses})
            self._log = stack.enter_context(Log(self._settings.database.get_secret_value()))
            self._call(self._start())
            stack.callback(lambda: self._call(self._close()))
            self.address = self._server.address
            self._settings = self._settings.model_copy(update={"listen": self.address})
            self.client = stack.enter_context(Client(self.address))
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.cancel_crashes()
        self._stack.close()

    def settle(self, timeout: timedelta = _SETTLE) -> None:
        """Return once all that is due has run and is saved, so that `client.get` shows it."""
        self._call(self._settle(timeout.total_seconds()))

    def skip(self, span: timedelta) -> None:
        """Move the clock on in one leap, and run what is then due.

        That is the clock of the coordinator and of the SDK. `time.time()` does not move.
        """
        if not isinstance(span, timedelta) or span < timedelta(0):
            raise ValueError("skip() takes a timedelta that is not negative.")
        # A command that was under way during the leap would expire.
        self.settle()
        with self._lock:
            self._ahead_ms += span // timedelta(milliseconds=1)
        self.settle()

    def refusing(
        self, action: str, *, code: str = "refused_by_test"
    ) -> AbstractContextManager[None]:
        """For `with`: "participant.action" refuses each new step, in place of its handler."""
        return refusing(*self._find(action), code)

    def crash(self) -> None:
        """Lose all that the coordinator has not saved, and start a new one on the same log."""
        self._call(self._crash())

    def crash_after(
        self, action: str, phase: Literal["execute", "confirm", "compensate"] = "execute"
    ) -> None:
        """Crash once: when that handler has next run, and before the coordinator hears of it."""
        twin, name = self._find(action)
        if Phase(phase) not in twin.actions[name].handlers:
            raise ValueError(f"The action {action!r} has no {phase} handler to crash after.")
        with self._lock:
            self._crash_points.append((twin.name, name, Phase(phase)))

    def cancel_crashes(self) -> None:
        """Drop what `crash_after` asked for and has not happened."""
        with self._lock:
            self._crash_points.clear()

    def _find(self, action: str) -> tuple[Participant, str]:
        participant, _, name = action.partition(".")
        if participant not in self._twins:
            raise ValueError(
                f'Write "participant.action". There is no participant {participant!r}. '
                f"{suggest(participant, self._twins)}"
            )
        twin = self._twins[participant]
        return twin, action_named(twin, name).name

    def _now_ms(self) -> int:
        return wall_clock() + self._ahead_ms

    def _serve(self, participant: Participant, stack: ExitStack) -> str:
        twin = self._twins[participant.name] = copy_for_test(
            participant,
            None,
            clock=lambda: self._now_ms() / 1000,
            after_handler=self._after_handler,
            on_error=self.errors.append,
        )
        return stack.enter_context(twin.start(_ANY_PORT)).address

    def _after_handler(self, phase: Phase, command: wire.Command) -> None:
        point = (command.participant, command.action, phase)
        with self._lock:
            if point not in self._crash_points:
                return
            self._crash_points.remove(point)
        self.crash()

    @staticmethod
    def _start_loop(stack: ExitStack) -> asyncio.AbstractEventLoop:
        # Windows' default loop cannot watch PostgreSQL's socket.
        loop = asyncio.SelectorEventLoop()
        stack.callback(loop.close)
        thread = threading.Thread(target=loop.run_forever, name="amends-embedded", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        return loop

    def _call(self, work: Coroutine[Any, Any, None]) -> None:
        if self._loop.is_closed():
            work.close()
            raise RuntimeError("This embedded coordinator is closed. Make a new one.")
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self) -> None:
        self._node = Node(
            self._settings, self._log, clock=self._now_ms, tracer_provider=self._tracer_provider
        )
        try:
            self._server = Server(self._node)
            await self._node.start()
        except Exception:
            await self._node.stop()
            raise
        await self._server.start()

    async def _stop(self) -> None:
        await self._node.stop()
        await self._server.stop()

    async def _close(self) -> None:
        async with self._restarting:
            await self._stop()
        # The tasks of calls that the server has just ended.
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=1)

    async def _crash(self) -> None:
        async with self._restarting:
            # A node that has crashed waits for no answer and hands nothing over.
            self._node.tasks.crashed.set()
            await self._stop()
            with self._lock:
                self._ahead_ms += _TAKEOVER_MS
                self.crashes += 1
            await self._start()

    async def _settle(self, seconds: float) -> None:
        end = self._loop.time() + seconds
        while True:
            async with self._restarting:
                node = self._node
                if node.tasks.crashed.is_set():
                    raise RuntimeError("The coordinator had an internal error. Its log tells more.")
                await node.make_round()
                # Twice, since a transaction that is being parked shows only in the next sweep.
                was_idle = _save_or_idle(node)
                await node.sweeper.sweep()
                if _save_or_idle(node) and was_idle:
                    return
            if self._loop.time() > end:
                raise TimeoutError(
                    f"The coordinator is still busy after {seconds:g} s. "
                    "A handler may be blocked, or something keeps starting transactions."
                )
            await asyncio.sleep(0.001)


def _save_or_idle(node: Node) -> bool:
    """Save progress now instead of lazily, and say whether nothing is under way."""
    is_idle = True
    for hold in node.driver.holds.values():
        tx = hold.tx
        if tx.dirty and not (tx.in_flight or tx.saving or hold.is_queued):
            node.driver.writer.enqueue(hold)
        if tx.ready or tx.in_flight or tx.saving or hold.is_queued:
            is_idle = False
    return is_idle
