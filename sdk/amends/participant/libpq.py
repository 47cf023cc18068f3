"""The SDK's own statements on a psycopg connection, sent through psycopg's libpq wrapper.

A cursor gives up the interpreter lock several times for each round trip, and sends BEGIN in a round
trip of its own. Here a new step's BEGIN and claim travel together, in one call.
"""

import re
from collections.abc import Sequence
from typing import Any

from sqlalchemy.util import await_only

from amends._shared.postgres import checked, last_result

# libpq's transaction states.
IDLE, HEALTHY = 0, 2
# Text that needs no escaping, whatever the server's settings.
is_plain = re.compile(r"[0-9A-Za-z._-]*").fullmatch

# The ids of the types boolean, bytea and bigint.
_BOOLEAN, _BYTES, _BIGINT = 16, 17, 20


def begin(driver: Any) -> str:
    """What psycopg itself would send first."""
    level = driver.isolation_level
    return f"BEGIN ISOLATION LEVEL {level.name.replace('_', ' ')};" if level else "BEGIN;"


def send(driver: Any, sql: str, values: Sequence[object] | None = None, name: str = "") -> Any:
    """Raises what a cursor would. With no `values`, `sql` may hold several statements.

    With them, `name` is that under which it is prepared, if it is.
    """
    libpq, is_async = driver.pgconn, hasattr(driver, "__aenter__")
    if values is None:
        result = (libpq.send_query if is_async else libpq.exec_)(sql.encode())
    else:
        parameters = [v if v is None or isinstance(v, bytes) else str(v).encode() for v in values]
        formats = [int(isinstance(value, bytes)) for value in values]
        if name:
            run = libpq.send_query_prepared if is_async else libpq.exec_prepared
            result = run(name.encode(), parameters, formats)
        else:
            run = libpq.send_query_params if is_async else libpq.exec_params
            result = run(sql.encode(), parameters, None, formats)
    return checked(driver, await_only(last_result(libpq)) if is_async else result)


def first_row(result: Any) -> list[object] | None:
    if not result.ntuples:
        return None
    return [_parse(result.get_value(0, n), result.ftype(n)) for n in range(result.nfields)]


def _parse(value: bytes | None, kind: int) -> object:
    if value is None:
        return None
    if kind == _BYTES:
        from psycopg.pq import Escaping

        return Escaping().unescape_bytea(value)
    if kind == _BOOLEAN:
        return value == b"t"
    return int(value) if kind == _BIGINT else value.decode("ascii")
