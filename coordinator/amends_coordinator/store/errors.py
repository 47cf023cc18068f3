"""What goes wrong with the log."""

from amends._shared.text import one_line


class LogError(Exception):
    """The log cannot be opened."""


def cause(error: BaseException) -> str:
    """The database's first line. Later ones can quote the data."""
    original = getattr(error, "orig", None) or error
    return one_line(str(original).partition("\n")[0] or type(original).__name__)
