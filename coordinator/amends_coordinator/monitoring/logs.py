"""Log lines, as text or JSON. They hold no payload, nor a participant's message, which may."""

import json
import logging
from datetime import UTC, datetime

from amends._shared.text import one_line
from amends_coordinator.core.attempts import Attempt
from amends_coordinator.core.machine import Transaction
from amends_coordinator.core.words import FAILURES, PHASES, WAITS
from amends_coordinator.runtime.listener import Listener

logger = logging.getLogger("amends")

_MAX_MESSAGE_CHARS = 4000


def configure_logging(level: str, style: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if style == "json" else _Text())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    # Only our own: at their lower levels, libraries print statements and their values.
    logger.setLevel(level.upper())


def log_stuck(tx: Transaction) -> None:
    activity = next((each for each in tx.active.values() if each.stuck_ms), None)
    where: dict[str, object] = {}
    if activity:
        where = {
            "step": activity.step.name,
            "phase": PHASES[activity.phase],
            "waiting_for": WAITS[activity.reason],
            "failed_attempts": activity.failures,
        }
    _log(logging.WARNING, "A transaction is stuck.", tx, **where)


class Narrator(Listener):
    """Logs each event, and passes it on. It is put in the way only at the debug level."""

    def __init__(self, then: Listener) -> None:
        self._then = then

    def started(self, tx: Transaction) -> None:
        _log(logging.DEBUG, "A transaction started.", tx)
        self._then.started(tx)

    def finished(self, tx: Transaction) -> None:
        took = tx.finished_ms - tx.started_ms
        if failure := tx.failure:
            cause = {"failure": FAILURES[failure.kind], "step": failure.step, "code": failure.code}
            _log(logging.DEBUG, "A transaction aborted.", tx, duration_ms=took, **cause)
        else:
            _log(logging.DEBUG, "A transaction committed.", tx, duration_ms=took)
        self._then.finished(tx)

    def became_stuck(self, tx: Transaction) -> None:
        self._then.became_stuck(tx)

    def attempt_ended(self, attempt: Attempt, outcome: str, now: int) -> None:
        _log(
            logging.DEBUG,
            "A command ended.",
            attempt.tx,
            step=attempt.activity.step.name,
            phase=PHASES[attempt.phase],
            outcome=outcome,
            duration_ms=now - attempt.sent_ms,
        )
        self._then.attempt_ended(attempt, outcome, now)

    def wrote(self, saves: int, seconds: float) -> None:
        self._then.wrote(saves, seconds)

    def refused_start(self) -> None:
        self._then.refused_start()


def _log(level: int, message: str, tx: Transaction, **more: object) -> None:
    fields = {"transaction_id": tx.id, "trace_id": tx.traceparent[3:35], "plan": tx.name}
    given = {name: value for name, value in {**fields, **more}.items() if value != ""}
    logger.log(level, message, extra={"fields": given})


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return getattr(record, "fields", {})


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        message = one_line(record.message, _MAX_MESSAGE_CHARS)
        pairs = (f"{name}={json.dumps(value)}" for name, value in _fields(record).items())
        return " ".join([self.formatTime(record), record.levelname, message, *pairs])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)
