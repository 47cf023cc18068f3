"""For statements that go straight to libpq, past psycopg's cursors."""

import asyncio
from collections.abc import Callable
from typing import Any

# libpq's result states for a command, and for rows.
_SUCCEEDED = (1, 2)


def checked(driver: Any, result: Any) -> Any:
    """The result. Raises what a cursor would."""
    if result.status in _SUCCEEDED:
        return result
    from psycopg import OperationalError, errors

    error = errors.error_from_result(result, encoding=driver.info.encoding)
    raise OperationalError(str(error)) if error.sqlstate is None else error


async def last_result(libpq: Any) -> Any:
    """Of what was just sent. After any exception the connection is unfit for use."""
    loop, last = asyncio.get_running_loop(), None
    while libpq.flush():
        await _wait(libpq.socket, loop.add_writer, loop.remove_writer)
    while True:
        while libpq.is_busy():
            await _wait(libpq.socket, loop.add_reader, loop.remove_reader)
            libpq.consume_input()
        if (result := libpq.get_result()) is None:
            return last
        last = result


async def _wait(socket: int, watch: Callable[..., None], unwatch: Callable[[int], object]) -> None:
    ready = asyncio.Event()
    watch(socket, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(socket)
