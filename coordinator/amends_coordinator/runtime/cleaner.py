"""C8. Deletes finished transactions after their retention, once their participants forgot them."""

import asyncio
import logging
import time
from collections import defaultdict

import grpc

from amends._shared.limits import MAX_FORGET_KEYS
from amends_coordinator.core.commands import step_key
from amends_coordinator.core.records import DAMAGED, leftovers
from amends_coordinator.runtime.driver import Driver
from amends_coordinator.runtime.threads import Threads
from amends_coordinator.store import retention
from amends_coordinator.store.log import Log

logger = logging.getLogger("amends")

CLEAN_SECONDS = 1.0
_PER_BATCH = 500
_FORGET_SECONDS = 10.0
_PUT_OFF_MS = 600_000
# It rests this many times as long as it worked, so a backlog takes little from live traffic.
_REST_FACTOR = 4
# But it deletes at least this many for each that finishes, or the log would grow for ever.
_PACE = 1.1
_NAP_SECONDS = 0.05


class Cleaner:
    def __init__(self, driver: Driver, log: Log, threads: Threads) -> None:
        self.retention_ms = 0
        self._driver = driver
        self._log = log
        self._threads = threads

    async def clean(self, node_count: int) -> bool:
        """One batch. Say whether more are likely."""
        began, now = time.monotonic(), self._driver.clock()
        # The other nodes are taken to be as busy as this one.
        due_count = self._driver.finished_count + _PER_BATCH / (_PACE * node_count)
        before_ms = now - self.retention_ms
        expired = await self._threads.run(retention.expired, self._log, before_ms, _PER_BATCH)
        keys: defaultdict[str, dict[str, str]] = defaultdict(dict)
        early, wait_ms = set(), 0
        for id, uid, snapshot, journal in expired:
            try:
                participants, last_expiry_ms = leftovers(snapshot, journal)
            except DAMAGED:
                logger.warning("Transaction %r is damaged, so no keys are forgotten.", id)
                continue
            # However short the retention, no command may outlive its tombstone.
            if (left_ms := last_expiry_ms + self._driver.policy.clock_skew_ms - now) > 0:
                early.add(id)
                wait_ms = max(wait_ms, min(left_ms, _PUT_OFF_MS))
                continue
            for index, participant in enumerate(participants):
                keys[participant][step_key(uid, index)] = id
        failures = await asyncio.gather(*(self._forget(*each) for each in keys.items()))
        unforgotten = set[str]().union(*failures)
        for ids, delay_ms in ((early, wait_ms), (unforgotten, min(self.retention_ms, _PUT_OFF_MS))):
            if ids:
                await self._threads.run(retention.put_off, self._log, ids, before_ms + delay_ms)
        if done := {each.id for each in expired} - early - unforgotten:
            await self._threads.run(retention.delete, self._log, done, before_ms)
        rested = time.monotonic() + min((time.monotonic() - began) * _REST_FACTOR, CLEAN_SECONDS)
        while self._driver.finished_count < due_count:
            if (left := rested - time.monotonic()) <= 0:
                break
            await asyncio.sleep(min(left, _NAP_SECONDS))
        return bool(expired)

    async def _forget(self, participant: str, ids_by_key: dict[str, str]) -> set[str]:
        """Give the ids of the transactions that must stay for now."""
        link = self._driver.link(participant)
        if link.channel is None:
            # It has left the configuration, so nobody is left to tell.
            return set()
        if link.outage or (link.pause and link.pause.paused):
            return set(ids_by_key.values())
        keys = list(ids_by_key)
        try:
            for first in range(0, len(keys), MAX_FORGET_KEYS):
                chunk = keys[first : first + MAX_FORGET_KEYS]
                await link.channel.forget(participant, chunk, _FORGET_SECONDS)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                logger.warning("Clean-up waits for %r: %s.", participant, error.code().name)
                return set(ids_by_key.values())
        return set()
