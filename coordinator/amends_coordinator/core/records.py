"""A transaction as the log holds it: saving one, reading one, and taking one over."""

from functools import lru_cache
from typing import NamedTuple

from google.protobuf.message import DecodeError

from amends._shared.payloads import payload_bytes
from amends._shared.text import one_line
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core.errors import Rejected
from amends_coordinator.core.graph import Graph
from amends_coordinator.core.machine import EXECUTING, SETTLED_BY, Transaction, view_fragment
from amends_coordinator.core.policy import Policy
from amends_coordinator.core.record_pb2 import Journal, SavedActivity, Snapshot
from amends_coordinator.core.stages import WORK, Stage
from amends_coordinator.core.steps import Activity
from amends_coordinator.core.timers import next_tick_ms, tick
from amends_coordinator.core.times import NEVER

# Each save writes the row's tail again. A longer one moves to a part, which is written once.
_MAX_TAIL_BYTES = 4096
# A held transaction is looked for after this long, and taken over if its holder has died.
_ORPHAN_CHECK_MS = 1000
# What reading a record raises if something else has written to it.
DAMAGED = (DecodeError, LookupError, ValueError, Rejected)
_SAVED_FIELDS = (
    "due_ms",
    "failures",
    "waits",
    "reason",
    "last_error",
    "stuck_ms",
    "outage_ms",
)


class Row(NamedTuple):
    """The first fields change with each save; the store relies on this order."""

    version: int
    # The node that drives it. None for one that is parked or finished.
    holder: str | None
    state: int
    # When a node should load it, unless a living one holds it.
    due_ms: int | None
    # Load it as soon as this participant is usable.
    blocked_on: str | None
    stuck_ms: int | None
    finished_ms: int | None
    # The step that holds it up, for lists.
    step: str
    participant: str
    action: str
    phase: int
    last_error: str
    snapshot: bytes
    tail: bytes
    part_count: int

    id: str
    uid: str
    name: str
    mode: int
    started_ms: int


class Save(NamedTuple):
    """To be written only if the log holds the version before it, or for version 1, no such id."""

    row: Row
    # Part number `row.part_count - 1`, if this save adds one.
    part: bytes | None
    began_ms: int


class Record(NamedTuple):
    row: Row
    # All parts, then the tail.
    journal: bytes


def begin_save(tx: Transaction, holder: str | None, now: int) -> Save:
    """Only one save may be under way. With no holder it parks the transaction."""
    tail = tx.tail + b"".join(tx.unsaved)
    part = None
    if len(tail) > _MAX_TAIL_BYTES:
        part, tail = tail, b""
        tx.part_count += 1
    tx.tail = tail
    tx.unsaved.clear()
    tx.saving, tx.dirty = True, False

    # Protobuf reads a concatenation as one message.
    snapshot = _plain_snapshot(tx.stage, tx.open, tx.restored, now, tx.last_expiry_ms)
    waiting = []
    shown = None
    for activity in tx.active.values():
        if activity.reason:
            waiting.append(_saved_activity(activity))
        if shown is None or _trouble(activity) > _trouble(shown):
            shown = activity
    if waiting or tx.failure:
        snapshot += Snapshot(failure=tx.failure, activities=waiting).SerializeToString()

    due_ms, blocked_on = None, None
    if tx.finished_ms:
        holder = None
    elif holder:
        due_ms = now + _ORPHAN_CHECK_MS
    else:
        due_ms, blocked_on = _parking(tx, now)
    row = Row(
        tx.version + 1,
        holder,
        tx.work.state,
        due_ms,
        blocked_on,
        (shown and shown.stuck_ms) or None,
        tx.finished_ms or None,
        *_summary(tx, shown),
        snapshot,
        tail,
        tx.part_count,
        tx.id,
        tx.uid,
        tx.name,
        tx.mode,
        tx.started_ms,
    )
    return Save(row, part, now)


def saved(tx: Transaction, save: Save) -> None:
    """The save is durable. After one that lost its compare-and-set, discard the transaction."""
    tx.saving = False
    tx.version = save.row.version
    # Parking gives up the right to send, so the next command must wait for another save.
    tx.confirmed_ms = save.began_ms if save.row.holder else 0


def read(record: Record, policy: Policy) -> Transaction:
    """The transaction as it was saved. It sends nothing before `take_over`."""
    row = record.row
    journal, snapshot = Journal.FromString(record.journal), Snapshot.FromString(row.snapshot)
    tx = Transaction(row.id, row.uid, journal, row.started_ms, policy, Graph.of(journal.plan))
    steps = tx.graph.add(journal.plan.steps, journal.plan.ByteSize(), None)
    for event in journal.history:
        tx.events.append(view_fragment(event))
        if event.kind in SETTLED_BY:
            tx.graph.by_name[event.step].state = SETTLED_BY[event.kind]
        elif event.kind == pb.EVENT_KIND_RESTORED:
            for step in steps:
                step.state = pb.STEP_STATE_NOT_STARTED
    for answer in journal.answers:
        step = steps[answer.step]
        step.done, step.output_bytes = answer.done, payload_bytes(answer.done.output)
    tx.output_bytes = sum(step.output_bytes for step in steps)
    for index in journal.to_undo:
        steps[index].may_have_run = True

    tx.stage = Stage(snapshot.stage)
    tx.work = WORK[tx.stage]
    tx.open, tx.restored = snapshot.open, snapshot.restored
    tx.failure = snapshot.failure if snapshot.HasField("failure") else None
    tx.finished_ms = row.finished_ms or 0
    tx.last_expiry_ms = snapshot.last_expiry_ms
    for entry in snapshot.activities:
        _read_activity(tx, entry)
    tx.open_stage(snapshot.saved_ms)

    tx.version = tx.gate = row.version
    tx.tail, tx.part_count = row.tail, row.part_count
    tx.dirty = False
    return tx


def take_over(record: Record, policy: Policy, now: int) -> Transaction:
    """Load an unfinished transaction to drive it. Its first save is the takeover (C5)."""
    tx = read(record, policy)
    if tx.work.state == pb.STATE_RUNNING:
        # C3. Progress is saved lazily, and the last holder may even be sending still.
        for step in tx.graph.steps:
            step.may_have_run = step.state != pb.STEP_STATE_SKIPPED
    if record.row.holder:
        timeouts = (step.timeout_ms or policy.step_timeout_ms for step in tx.graph.steps)
        # C8. Its commands expire by its own clock, which may be ahead of this one.
        saved_ms = max(now, Snapshot.FromString(record.row.snapshot).saved_ms)
        latest_ms = saved_ms + policy.grace_ms + max(timeouts, default=0)
        tx.last_expiry_ms = max(tx.last_expiry_ms, latest_ms)
    for activity in tx.active.values():
        if activity.is_blocked:
            tx.hasten(activity)
    tx.require_save()
    tick(tx, now)
    return tx


def leftovers(snapshot: bytes, journal: bytes) -> tuple[list[str], int]:
    """For clean-up: each step's participant, and when the last command expires."""
    participants = [step.participant for step in Journal.FromString(journal).plan.steps]
    return participants, Snapshot.FromString(snapshot).last_expiry_ms


def _trouble(activity: Activity) -> tuple[bool, bool]:
    return activity.stuck_ms > 0, bool(activity.last_error)


def _summary(tx: Transaction, shown: Activity | None) -> tuple[str, str, str, int, str]:
    if shown:
        step = shown.step
        return step.name, step.participant, step.action, shown.phase, shown.last_error
    if failure := tx.failure:
        words = (failure.step, failure.code, failure.reason)
        return "", "", "", 0, one_line(": ".join(filter(None, words)))
    if tx.restored and tx.stage is EXECUTING:
        return "", "", "", 0, "Restored from a backup: an operator must commit or abort it."
    return "", "", "", 0, ""


def _parking(tx: Transaction, now: int) -> tuple[int | None, str | None]:
    if tx.ready or tx.in_flight:
        return now, None
    due_ms = next_tick_ms(tx)
    blockers = sorted({a.step.participant for a in tx.active.values() if a.is_blocked})
    if len(blockers) > 1:
        # The row can wait for only one participant, so the others are tried by the clock.
        due_ms = min(due_ms, now + tx.policy.retries.max_backoff_ms)
    return due_ms if due_ms < NEVER else None, blockers[0] if blockers else None


@lru_cache(maxsize=256)
def _plain_snapshot(stage: Stage, is_open: bool, restored: bool, now: int, expiry_ms: int) -> bytes:
    """The saves of a batch mostly share it."""
    return Snapshot(
        stage=stage, open=is_open, restored=restored, saved_ms=now, last_expiry_ms=expiry_ms
    ).SerializeToString()


def _saved_activity(activity: Activity) -> SavedActivity:
    entry = SavedActivity()
    entry.step, entry.phase, entry.since_ms = activity.step.index, activity.phase, activity.since_ms
    for field in _SAVED_FIELDS:
        setattr(entry, field, getattr(activity, field))
    if activity.progress is not None:
        entry.progress.CopyFrom(activity.progress)
    if activity.verdict:
        entry.verdict.CopyFrom(activity.verdict)
    return entry


def _read_activity(tx: Transaction, entry: SavedActivity) -> None:
    activity = Activity(tx.graph.steps[entry.step], entry.phase, entry.since_ms)
    for field in _SAVED_FIELDS:
        setattr(activity, field, getattr(entry, field))
    activity.progress = entry.progress if entry.HasField("progress") else None
    activity.verdict = entry.verdict if entry.HasField("verdict") else None
    tx.active[entry.step] = activity
    if activity.due_ms:
        tx.wait(activity, activity.due_ms)
    else:
        tx.ready.append(activity)
