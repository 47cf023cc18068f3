"""Takes calls: admits starts, and brings each waiter together with its transaction."""

import itertools
import random
from collections.abc import Collection
from functools import cache

from amends.v1 import coordinator_pb2 as api
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core import checks, records, requests
from amends_coordinator.core.errors import Reason, Rejected
from amends_coordinator.core.machine import Transaction
from amends_coordinator.core.uids import make_uid
from amends_coordinator.runtime.driver import Driver
from amends_coordinator.runtime.links import FULL_QUEUE
from amends_coordinator.runtime.tasks import Tasks
from amends_coordinator.runtime.threads import LogUnavailable, Threads
from amends_coordinator.runtime.waiters import Waiter, at_once
from amends_coordinator.store.log import Log

_MAX_WAITERS = 100_000
_LOOKUPS_PER_READ = 500
# A held transaction that has not been saved for this long may have been taken by another node.
_DOUBT_AFTER_MS = 1000


class Desk:
    def __init__(self, driver: Driver, log: Log, tasks: Tasks, threads: Threads) -> None:
        self.participants: Collection[str] = ()
        self.max_active = self.max_active_bytes = 0
        self.is_open = True
        self.is_flooded = False
        self.refusals = 0
        self._driver = driver
        self._waiters = driver.waiters
        self._log = log
        self._tasks = tasks
        self._threads = threads
        self._sequence = itertools.count()
        self._wanted: dict[str, list[Waiter]] = {}
        self._is_reading = False
        self._doubted_ms = 0
        driver.look_up = self._route

    def shed(self, request: api.StartRequest) -> Rejected | None:
        """Ask before `start`. In a flood most are refused, so that must cost next to nothing."""
        driver = self._driver
        if request.id in driver.holds or not self.is_open or driver.writer.outage:
            return None
        if len(driver.holds) >= self.max_active or driver.held_bytes >= self.max_active_bytes:
            return self._refuse(_FULL)
        # In a flood the saves are held back, and each is a command to come.
        room = FULL_QUEUE - driver.writer.backlog if self.is_flooded else FULL_QUEUE
        if room <= 0:
            return self._refuse(_FLOODED)
        for name, link in driver.links.items():
            if len(link.queue) >= room and any(s.participant == name for s in request.plan.steps):
                return self._refuse(_FLOODED if self.is_flooded else _not_keeping_up(name))
        return None

    def start(self, waiter: Waiter, plan: pb.Plan, traceparent: str, tracestate: str) -> None:
        """Saves without looking first: a repeat is rare, and loses its insert."""
        driver = self._driver
        self._check_open(changes=True)
        waiter.plan = plan
        if waiter.id in driver.holds:
            self.submit(waiter)
            return
        now = driver.clock()
        uid = waiter.uid = make_uid(now, next(self._sequence), random.getrandbits(64))
        tx = requests.start(waiter.id, uid, plan, self.participants, driver.policy, now)
        hold = driver.hold(tx, now)
        driver.tracing.begin_transaction(hold, traceparent, tracestate)
        self._waiters.add(waiter)
        driver.writer.enqueue(hold)

    def submit(self, waiter: Waiter) -> None:
        self._check_open(changes=waiter.change is not None)
        checks.check_id(waiter.id)
        self._waiters.add(waiter)
        self._route(waiter)

    def close(self) -> None:
        self.is_open = False
        for waiter in self._waiters.all():
            self._waiters.answer(waiter, stopping())

    def make_round(self) -> None:
        """End the waits that are over, and those that a broken log cannot serve."""
        now, outage = self._driver.clock(), self._driver.writer.outage
        for waiter in self._waiters.all():
            if outage and (waiter.change or not waiter.seen_version):
                self._waiters.answer(waiter, outage)
            elif now >= waiter.expiry_ms and waiter.seen_version and waiter.until is not at_once:
                waiter.until = at_once
                self._want(waiter)

    async def poll(self) -> None:
        """Find saves that a waiter has not seen: another node's, or one that raced its read."""
        driver, now = self._driver, self._driver.clock()
        # By distance, since a clock can be set back.
        if doubts_held := abs(now - self._doubted_ms) >= _DOUBT_AFTER_MS:
            self._doubted_ms = now
        doubted = [
            transaction_id
            for transaction_id in self._waiters.by_id
            if not (hold := driver.holds.get(transaction_id))
            or (doubts_held and now - hold.tx.confirmed_ms > _DOUBT_AFTER_MS)
        ]
        if not doubted:
            return
        for transaction_id, version in (
            await self._threads.run(self._log.versions, doubted)
        ).items():
            hold = driver.holds.get(transaction_id)
            if hold and version > hold.tx.version and not hold.tx.saving:
                driver.lose(hold)
                continue
            for waiter in self._waiters.by_id.get(transaction_id, ()):
                if 0 < waiter.seen_version < version:
                    self._want(waiter)

    def _check_open(self, *, changes: bool) -> None:
        if not self.is_open:
            raise stopping()
        if changes and (outage := self._driver.writer.outage):
            raise Rejected(outage.reason, str(outage))
        if self._waiters.count >= _MAX_WAITERS:
            raise self._refuse(_overload("The coordinator has as many waiting calls as it may."))

    def _refuse(self, refusal: Rejected) -> Rejected:
        self.refusals += 1
        self._driver.listener.refused_start()
        return refusal

    def _route(self, waiter: Waiter) -> None:
        driver = self._driver
        hold = driver.holds.get(waiter.id)
        if hold and waiter.change:
            now = driver.clock()
            driver.apply(hold, waiter, now)
            driver.drive(hold, now)
        elif not (hold and hold.is_queued):
            self._want(waiter)
        # Otherwise a save is about to begin, and will show it the transaction.

    def _want(self, waiter: Waiter) -> None:
        self._wanted.setdefault(waiter.id, []).append(waiter)
        if not self._is_reading:
            self._is_reading = True
            self._tasks.spawn(self._read_wanted())

    async def _read_wanted(self) -> None:
        while self._wanted:
            ids = list(itertools.islice(self._wanted, _LOOKUPS_PER_READ))
            asked = {transaction_id: self._wanted.pop(transaction_id) for transaction_id in ids}
            try:
                found = await self._threads.run(self._log.load, ids)
            except LogUnavailable as outage:
                for waiter in itertools.chain(*asked.values()):
                    self._waiters.answer(waiter, outage)
                continue
            for transaction_id, waiters in asked.items():
                if transaction_id not in found:
                    self._wanted.setdefault(transaction_id, []).extend(waiters)
                    continue
                try:
                    self._show(found[transaction_id], [w for w in waiters if not w.is_done])
                except records.DAMAGED:
                    problem = f"The record of transaction {transaction_id!r} is damaged in the log."
                    for waiter in waiters:
                        self._waiters.answer(waiter, Rejected(Reason.LOG_UNAVAILABLE, problem))
        self._is_reading = False

    def _show(self, record: records.Record | None, waiters: list[Waiter]) -> None:
        driver, now = self._driver, self._driver.clock()
        saved: Transaction | None = None
        for waiter in waiters:
            hold = driver.holds.get(waiter.id)
            if record and waiter.change and not (hold or record.row.finished_ms):
                hold = driver.take_over(record, now)
            if hold and (waiter.change or not record):
                driver.apply(hold, waiter, now)
                driver.drive(hold, now)
            elif record:
                saved = saved or records.read(record, driver.policy)
                # No request changes a finished transaction, but some are turned down.
                waiter.apply(saved, now)
                self._waiters.observe(waiter, saved.version, waiter.result_for(saved))
                if not waiter.is_done and waiter.until is at_once:
                    # A save overtook this read, and may have been the last for hours.
                    self._want(waiter)
            else:
                self._waiters.answer(waiter, _missing(waiter))


def stopping() -> Rejected:
    return Rejected(Reason.STOPPING, "This node is stopping. Repeat the call on another.")


def _overload(why: str) -> Rejected:
    return Rejected(Reason.OVERLOADED, f"{why} This call changed nothing; repeat it later.")


_FULL = _overload("The coordinator has as many transactions under way as it may.")
_FLOODED = _overload("The coordinator is offered more work than it can do.")


@cache
def _not_keeping_up(participant: str) -> Rejected:
    return _overload(f"The participant {participant!r} is not keeping up.")


def _missing(waiter: Waiter) -> Rejected:
    if waiter.plan is not None:
        return Rejected(Reason.LOG_UNAVAILABLE, "The id was being cleaned up. Repeat the call.")
    return Rejected(
        Reason.TRANSACTION_NOT_FOUND,
        f"There is no transaction {waiter.id!r}. It was never started, or is past its retention.",
    )
