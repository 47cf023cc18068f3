"""Lists and summaries for operators. They read columns only, never a journal."""

import re
import sys
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Any

import sqlalchemy as sa

from amends.v1 import coordinator_pb2 as api
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core.errors import Reason, Rejected
from amends_coordinator.core.times import milliseconds, timestamp
from amends_coordinator.core.uids import uid_floor
from amends_coordinator.store.log import Log
from amends_coordinator.store.tables import transactions

_t = transactions.c
UNFINISHED = (pb.STATE_RUNNING, pb.STATE_COMMITTING, pb.STATE_ABORTING)
_STATES = (*UNFINISHED, pb.STATE_COMMITTED, pb.STATE_ABORTED)
_SHOWN = ("id", "name", "mode", "state", "step", "participant", "action", "phase", "last_error")
_SUMMARY = sa.select(
    *(_t[name] for name in (*_SHOWN, "uid", "stuck_ms", "started_ms", "finished_ms"))
)
_DEFAULT_PAGE, _MAX_PAGE, _MAX_GROUPS = 50, 1000, 100
_WORD_WITH_DIGIT = re.compile(r"\b[\w-]*\d[\w-]*")


def list_transactions(log: Log, request: api.ListRequest) -> api.ListResponse:
    wanted = request.filter
    if request.page_size < 0:
        raise Rejected(Reason.INVALID_REQUEST, "The page size cannot be negative.")
    size = min(request.page_size or _DEFAULT_PAGE, _MAX_PAGE)
    query = _SUMMARY.where(*_conditions(wanted)).limit(size + 1)
    last = _read_token(request.page_token, wanted) if request.page_token else None
    if wanted.id_prefix:
        query = query.where(_is_in_states(wanted), _t.id > (last or "")).order_by(_t.id)
        rows = list(log.read(query))
    else:
        query = query.order_by(_t.uid.desc())
        if last:
            query = query.where(_t.uid < last)
        # Each state is one range of an index, already in order.
        ranges = [_t.state == state for state in _states(wanted)]
        if wanted.stuck:
            ranges = [_is_in_states(wanted)]
        rows = [row for each in ranges for row in log.read(query.where(each))]
        rows.sort(key=lambda row: row.uid, reverse=True)
    response = api.ListResponse(transactions=map(_summary, rows[:size]))
    if len(rows) > size:
        edge = rows[size - 1]
        response.next_page_token = _write_token(edge.id if wanted.id_prefix else edge.uid, wanted)
    return response


def summarize_stuck(log: Log, wanted: api.Filter) -> api.SummarizeStuckResponse:
    cause = (_t.participant, _t.action, _t.phase, _t.last_error)
    query = (
        sa.select(*cause, sa.func.count(), sa.func.min(_t.id), sa.func.min(_t.stuck_ms))
        .where(_t.stuck_ms.is_not(None), _is_in_states(wanted), *_conditions(wanted))
        .group_by(*cause)
    )
    groups: dict[tuple[str, str, int, str], api.StuckGroup] = {}
    rows: list[Any] = sorted(log.read(query), key=lambda row: row[-1])
    for participant, action, phase, error, count, example, since_ms in rows:
        key = (participant, action, phase, error_pattern(error))
        if key not in groups:
            groups[key] = api.StuckGroup(
                participant=participant,
                action=action,
                phase=phase,
                last_error=error,
                example_id=example,
                stuck_time=timestamp(since_ms),
            )
        groups[key].count += count
    largest = sorted(groups.values(), key=lambda group: -group.count)
    total = sum(group.count for group in largest)
    return api.SummarizeStuckResponse(groups=largest[:_MAX_GROUPS], total=total)


def error_pattern(error: str) -> str:
    """The same for errors that differ only in numbers and ids."""
    return _WORD_WITH_DIGIT.sub("#", error)


def _states(wanted: api.Filter) -> list[int]:
    tests_step = wanted.participant or wanted.action or wanted.phase or wanted.error_contains
    possible = UNFINISHED if tests_step or wanted.stuck else _STATES
    return [state for state in possible if not wanted.states or state in wanted.states]


def _is_in_states(wanted: api.Filter) -> sa.ColumnElement[bool]:
    # The sum keeps the planner from choosing the index by state over a narrower one.
    return (_t.state + 0).in_(_states(wanted))


def _conditions(wanted: api.Filter) -> list[sa.ColumnElement[bool]]:
    exact = {field: getattr(wanted, field) for field in ("name", "participant", "action")}
    if any("\0" in text for text in (*exact.values(), wanted.id_prefix, wanted.error_contains)):
        raise Rejected(Reason.INVALID_REQUEST, "A filter cannot hold a NUL character.")
    if wanted.phase not in pb.Phase.values():
        raise Rejected(Reason.INVALID_REQUEST, f"The filter has the unknown phase {wanted.phase}.")
    conditions = [_t[field] == value for field, value in exact.items() if value]
    if wanted.phase:
        conditions.append(_t.phase == wanted.phase)
    if prefix := wanted.id_prefix:
        conditions.append(_t.id.between(prefix, prefix + chr(sys.maxunicode) * 255))
    if wanted.HasField("started_after"):
        conditions.append(_t.uid >= uid_floor(milliseconds(wanted.started_after)))
    if wanted.HasField("started_before"):
        conditions.append(_t.uid < uid_floor(milliseconds(wanted.started_before)))
    if wanted.stuck:
        conditions.append(_t.stuck_ms.is_not(None))
    if wanted.error_contains:
        conditions.append(_t.last_error.icontains(wanted.error_contains, autoescape=True))
    return conditions


def _summary(row: sa.Row[Any]) -> api.TransactionSummary:
    return api.TransactionSummary(
        **dict(zip(_SHOWN, row, strict=False)),
        stuck=row.stuck_ms is not None,
        start_time=timestamp(row.started_ms),
        finish_time=timestamp(row.finished_ms) if row.finished_ms else None,
    )


def _seal(last: bytes, wanted: api.Filter) -> bytes:
    return zlib.crc32(wanted.SerializeToString(deterministic=True) + last).to_bytes(4)


def _write_token(last: str, wanted: api.Filter) -> str:
    return urlsafe_b64encode(_seal(last.encode(), wanted) + last.encode()).decode()


def _read_token(token: str, wanted: api.Filter) -> str:
    try:
        data = urlsafe_b64decode(token)
        if data[:4] == _seal(data[4:], wanted) and b"\0" not in data[4:]:
            return data[4:].decode()
    except ValueError:
        pass
    raise Rejected(
        Reason.INVALID_REQUEST, "The page token does not come from a list with this filter."
    )
