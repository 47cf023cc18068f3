"""Marks the undecided transactions of a log that came from a backup."""

import random

import sqlalchemy as sa

from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core import records
from amends_coordinator.core.policy import Policy
from amends_coordinator.core.requests import mark_restored
from amends_coordinator.store.errors import LogError, cause
from amends_coordinator.store.log import Log
from amends_coordinator.store.tables import nodes, transactions

_t = transactions.c
_PER_BATCH = 500


def mark_all_restored(log: Log, policy: Policy, now: int) -> tuple[int, int]:
    """Count those that will be driven forward, and the open ones. Safe to run again."""
    try:
        if log.read(sa.select(nodes.c.id).where(nodes.c.lease_ms > log.backend.clock)):
            raise LogError("A node is running on this log. Stop every node first.")
        marked: list[bool] = []
        running = sa.select(_t.id, _t.uid).where(_t.state == pb.STATE_RUNNING).order_by(_t.uid)
        last = ""
        while page := log.read(running.where(_t.uid > last).limit(_PER_BATCH)):
            last, ids = page[-1].uid, {row.id for row in page}
            while ids:
                found = log.load(ids)
                ids -= found.keys()
                marked += _mark(log, list(filter(None, found.values())), policy, now)
    except sa.exc.SQLAlchemyError as error:
        raise LogError(f"The log failed: {cause(error)}. Run this again.") from None
    return marked.count(False), marked.count(True)


def _mark(log: Log, found: list[records.Record], policy: Policy, now: int) -> list[bool]:
    undecided = [records.read(record, policy) for record in found]
    marked = [tx for tx in undecided if mark_restored(tx, now)]
    saves = [records.begin_save(tx, None, now) for tx in marked]
    if saves and log.write(saves, random.getrandbits(63)):
        raise LogError("A node is running on this log. Stop every node, and run this again.")
    return [tx.open for tx in marked]
