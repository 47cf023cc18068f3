"""Errors, and how to tell of them without quoting anybody's data."""

import os
import traceback
from pathlib import PurePath

import sqlalchemy
from sqlalchemy.exc import DBAPIError, StatementError

from amends._shared.codec import PayloadError
from amends._shared.limits import MAX_NAME_CHARS
from amends._shared.text import one_line
from amends.v1.participant_pb2 import Error

_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(os.path.dirname(sqlalchemy.__file__)) + os.sep,
    os.path.dirname(os.__file__) + os.sep,
)
# Their text names things in the program, not values.
_PLAIN = (AttributeError, ImportError, NameError, ZeroDivisionError)

# Serialization failure and deadlock, on PostgreSQL and on MySQL.
_RACES = {"40001", "40P01", "1213", "1020"}
# A prepared statement is missing, or is there already.
PREPARED_AMISS = {"26000", "42P05"}


class SetupError(Exception):
    """A participant, its database or its server is set up in a way that cannot work."""


class CommandError(Exception):
    """A command failed for a reason that is safe to show. No answer is stored."""

    def __init__(self, code: str, message: str, *, permanent: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.permanent = permanent


class Crash(BaseException):
    """Raised by a test's hook to end a command as the death of its process would."""


def database_code(error: DBAPIError) -> str:
    """The SQLSTATE, MySQL's error number or SQLite's error name."""
    cause = error.orig
    if cause is not None and cause.args and isinstance(cause.args[0], int):
        return str(cause.args[0])
    names = ("sqlstate", "pgcode", "sqlite_errorname")
    return next((str(code) for name in names if (code := getattr(cause, name, None))), "")


def is_transient(error: BaseException) -> bool:
    """Whether a new database transaction is likely to succeed at once."""
    return isinstance(error, DBAPIError) and (
        error.connection_invalidated or database_code(error) in _RACES | PREPARED_AMISS
    )


def describe(error: BaseException, *, reveal: bool = False) -> Error:
    """The error for the coordinator. An exception's text is left out unless it holds no data."""
    if isinstance(error, CommandError):
        return Error(code=error.code, message=one_line(str(error)), permanent=error.permanent)
    if isinstance(error, PayloadError):
        return Error(code="bad_payload", message=one_line(str(error)))
    name = one_line(type(error).__name__, MAX_NAME_CHARS)
    text = _full_text(error) if reveal else _safe_text(error)
    return Error(code=name, message=one_line(f"{one_line(text, 400) or name}{_place(error)}"))


def stack(error: BaseException) -> str:
    """The traceback's frames, which hold source code and no values."""
    return "".join(traceback.format_tb(error.__traceback__))


def _full_text(error: BaseException) -> str:
    # SQLAlchemy's own text lists the statement's parameters.
    shown = error.orig if isinstance(error, StatementError) and error.orig else error
    return traceback.format_exception_only(shown)[0].partition(": ")[2].strip()


def _safe_text(error: BaseException) -> str:
    if isinstance(error, DBAPIError):
        if str(error.orig).startswith(("no such table", "no such column", "database is locked")):
            return str(error.orig)
        return f"The database raised {type(error.orig).__name__} {database_code(error)}".strip()
    if type(error) in _PLAIN or isinstance(error, SetupError):
        return str(error)
    if isinstance(error, OSError) and isinstance(error.errno, int) and 0 < error.errno < 256:
        return os.strerror(error.errno)
    if len(error.args) == 1 and isinstance(text := error.args[0], str):
        # Text that stands in the source as it is cannot have come from a payload.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if any(text is constant for constant in frame.f_code.co_consts):
                return text
    return ""


def _place(error: BaseException) -> str:
    """The innermost line of the service's own code."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        code = frame.f_code
        if not code.co_filename.startswith((*_LIBRARIES, "<")):
            return f" (in {code.co_name}, {PurePath(code.co_filename).name}:{line})"
    return ""
