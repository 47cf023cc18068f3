"""Drives the transactions that this node holds: saves first, then commands and answers."""

import asyncio
from collections.abc import Callable

from amends_coordinator.core import records, timers
from amends_coordinator.core.commands import take_attempts
from amends_coordinator.core.machine import Transaction
from amends_coordinator.core.policy import Policy
from amends_coordinator.runtime.holds import Hold
from amends_coordinator.runtime.links import Link, Surroundings
from amends_coordinator.runtime.listener import Listener
from amends_coordinator.runtime.tasks import Tasks
from amends_coordinator.runtime.tracing import Tracing
from amends_coordinator.runtime.turns import pass_turn
from amends_coordinator.runtime.waiters import Waiter, Waiters
from amends_coordinator.runtime.writer import Write, Writer
from amends_coordinator.store.log import Log

# C2. Together these put progress in the log within about 200 ms.
ROUND_SECONDS = 0.05
_LAZY_SAVE_MS = 145
# One that only awaits answers is looked at this often, so a slow participant's queue costs little.
_FULL_ROUND_MS = 250
# A transaction with nothing to do for this long goes back to the log (C7).
_PARK_MS = 1000
# About what a step takes in memory, besides its payload.
_STEP_BYTES = 1024


class Driver:
    def __init__(
        self,
        node_id: str,
        log: Log,
        policy: Policy,
        clock: Callable[[], int],
        tasks: Tasks,
        tracing: Tracing,
        listener: Listener,
    ) -> None:
        self.node_id = node_id
        self.policy = policy
        self.clock = clock
        self.tracing = tracing
        self.listener = listener
        self.holds: dict[str, Hold] = {}
        self._lively: dict[Hold, None] = {}
        self._full_round_ms = 0
        self.held_bytes = 0
        self.finished_count = 0
        self.waiters = Waiters()
        self.links: dict[str, Link] = {}
        self.writer = Writer(
            log, tasks, listener, self._begin_writes, self._end_writes, self._patience_ms
        )
        # Called for each waiter whose transaction was lost before it saw its change saved.
        self.look_up: Callable[[Waiter], None] = lambda _: None
        self.is_sending = True
        self._around = Surroundings(clock, tasks, tracing, listener, self.holds, self.drive)
        self._loop = asyncio.get_running_loop()

    def link(self, participant: str) -> Link:
        if participant not in self.links:
            self.links[participant] = Link(participant, self._around)
        return self.links[participant]

    def hold(self, tx: Transaction, now: int) -> Hold:
        hold = self.holds[tx.id] = Hold(tx, now)
        self._weigh(hold)
        return hold

    def take_over(self, record: records.Record, now: int) -> Hold:
        hold = self.hold(records.take_over(record, self.policy, now), now)
        hold.saved_stuck_ms = record.row.stuck_ms or 0
        self.tracing.begin_stretch(hold)
        return hold

    def apply(self, hold: Hold, waiter: Waiter, now: int) -> None:
        """The save is needed even if nothing changes: it proves that this copy is current."""
        timers.tick(hold.tx, now)
        waiter.apply(hold.tx, now)
        hold.tx.require_save()
        hold.touched_ms = now
        if hold.is_queued:
            hold.is_parking = False

    def drive(self, hold: Hold, now: int) -> None:
        """Do what the transaction now calls for. Called after anything that changes it."""
        if not hold.is_live:
            return
        self._lively[hold] = None
        tx = hold.tx
        if self.is_sending and not hold.is_parking:
            while tx.ready and (attempts := take_attempts(tx, now)):
                for attempt in attempts:
                    name = attempt.activity.step.participant
                    (self.links.get(name) or self.link(name)).send(hold, attempt, now)
            if tx.timers:
                self._set_timer(hold, now)
        if not (tx.saving or hold.is_queued) and (
            tx.needs_save or (tx.dirty and self.waiters.urgent_count and self._is_awaited(tx))
        ):
            self.writer.enqueue(hold)
        if hold.followers and tx.finished_ms and (follower := pass_turn(hold)):
            self.drive(follower, now)

    def make_round(self) -> None:
        """Deadlines, lazy saves and parking, for all at once: a timer each would cost more."""
        now = self.clock()
        # By distance, since a clock can be set back.
        if is_full := abs(now - self._full_round_ms) >= _FULL_ROUND_MS:
            self._full_round_ms = now
        for hold in list(self.holds.values() if is_full else self._lively):
            tx = hold.tx
            if hold.is_parking:
                continue
            if tx.timers or now >= tx.deadline_ms:
                timers.tick(tx, now)
                self.drive(hold, now)
            if tx.saving or hold.is_queued:
                continue
            if not tx.in_flight and self._can_park(hold, now):
                self.park(hold)
            elif tx.dirty and not hold.dirty_ms:
                hold.dirty_ms = now
            elif (tx.dirty and now - hold.dirty_ms >= _LAZY_SAVE_MS) or (
                # So that a command can leave its queue at any moment.
                tx.in_flight and now - tx.confirmed_ms > self.policy.fresh_ms // 2
            ):
                self.writer.enqueue(hold)
            elif tx.in_flight and not (tx.dirty or tx.timers):
                self._lively.pop(hold, None)

    def hold_back(self, is_held: bool) -> None:
        """While held, saves and commands stay in their queues."""
        (self.writer.may_write.clear if is_held else self.writer.may_write.set)()
        for link in self.links.values():
            link.hold_back(is_held)

    def park(self, hold: Hold) -> None:
        hold.is_parking = True
        if not hold.is_queued:
            self.writer.enqueue(hold)

    def lose(self, hold: Hold) -> None:
        """Another node has saved it, or its id was taken. Nothing unsaved here counts."""
        self.release(hold)
        for waiter in list(self.waiters.by_id.get(hold.tx.id, ())):
            self.look_up(waiter)

    def release(self, hold: Hold) -> None:
        hold.is_live, hold.followers = False, None
        del self.holds[hold.tx.id]
        self._lively.pop(hold, None)
        self.held_bytes -= hold.size_bytes
        if hold.timer:
            hold.timer.cancel()
        if hold.span:
            self.tracing.end_stretch(hold)
        for activity in hold.tx.active.values():
            self.link(activity.step.participant).blocked.pop(hold, None)

    def _is_awaited(self, tx: Transaction) -> bool:
        for waiter in self.waiters.by_id.get(tx.id, ()):
            if waiter.is_urgent and waiter.until(tx):
                return True
        return False

    def _patience_ms(self, hold: Hold) -> int:
        steps = hold.tx.graph.steps
        return self.link(steps[0].participant).patience_ms if steps else 0

    def _can_park(self, hold: Hold, now: int) -> bool:
        tx = hold.tx
        expects_caller = tx.open and now - hold.touched_ms < _PARK_MS
        return not (tx.ready or expects_caller) and timers.next_tick_ms(tx) - now > _PARK_MS

    def _set_timer(self, hold: Hold, now: int) -> None:
        due_ms = timers.next_tick_ms(hold.tx)
        if due_ms - now > _PARK_MS or (hold.timer and hold.timer_ms <= due_ms):
            return
        if hold.timer:
            hold.timer.cancel()
        hold.timer_ms = due_ms
        hold.timer = self._loop.call_later(max(due_ms - now, 1) / 1000, self._on_timer, hold)

    def _on_timer(self, hold: Hold) -> None:
        hold.timer = None
        if not hold.is_parking:
            now = self.clock()
            timers.tick(hold.tx, now)
            self.drive(hold, now)

    def _weigh(self, hold: Hold) -> None:
        graph = hold.tx.graph
        size = graph.size_bytes + hold.tx.output_bytes + _STEP_BYTES * len(graph.steps)
        self.held_bytes += size - hold.size_bytes
        hold.size_bytes = size

    def _begin_writes(self, holds: list[Hold]) -> list[Write]:
        now, writes = self.clock(), []
        for hold in holds:
            hold.is_queued, hold.dirty_ms = False, 0
            if hold.is_live:
                tx = hold.tx
                save = records.begin_save(tx, None if hold.is_parking else self.node_id, now)
                writes.append(Write(hold, save, self.waiters.results_for(tx)))
        return writes

    def _end_writes(self, writes: list[Write], lost: set[str]) -> None:
        now = self.clock()
        for hold, save, results in writes:
            tx, row = hold.tx, save.row
            if row.id in lost:
                self.lose(hold)
                continue
            records.saved(tx, save)
            self._report(hold, row)
            # A call that came while it was being parked takes it up again.
            is_over = row.finished_ms or (row.holder is None and not tx.dirty)
            if is_over:
                self.release(hold)
            for waiter, result in results:
                self.waiters.observe(waiter, row.version, result)
            if not is_over:
                hold.is_parking = False
                self._weigh(hold)
                self.drive(hold, now)
            elif row.id in self.waiters.by_id:
                for waiter in list(self.waiters.by_id[row.id]):
                    if waiter.seen_version < row.version:
                        self.look_up(waiter)

    def _report(self, hold: Hold, row: records.Row) -> None:
        if row.version == 1:
            self.listener.started(hold.tx)
        if row.finished_ms:
            self.finished_count += 1
            self.listener.finished(hold.tx)
        elif row.stuck_ms and row.stuck_ms != hold.saved_stuck_ms:
            hold.saved_stuck_ms = row.stuck_ms
            self.listener.became_stuck(hold.tx)
