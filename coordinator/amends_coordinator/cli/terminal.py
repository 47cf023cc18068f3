"""All output goes through here, so that other people's text cannot drive the terminal."""

import json
import shlex
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from itertools import islice

import click
from rich.cells import cell_len

# Columns are aligned within this many rows, so that a long list starts to print at once.
_ROWS_ALIGNED = 1000
_WIDEST_PADDING = 60


class Styled(str):
    """Text with a colour, which `say` and `table` apply once the text is safe."""

    colour: str | None = None


_COLOURS = {
    **dict.fromkeys(("committed", "done", "confirmed", "up"), "green"),
    **dict.fromkeys(("aborted", "aborting", "compensated", "compensating", "paused"), "yellow"),
    **dict.fromkeys(("failed", "attempt failed", "unreachable", "deadline passed"), "red"),
}


def status(word: str, *, stuck: bool = False) -> Styled:
    """A state or an event's kind, in words and in its colour."""
    word = word.replace("_", " ")
    text = Styled(f"{word}, stuck" if stuck else word)
    text.colour = "red" if text.endswith("stuck") else _COLOURS.get(word)
    return text


def safe(text: str) -> str:
    """Control characters, and those that are invisible or reorder a line, become escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _painted(text: str) -> str:
    colour = text.colour if isinstance(text, Styled) else None
    return click.style(safe(text), fg=colour) if colour else safe(text)


def say(*parts: str, err: bool = False) -> None:
    click.echo("".join(map(_painted, parts)), err=err)


def table(header: Sequence[str] | None, rows: Iterable[Sequence[str]]) -> int:
    """Print one line a row, never wrapped or cut, and return the number of rows."""
    rows, count = iter(rows), 0
    while chunk := list(islice(rows, _ROWS_ALIGNED)):
        lines = [header, *chunk] if header and not count else chunk
        count += len(chunk)
        sizes = [[cell_len(safe(cell)) for cell in line] for line in lines]
        widths = [min(max(column), _WIDEST_PADDING) for column in zip(*sizes, strict=True)]
        for line, line_sizes in zip(lines, sizes, strict=True):
            cells = zip(line, line_sizes, widths, strict=True)
            text = "  ".join(_painted(cell) + " " * (width - size) for cell, size, width in cells)
            click.echo(click.style(text.rstrip(), bold=True) if line is header else text.rstrip())
    return count


def _json(document: object, indent: int | None) -> str:
    # Only ASCII comes out, so every control character is escaped.
    return json.dumps(document, indent=indent, default=datetime.isoformat)


def print_json(document: object, *, one_line: bool = False, err: bool = False) -> None:
    click.echo(_json(document, None if one_line else 2), err=err)


def print_json_array(documents: Iterable[object]) -> None:
    """One array, written as its items arrive."""
    before = "[\n"
    for document in documents:
        click.echo(f"{before}  {_json(document, None)}", nl=False)
        before = ",\n"
    click.echo("\n]" if before == ",\n" else "[]")


def command_line(command: str, *arguments: str, options: str = "") -> str:
    """A command that is safe to paste into a shell, whatever the arguments hold."""
    options_end = ["--"] if any(argument.startswith("-") for argument in arguments) else []
    return shlex.join(["amends", command, *options.split(), *options_end, *arguments])


def local_time(time: datetime | None) -> str:
    return time.astimezone().strftime("%Y-%m-%d %H:%M:%S %z") if time else ""


def span(length: timedelta) -> str:
    """Such as "12ms", "3.4s" or "2h05m"."""
    seconds = max(length.total_seconds(), 0)
    if seconds < 1:
        return f"{int(seconds * 1000)}ms"
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
