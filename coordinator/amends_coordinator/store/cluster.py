"""What nodes share besides transactions: who is alive, and which participants are paused."""

from typing import NamedTuple

import sqlalchemy as sa

from amends_coordinator.store.log import Log
from amends_coordinator.store.tables import nodes, pauses

_FORGET_NODES_AFTER_MS = 3_600_000


class Pause(NamedTuple):
    participant: str
    paused: bool
    actor: str
    note: str
    changed_ms: int


def renew_lease(log: Log, node: str, lease_ms: int) -> list[str]:
    """Give the living nodes, oldest first."""
    if not log.backend.is_shared:
        return [node]
    clock = log.backend.clock
    upsert = log.backend.insert(nodes).values(id=node, lease_ms=clock + lease_ms)
    log.change(
        upsert.on_conflict_do_update(index_elements=["id"], set_={"lease_ms": clock + lease_ms})
    )
    return sorted(row.id for row in log.read(sa.select(nodes.c.id).where(nodes.c.lease_ms > clock)))


def leave(log: Log, node: str) -> None:
    long_dead = nodes.c.lease_ms < log.backend.clock - _FORGET_NODES_AFTER_MS
    log.change(sa.delete(nodes).where((nodes.c.id == node) | long_dead))


def read_pauses(log: Log) -> dict[str, Pause]:
    return {row.participant: Pause._make(row) for row in log.read(sa.select(pauses))}


def write_pause(log: Log, pause: Pause) -> None:
    upsert = log.backend.insert(pauses).values(pause._asdict())
    log.change(upsert.on_conflict_do_update(index_elements=["participant"], set_=pause._asdict()))
