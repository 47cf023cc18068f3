"""Tells a webhook of stuck transactions: each once, and many in one message."""

import html
import logging
import threading
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy.exc import SQLAlchemyError

from amends_coordinator.core.words import PHASES
from amends_coordinator.monitoring.tally import Tally
from amends_coordinator.monitoring.webhook import Undelivered, Webhook
from amends_coordinator.runtime.node import Node
from amends_coordinator.store.alerting import Stuck, mark_announced, unannounced
from amends_coordinator.store.census import count_stuck
from amends_coordinator.store.listing import error_pattern

logger = logging.getLogger("amends")

MAX_PER_MESSAGE = 5000
_MAX_GROUPS = 50
_GROUPS_IN_TEXT = 5
_CHECK_SECONDS = 1.0
_MAX_RETRY_SECONDS = 60.0
_STOP_SECONDS = 1.0


class Alerter:
    """It has a thread of its own, so that a webhook that hangs holds up nothing else.

    A message is sent and then marked in the log. So a crash can repeat one, but not lose one.
    """

    def __init__(self, node: Node, webhook: Webhook, tally: Tally) -> None:
        self._node = node
        self._webhook = webhook
        self._counts = tally.alerts
        self._interval_seconds = node.settings.alert_interval.total_seconds()
        self._check_seconds = min(_CHECK_SECONDS, self._interval_seconds)
        # Zero while the webhook works.
        self._retry_seconds = 0.0
        self._unmarked: Sequence[Stuck] = ()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="amends-alerts", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        pause = self._check_seconds
        while not self._stopping.wait(pause):
            try:
                pause = self._take_turn()
            except SQLAlchemyError:
                # The heartbeat reports an outage.
                pause = self._check_seconds
            except Exception:
                logger.exception("Alerting failed, and will be tried again.")
                pause = _MAX_RETRY_SECONDS

    def _take_turn(self) -> float:
        """Give the seconds until the next."""
        if not self._unmarked:
            log, began = self._node.log, time.monotonic()
            news = unannounced(log, MAX_PER_MESSAGE) if self._node.is_leader else ()
            if not news:
                # However many are stuck, looking through them takes a small share of the time.
                return max(self._check_seconds, 20 * (time.monotonic() - began))
            if not self._deliver(message(news, count_stuck(log))):
                return self._retry_seconds
            self._unmarked = news
        mark_announced(self._node.log, self._unmarked)
        self._unmarked = ()
        return self._interval_seconds

    def _deliver(self, document: object) -> bool:
        try:
            self._webhook.post(document)
        except Undelivered as why:
            self._counts["failed"] += 1
            if not self._retry_seconds:
                logger.error("The alert webhook failed: %s. Trying until it works.", why)
            doubled = max(2 * self._retry_seconds, self._check_seconds)
            self._retry_seconds = min(doubled, _MAX_RETRY_SECONDS)
            return False
        self._counts["delivered"] += 1
        if self._retry_seconds:
            logger.info("The alert webhook works again.")
        self._retry_seconds = 0
        return True


def message(news: Sequence[Stuck], total: int) -> dict[str, Any]:
    by_cause: dict[object, list[Stuck]] = {}
    for each in news:
        cause = (each.participant, each.action, each.phase, error_pattern(each.last_error))
        by_cause.setdefault(cause, []).append(each)
    groups = sorted(by_cause.values(), key=len, reverse=True)
    total = max(total, len(news))
    return {
        "event": "transactions_stuck",
        "text": _text(groups, len(news), total),
        "count": len(news),
        "total_stuck": total,
        "groups": [_group(members) for members in groups[:_MAX_GROUPS]],
        "transaction_ids": [each.id for each in news],
    }


def _group(members: list[Stuck]) -> dict[str, object]:
    first = min(members, key=lambda each: each.stuck_ms)
    return {
        "participant": first.participant,
        "action": first.action,
        "phase": PHASES[first.phase],
        "last_error": first.last_error,
        "count": len(members),
        "example_id": first.id,
        "stuck_time": datetime.fromtimestamp(first.stuck_ms // 1000, UTC).isoformat(),
    }


def _text(groups: list[list[Stuck]], count: int, total: int) -> str:
    lines = [f"Amends: {count:,} newly stuck, {total:,} in all."]
    for members in groups[:_GROUPS_IN_TEXT]:
        first = members[0]
        command = f"{PHASES[first.phase]} {first.participant}.{first.action}"
        lines.append(f"{len(members):,} at {command}, such as {first.id}: {first.last_error}")
    if len(groups) > _GROUPS_IN_TEXT:
        lines.append("For the other causes: amends list --stuck --summary")
    # In chat tools, angle brackets make links and mentions.
    return html.escape("\n".join(lines), quote=False)
