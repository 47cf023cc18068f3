"""How much is unfinished, across all nodes. The cost does not grow with finished transactions."""

from typing import NamedTuple

import sqlalchemy as sa

from amends_coordinator.store.listing import UNFINISHED
from amends_coordinator.store.log import Log
from amends_coordinator.store.tables import transactions

_t = transactions.c
_IN_STATE = _t.state == sa.bindparam("state")
_COUNT = sa.select(sa.func.count()).where(_IN_STATE)
_OLDEST = sa.select(_t.started_ms, _t.id).where(_IN_STATE).order_by(_t.uid).limit(1)
_STUCK = sa.select(sa.func.count()).where(_t.stuck_ms.is_not(None))


class Census(NamedTuple):
    by_state: dict[int, int]
    stuck: int
    # The start and the id of the oldest unfinished transaction.
    oldest: tuple[int, str] | None


def take_census(log: Log) -> Census:
    by_state: dict[int, int] = {state: log.read(_COUNT, state=state)[0][0] for state in UNFINISHED}
    firsts = [row for state in UNFINISHED for row in log.read(_OLDEST, state=state)]
    oldest = min(((row.started_ms, row.id) for row in firsts), default=None)
    return Census(by_state, count_stuck(log), oldest)


def count_stuck(log: Log) -> int:
    count: int = log.read(_STUCK)[0][0]
    return count
