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
# Where no index serves a whole filter, a call looks at this many rows of each range and no more.
MAX_SCANNED = 10_000
# The same values as the columns', but no index has them.
_unindexed = {name: _t[name].concat("") for name in ("id", "uid", "name")}
_WORD_WITH_DIGIT = re.compile(r"\b[\w-]*\d[\w-]*")

_Condition = sa.ColumnElement[bool]
# Rows, and the key at which the search stopped short of its end, if it did.
_Found = tuple[list[sa.Row[Any]], str]


def list_transactions(log: Log, request: api.ListRequest) -> api.ListResponse:
    """A page can be short, or empty, and still have a next one: see MAX_SCANNED."""
    wanted = request.filter
    _check(wanted)
    if request.page_size < 0:
        raise Rejected(Reason.INVALID_REQUEST, "The page size cannot be negative.")
    size = min(request.page_size or _DEFAULT_PAGE, _MAX_PAGE)
    last = _read_token(request.page_token, wanted) if request.page_token else ""
    rows, edge = (_by_id if wanted.id_prefix else _newest_first)(log, wanted, last, size + 1)
    if len(rows) > size:
        edge = rows[size - 1].id if wanted.id_prefix else rows[size - 1].uid
    return api.ListResponse(
        transactions=map(_summary, rows[:size]),
        next_page_token=_write_token(edge, wanted) if edge else "",
    )


def _newest_first(log: Log, wanted: api.Filter, last: str, limit: int) -> _Found:
    ranges = _ranges(wanted, before=last)
    tests = _tests(wanted) if wanted.stuck or _tests_step(wanted) else []
    edge = max((_edge(log, _t.uid, each) for each in ranges), default="") if tests else ""
    query = _SUMMARY.where(*tests).order_by(_t.uid.desc()).limit(limit)
    near = _ranges(wanted, since=edge, before=last)
    rows = _read_ranges(log, query, near)
    return sorted(rows, key=lambda row: row.uid, reverse=True), edge


def _by_id(log: Log, wanted: api.Filter, last: str, limit: int) -> _Found:
    """Through the ids that have the prefix, unless the rest of the filter leaves fewer rows."""
    prefix = wanted.id_prefix
    # One bound at each end, since SQLite would use either of two.
    onward, end = _t.id > last if last else _t.id >= prefix, _last_with(prefix)
    query = _SUMMARY.where(*_tests(wanted)).limit(limit)
    edge = _edge(log, _t.id, onward & (_t.id <= end)) if len(wanted.ListFields()) > 1 else ""
    ranges = _ranges(wanted)
    if edge and not any(_edge(log, _t.uid, each) for each in ranges):
        query = query.where(_unindexed["id"] > last).order_by(_unindexed["id"])
        return sorted(_read_ranges(log, query, ranges), key=lambda row: row.id), ""
    return list(log.read(query.where(onward, _t.id <= (edge or end)).order_by(_t.id))), edge


def _read_ranges(log: Log, query: sa.Select[Any], ranges: list[_Condition]) -> list[sa.Row[Any]]:
    """Earlier states come first, so one that moves on meanwhile is met twice rather than never."""
    return list({row.id: row for each in ranges for row in log.read(query.where(each))}.values())


def _edge(log: Log, key: sa.Column[str], within: _Condition) -> str:
    """The last key that one call may look at, if the range is that long. It reads only an index."""
    order = key.desc() if key is _t.uid else key.asc()
    rows = log.read(sa.select(key).where(within).order_by(order).offset(MAX_SCANNED - 1).limit(1))
    return rows[0][0] if rows else ""


def summarize_stuck(log: Log, wanted: api.Filter) -> api.SummarizeStuckResponse:
    _check(wanted)
    cause = (_t.participant, _t.action, _t.phase, _t.last_error)
    query = (
        sa.select(*cause, sa.func.count(), sa.func.min(_t.id), sa.func.min(_t.stuck_ms))
        .where(_t.stuck_ms.is_not(None), *_tests(wanted))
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


def _check(wanted: api.Filter) -> None:
    if any(isinstance(value, str) and "\0" in value for _, value in wanted.ListFields()):
        raise Rejected(Reason.INVALID_REQUEST, "A filter cannot hold a NUL character.")
    if wanted.phase not in pb.Phase.values():
        raise Rejected(Reason.INVALID_REQUEST, f"The filter has the unknown phase {wanted.phase}.")


def _tests_step(wanted: api.Filter) -> bool:
    return bool(wanted.participant or wanted.action or wanted.phase or wanted.error_contains)


def _states(wanted: api.Filter) -> list[int]:
    possible = UNFINISHED if wanted.stuck or _tests_step(wanted) else _STATES
    return [state for state in possible if not wanted.states or state in wanted.states]


def _ranges(wanted: api.Filter, since: str = "", before: str = "") -> list[_Condition]:
    """Ranges of an index, each in order of uid, that between them hold every match."""
    bounds = _time_bounds(_t.uid, wanted, since, before)
    if wanted.stuck:
        return [sa.and_(_t.stuck_ms.is_not(None), *bounds)]
    named = [_t.name == wanted.name] if wanted.name else []
    return [sa.and_(_t.state == state, *named, *bounds) for state in _states(wanted)]


def _tests(wanted: api.Filter) -> list[_Condition]:
    """The whole filter, in a form that no index can serve, so that the range chooses the index."""
    exact = {key: getattr(wanted, key) for key in ("name", "participant", "action", "phase")}
    tests = [_unindexed.get(key, _t[key]) == value for key, value in exact.items() if value]
    tests += [(_t.state + 0).in_(_states(wanted)), *_time_bounds(_unindexed["uid"], wanted)]
    if prefix := wanted.id_prefix:
        tests += [_unindexed["id"] >= prefix, _unindexed["id"] <= _last_with(prefix)]
    if wanted.stuck:
        tests.append(sa.func.coalesce(_t.stuck_ms, 0) > 0)
    if wanted.error_contains:
        tests.append(_t.last_error.icontains(wanted.error_contains, autoescape=True))
    return tests


def _time_bounds(
    uid: sa.ColumnElement[str], wanted: api.Filter, since: str = "", before: str = ""
) -> list[_Condition]:
    if wanted.HasField("started_after"):
        since = max(since, uid_floor(milliseconds(wanted.started_after)))
    if wanted.HasField("started_before"):
        floor = uid_floor(milliseconds(wanted.started_before))
        before = min(before or floor, floor)
    return [*([uid >= since] if since else []), *([uid < before] if before else [])]


def _last_with(prefix: str) -> str:
    return prefix + chr(sys.maxunicode) * 255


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
