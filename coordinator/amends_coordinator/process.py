"""The coordinator as a process: its event loop, signals, and settings that change as it runs."""

import asyncio
import gc
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Any

from amends._shared.exporting import configure_tracing
from amends_coordinator.api.server import Server
from amends_coordinator.dashboard import dashboard
from amends_coordinator.monitoring.logs import Narrator, configure_logging
from amends_coordinator.monitoring.monitors import SERVICE_NAME, monitoring
from amends_coordinator.monitoring.tally import Tally
from amends_coordinator.runtime.node import Node
from amends_coordinator.runtime.threads import LogUnavailable
from amends_coordinator.settings import Settings, SettingsError, load_settings
from amends_coordinator.store.errors import LogError
from amends_coordinator.store.log import Log

if sys.platform == "win32":
    # Its default loop cannot watch PostgreSQL's socket.
    from asyncio import SelectorEventLoop as new_event_loop
else:
    from uvloop import new_event_loop

logger = logging.getLogger("amends")

_RELOAD_SECONDS = 1.0
_RELOADED = {"participants", "operator_names"} | {
    f"{role}_token{suffix}" for role in ("caller", "operator") for suffix in ("", "_file")
}


def run(file: Path | None, options: dict[str, Any]) -> None:
    settings = load_settings(file, options)
    configure_logging(settings.log_level, settings.log_format)
    with Log(settings.database.get_secret_value()) as log:
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            is_clean = runner.run(_serve(settings, log, file, options))
        if not is_clean:
            logger.error("Stopped without handing over. The log has all that was acknowledged.")
            # A thread may be waiting on the database, and a normal exit would wait for it.
            os._exit(1)


async def _serve(settings: Settings, log: Log, file: Path | None, options: dict[str, Any]) -> bool:
    try:
        provider = configure_tracing(SERVICE_NAME)
    except ValueError as error:
        raise SettingsError(str(error)) from None
    tally = Tally()
    listener = Narrator(tally) if logger.isEnabledFor(logging.DEBUG) else tally
    node = Node(settings, log, tracer_provider=provider, listener=listener)
    server = Server(node)
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
    # After the API's port, so that a second coordinator is told of that one.
    with monitoring(node, server.access, tally), dashboard(node, server, tally):
        try:
            await node.start()
        except LogUnavailable as error:
            raise LogError(str(error)) from None
        await server.start()
        node.tasks.repeat(_RELOAD_SECONDS, _Reloader(node, server, file, options).check)
        _tune_collector()
        logger.info(
            "Listening on %s, with the log in %s. Participants: %s.",
            server.address,
            log.location,
            ", ".join(settings.participants) or "none yet; add one with --participant NAME=ADDRESS",
        )
        endings = [asyncio.create_task(event.wait()) for event in (stop, node.tasks.crashed)]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        is_clean = await node.stop()
        await server.stop()
    logger.info("Stopped.")
    return is_clean


def _tune_collector() -> None:
    """Transactions make no cycles, so frequent collections would only add pauses."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)


class _Reloader:
    def __init__(
        self, node: Node, server: Server, file: Path | None, options: dict[str, Any]
    ) -> None:
        self._node = node
        self._server = server
        self._file = file
        self._options = options
        self._settings = node.settings
        self._stamps = self._read_stamps()

    async def check(self) -> None:
        stamps = self._read_stamps()
        if stamps == self._stamps:
            return
        self._stamps = stamps
        try:
            settings = load_settings(self._file, self._options)
            self._node.set_participants(settings)
            self._server.access.reload(settings)
        except (SettingsError, OSError, ValueError) as error:
            logger.error("The settings changed, but the old ones stay: %s", error)
            return
        self._settings = settings
        logger.info("Read the settings again. Participants: %s.", ", ".join(settings.participants))
        running = dict(self._node.settings)
        if late := [
            key for key, value in settings if value != running[key] and key not in _RELOADED
        ]:
            logger.warning("These take effect at the next start: %s.", ", ".join(late))

    def _read_stamps(self) -> list[int]:
        settings = self._settings
        files = [self._file, settings.caller_token_file, settings.operator_token_file]
        files += [participant.token_file for participant in settings.participants.values()]
        return [_changed_ns(file) for file in files if file]


def _changed_ns(file: Path) -> int:
    try:
        return file.stat().st_mtime_ns
    except OSError:
        return 0
