"""For statements that go straight to libpq, past psycopg's cursors."""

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
