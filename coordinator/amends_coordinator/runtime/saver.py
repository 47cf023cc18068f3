"""Takes one batch of saves to the log, and never blocks the event loop."""

from collections.abc import Sequence

from sqlalchemy.exc import SQLAlchemyError

from amends_coordinator.core.records import Save
from amends_coordinator.runtime.threads import LogUnavailable, Threads
from amends_coordinator.store.backend import Line
from amends_coordinator.store.log import Log


class Saver:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._threads = Threads("save", log.backend.lanes)
        self._idle: list[Line] = []

    async def write(self, saves: Sequence[Save], token: int) -> set[str]:
        """`Log.write`. Raises `LogUnavailable` where the outcome is unknown."""
        log = self._log
        if (open_line := log.backend.open_line) is None:
            return await self._threads.run(log.write, saves, token)
        line = self._idle.pop() if self._idle else await self._threads.run(open_line)
        try:
            written = await line.compare_and_set(saves, token)
        except BaseException as error:
            line.close()
            if isinstance(error, SQLAlchemyError):
                raise LogUnavailable(error) from None
            raise
        self._idle.append(line)
        return set() if written == len(saves) else await self._threads.run(log.losers, saves, token)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        self._threads.close()
