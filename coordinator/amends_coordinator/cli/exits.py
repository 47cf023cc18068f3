"""Exit codes, which let a script tell a failed call from failed work."""

from enum import IntEnum

from amends.client import (
    NotAllowed,
    NotFound,
    Overloaded,
    StillRunning,
    Transaction,
    Unavailable,
)


class Exit(IntEnum):
    OK = 0
    TURNED_DOWN = 1
    USAGE = 2
    OTHER_OUTCOME = 3
    UNFINISHED = 4
    NOT_FOUND = 5
    UNAVAILABLE = 6
    NOT_ALLOWED = 7
    INTERRUPTED = 130


_BY_ERROR = {
    StillRunning: Exit.UNFINISHED,
    NotFound: Exit.NOT_FOUND,
    Unavailable: Exit.UNAVAILABLE,
    Overloaded: Exit.UNAVAILABLE,
    NotAllowed: Exit.NOT_ALLOWED,
    KeyboardInterrupt: Exit.INTERRUPTED,
}


def exit_for_error(error: BaseException) -> Exit:
    return _BY_ERROR.get(type(error), Exit.TURNED_DOWN)


def exit_for_outcome(transaction: Transaction) -> Exit:
    if not transaction.finished:
        return Exit.UNFINISHED
    return Exit.OK if transaction.committed else Exit.OTHER_OUTCOME
