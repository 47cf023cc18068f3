"""One coordinator: its parts, its background work, and its start and stop."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from datetime import timedelta

from opentelemetry.trace import TracerProvider

from amends._shared.limits import MIB
from amends_coordinator.core.policy import Policy, Retries
from amends_coordinator.core.uids import make_uid
from amends_coordinator.runtime.cleaner import CLEAN_SECONDS, Cleaner
from amends_coordinator.runtime.desk import Desk
from amends_coordinator.runtime.driver import ROUND_SECONDS, Driver
from amends_coordinator.runtime.floods import WATCH_SECONDS, let_callers_in
from amends_coordinator.runtime.listener import Listener
from amends_coordinator.runtime.sweeper import SWEEP_SECONDS, Sweeper
from amends_coordinator.runtime.tasks import Tasks
from amends_coordinator.runtime.threads import LogUnavailable, Threads
from amends_coordinator.runtime.tracing import Tracing
from amends_coordinator.settings import Settings
from amends_coordinator.store import cluster
from amends_coordinator.store.log import Log

logger = logging.getLogger("amends")

_POLL_SECONDS = 0.05
_PAUSES_SECONDS = 0.5
# On a stop, answers get this long to arrive, and then the last saves get theirs.
_DRAIN_SECONDS = 0.1
_HANDOVER_SECONDS = 5.0
# A database that hangs gives no error. It counts as lost this long after the lease has run out.
_SILENCE_SECONDS = 5.0


def wall_clock() -> int:
    return time.time_ns() // 1_000_000


def policy_of(settings: Settings) -> Policy:
    return Policy(
        chance=random.random,
        retries=Retries(
            settings.retry_max_attempts,
            _ms(settings.retry_initial_backoff),
            _ms(settings.retry_max_backoff),
        ),
        step_timeout_ms=_ms(settings.step_timeout),
        deadline_ms=_ms(settings.deadline),
        open_deadline_ms=_ms(settings.open_deadline),
        stuck_after_ms=_ms(settings.stuck_after),
        stuck_probe_ms=_ms(settings.stuck_probe),
        clock_skew_ms=_ms(settings.clock_skew),
    )


class Node:
    """Make it on the event loop that will run it. The caller opens and closes the log."""

    def __init__(
        self,
        settings: Settings,
        log: Log,
        *,
        clock: Callable[[], int] = wall_clock,
        tracer_provider: TracerProvider | None = None,
        listener: Listener | None = None,
    ) -> None:
        self.id = make_uid(wall_clock(), 0, random.getrandbits(64))
        self.settings = settings
        self.log = log
        self.tasks = Tasks()
        # Oldest first.
        self.living_nodes: list[str] = []
        # For lists, summaries and other work that may be slow.
        self.queries = Threads("query", 3)
        self._loads = Threads("load", 3)
        self._beats = Threads("lease", 1)
        self._is_cut_off = False
        self._renewed_at = time.monotonic()
        self._pause_reads = asyncio.Lock()
        tracing, listener = Tracing(tracer_provider), listener or Listener()
        self.driver = Driver(
            self.id, log, policy_of(settings), clock, self.tasks, tracing, listener
        )
        self.desk = Desk(self.driver, log, self.tasks, self._loads)
        self.desk.max_active = settings.max_active
        self.desk.max_active_bytes = settings.max_active_mib * MIB
        self.sweeper = Sweeper(self.driver, self.desk, log, self._loads)
        self.cleaner = Cleaner(self.driver, log, self.queries)
        self.cleaner.retention_ms = _ms(settings.retention)
        self.set_participants(settings)

    @property
    def is_leader(self) -> bool:
        """Chores that one node is enough for fall to it. Two may briefly think so at once."""
        return self.living_nodes[:1] == [self.id]

    @property
    def is_healthy(self) -> bool:
        overdue = time.monotonic() - self._renewed_at - self.settings.lease.total_seconds()
        has_log = not (self._is_cut_off or self.driver.writer.outage or overdue > _SILENCE_SECONDS)
        return self.desk.is_open and has_log

    def set_participants(self, settings: Settings) -> None:
        """One that is left out takes no new steps, and keeps its link for those under way."""
        for name, participant in settings.participants.items():
            link = self.driver.link(name)
            if link.settings != participant or link.token != participant.read_token():
                link.configure(participant)
        self.desk.participants = frozenset(settings.participants)

    async def start(self) -> None:
        await self._renew_lease()
        await self.read_pauses()
        self.tasks.repeat(self.settings.lease.total_seconds() / 4, self._renew_lease)
        self.tasks.repeat(_PAUSES_SECONDS, self.read_pauses)
        self.tasks.repeat(ROUND_SECONDS, self.make_round)
        self.tasks.repeat(_POLL_SECONDS, self._poll)
        self.tasks.repeat(SWEEP_SECONDS, self.sweeper.sweep)
        self.tasks.repeat(CLEAN_SECONDS, self._clean)
        self.tasks.repeat(WATCH_SECONDS, lambda: let_callers_in(self.driver, self.desk))

    async def stop(self) -> bool:
        """Hand every transaction back to the log, due at once. Say whether that worked."""
        driver = self.driver
        self.desk.is_open = False
        if not self.tasks.crashed.is_set():
            await _until(
                lambda: not any(h.tx.in_flight for h in driver.holds.values()), _DRAIN_SECONDS
            )
        driver.is_sending = False
        for link in list(driver.links.values()):
            link.stop_sending(driver.clock())
        self.desk.close()
        is_clean = not self.tasks.crashed.is_set() and await _until(
            self._park_all, _HANDOVER_SECONDS
        )
        await self.tasks.cancel()
        for hold in list(driver.holds.values()):
            driver.release(hold)
        try:
            await asyncio.wait_for(self._beats.run(cluster.leave, self.log, self.id), 1)
        except (LogUnavailable, TimeoutError):
            is_clean = False
        await asyncio.gather(
            *(link.channel.close() for link in driver.links.values() if link.channel)
        )
        for closable in (driver.writer, self.queries, self._loads, self._beats):
            closable.close()
        return is_clean

    async def make_round(self) -> None:
        self.driver.make_round()
        self.desk.make_round()
        for link in list(self.driver.links.values()):
            link.release_blocked(self.driver.clock())

    async def read_pauses(self) -> None:
        # In turn, so that an older read cannot overwrite a newer one.
        async with self._pause_reads:
            for name, pause in (await self._loads.run(cluster.read_pauses, self.log)).items():
                self.driver.link(name).pause = pause

    def _park_all(self) -> bool:
        for hold in self.driver.holds.values():
            if not hold.tx.saving:
                self.driver.park(hold)
        return not self.driver.holds

    async def _renew_lease(self) -> None:
        lease_ms = _ms(self.settings.lease)
        try:
            living = await self._beats.run(cluster.renew_lease, self.log, self.id, lease_ms)
        except LogUnavailable as outage:
            if not self._is_cut_off:
                logger.error("%s", outage)
            self._is_cut_off = True
            raise
        self.living_nodes, self._is_cut_off = living, False
        self._renewed_at = time.monotonic()
        self.sweeper.node_count = max(len(living), 1)

    async def _poll(self) -> None:
        began = time.monotonic()
        await self.desk.poll()
        # However many calls wait, polling for them takes a small share of the node.
        await asyncio.sleep(min(4 * (time.monotonic() - began), 1))

    async def _clean(self) -> bool:
        return self.is_leader and await self.cleaner.clean(len(self.living_nodes))


async def _until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.005)
    return True


def _ms(span: timedelta) -> int:
    return span // timedelta(milliseconds=1)
