import subprocess
import sys

import pytest

from amends.participant.guard import guard
from amends.participant.record import Phase, Record, State

RUNNING = {"attempt": "x", "lease_until_ms": 101}
LAPSED = {"attempt": "x", "lease_until_ms": 100}

# Execute, Confirm, Compensate, and Compensate of a pivot.
ROWS = [
    (None, "run conflict bury bury"),
    (Record(State.ATTEMPTING, **RUNNING), "retry_later retry_later retry_later retry_later"),
    (Record(State.ATTEMPTING, **LAPSED), "run retry_later run retry_later"),
    (Record(State.ATTEMPTING), "run retry_later run retry_later"),
    (Record(State.PENDING, progress=b""), "run retry_later run retry_later"),
    (Record(State.DONE), "done run run too_late"),
    (Record(State.REFUSED), "refused conflict nothing_to_undo nothing_to_undo"),
    (Record(State.REFUSED, interrupted=True), "refused conflict run nothing_to_undo"),
    (Record(State.REFUSED, progress=b""), "refused conflict run nothing_to_undo"),
    (Record(State.UNDOING, **RUNNING), "cancelled conflict retry_later conflict"),
    (Record(State.UNDOING, **LAPSED), "cancelled conflict run conflict"),
    (Record(State.CONFIRMING, **RUNNING), "done retry_later conflict too_late"),
    (Record(State.CONFIRMING, **LAPSED), "done run conflict too_late"),
    (Record(State.CONFIRMED), "done confirmed conflict too_late"),
    (Record(State.COMPENSATED), "cancelled conflict undone undone"),
    (Record(State.TOMBSTONE), "cancelled conflict nothing_to_undo nothing_to_undo"),
]


@pytest.mark.parametrize(("record", "expected"), ROWS)
def test_the_guard_follows_its_table(record, expected):
    columns = [*((phase, False) for phase in Phase), (Phase.COMPENSATE, True)]
    verdicts = [guard(record, phase, pivot=pivot, now_ms=100) for phase, pivot in columns]
    assert " ".join(verdict.name.lower() for verdict in verdicts) == expected


def test_the_table_covers_every_state():
    assert {record.state for record, _ in ROWS if record} == set(State)


def test_the_guard_imports_no_database_or_network_code():
    code = "import sys, amends.participant.replies; print({'sqlalchemy', 'grpc'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
