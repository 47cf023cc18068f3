"""A service's version file: for each saga, the latest event of each kind that it knows of.

Every event carries its publisher's file, and so names the events that came before it. Naming them,
in place of counting them, lets an inbox wait for just the types that it handles.
"""

import hashlib
from collections.abc import Mapping
from datetime import timedelta

from sqlalchemy import Connection, bindparam, select

from amends.events._event import format_latest, parse_latest
from amends.events._ids import made_ms, now_ms
from amends.events._queue import insert_or_lock
from amends.events._tables import FILES, version_files

_THIS = (
    version_files.c.service == bindparam("this_service"),
    version_files.c.id == bindparam("this_id"),
)
_READ = select(version_files.c.latest).where(*_THIS).with_for_update()
_WRITE = version_files.update().where(*_THIS)
_CLAIM = {kind: insert_or_lock(version_files, kind) for kind in ("mysql", "postgresql", "sqlite")}


class VersionFiles:
    def __init__(self, service: str, retention: timedelta) -> None:
        self._service = service
        self._retention_ms = retention // timedelta(milliseconds=1)

    def lock(self, connection: Connection, kind: str, saga: str) -> dict[str, str]:
        """Read a saga's file. Its other events wait until this transaction ends."""
        key = _key(saga)
        empty = {"service": self._service, "id": key, "lane": FILES, "latest": ""}
        connection.execute(_CLAIM[kind], {**empty, "due_ms": now_ms() + self._retention_ms})
        found = connection.execute(_READ, {"this_service": self._service, "this_id": key})
        return parse_latest(found.scalar_one())

    def write(self, connection: Connection, saga: str, *parts: Mapping[str, str]) -> None:
        """Store the latest of each kind among the parts."""
        latest: dict[str, str] = {}
        for part in parts:
            latest |= {kind: id for kind, id in part.items() if id > latest.get(kind, "")}
        connection.execute(
            _WRITE,
            {
                "this_service": self._service,
                "this_id": _key(saga),
                "latest": format_latest(latest),
                "due_ms": self.forget_ms(max(latest.values())),
            },
        )

    def is_too_old(self, id: str) -> bool:
        """Whether the record that this event was applied may have been deleted."""
        return made_ms(id) < now_ms() - self._retention_ms

    def forget_ms(self, id: str) -> int:
        """When that record may go: once the event is too old, even by a clock that lags."""
        return max(made_ms(id), now_ms()) + self._retention_ms * 11 // 10


def _key(saga: str) -> str:
    # A digest, since MySQL compares text as if it had no spaces at the end.
    return hashlib.sha256(saga.encode()).hexdigest()[:32]
