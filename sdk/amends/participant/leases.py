"""Renews the leases of the external attempts that this process is running."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from amends.participant.errors import describe
from amends.participant.handling import Handling

_log = logging.getLogger("amends.participant")


class Leases:
    def __init__(self, handling: Handling) -> None:
        self._handling = handling
        self._seconds = handling.settings.lease.total_seconds()
        self._lock = threading.Lock()
        self._held: set[tuple[str, str]] = set()
        self._is_renewing = False

    def until_ms(self) -> int:
        return self._handling.settings.now_ms() + int(self._seconds * 1000)

    @contextmanager
    def renewed(self, key: str, attempt: str) -> Iterator[None]:
        with self._lock:
            self._held.add((key, attempt))
            if not self._is_renewing:
                threading.Thread(target=self._keep, name="amends-leases", daemon=True).start()
                self._is_renewing = True
        try:
            yield
        finally:
            with self._lock:
                self._held.discard((key, attempt))

    def _keep(self) -> None:
        scheduler = self._handling.scheduler
        while not scheduler.closing.wait(self._seconds / 4):
            with self._lock:
                held = sorted(self._held)
                if not held:
                    self._is_renewing = False
                    return
            try:
                scheduler.start(partial(self._handling.retrying, self._renew, held)).result()
            except Exception as error:
                _log.warning("Could not renew %d leases: %s", len(held), describe(error).message)

    def _renew(self, held: list[tuple[str, str]]) -> None:
        scope = self._handling.database.transaction()
        with scope as connection:
            for key, attempt in held:
                self._handling.store.renew(connection, key, attempt, self.until_ms())
            scope.commit()
