"""Durations, times and JSON, as people type them."""

import json
import re
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, NoReturn

import click

from amends._shared.text import one_line

_UNIT_SECONDS = {
    name: seconds
    for names, seconds in (
        ("ms millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
    )
    for name in names.split()
}
_DURATION_PART = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)\s*([a-z]+)\s*")
_LONGEST_DURATION = timedelta(days=36500)


def parse_duration(text: str) -> timedelta:
    """Such as "500ms", "30s", "5 min" or "1h30m"."""
    typed = text.strip().lower()
    parts = _DURATION_PART.findall(typed)
    if not parts or _DURATION_PART.sub("", typed) or any(u not in _UNIT_SECONDS for _, u in parts):
        raise ValueError(
            f"{one_line(text, 40)!r} is not a duration. "
            'Write a number and a unit, such as "500ms", "30s", "5m", "1h30m" or "2d".'
        )
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
    if seconds > _LONGEST_DURATION.total_seconds():
        raise ValueError(f"{one_line(text, 40)!r} is too long: the limit is 100 years.")
    return timedelta(seconds=seconds)


def _parse_wait(text: str) -> timedelta:
    # On a command line a bare number means seconds, as for sleep and timeout.
    return parse_duration(f"{text}s" if re.fullmatch(r"\d+(\.\d+)?", text) else text)


def parse_time(text: str) -> datetime:
    try:
        if _DURATION_PART.match(text.strip().lower()) and ":" not in text:
            return datetime.now(UTC) - parse_duration(text.strip().removesuffix("ago"))
        return datetime.fromisoformat(text.strip()).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not a time. Write an age, such as 2h, or a date as 2030-01-31, "
            "2030-01-31T14:00 (local) or 2030-01-31T14:00Z."
        ) from None


def parse_json(source: bytes | str) -> Any:
    """JSON, but for what would silently change: a repeated key, or digits that a float drops."""
    try:
        return json.loads(
            source,
            object_pairs_hook=_unique_keys,
            parse_float=_exact_float,
            parse_constant=_not_a_number,
        )
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}."
        raise ValueError(f"This is not JSON. {problem}{_advice(error)}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"Line {line} is not UTF-8. Save the file as UTF-8.") from None
    except RecursionError:
        raise ValueError("The JSON is nested too deeply.") from None


def _advice(error: json.JSONDecodeError) -> str:
    rest, before = error.doc[error.pos :], error.doc[: error.pos].rstrip()
    if not error.doc.strip():
        return " It is empty."
    if rest.startswith("```"):
        return " Remove the Markdown fence."
    if rest.startswith(("//", "/*", "#")):
        return " JSON has no comments: remove it."
    # Python 3.13 points at the comma, and earlier versions at the bracket.
    if re.match(r".?,\s*[\]}]", before[-1:] + rest):
        return " Remove the comma after the last item."
    if rest.startswith(tuple("'\u2018\u2019\u201c\u201d")):
        return ' Use straight double quotes (").'
    if rest.startswith(("True", "False", "None")):
        return " Write true, false and null in lower case."
    if rest[:1].isspace() and not rest[:1].isascii():
        return " Replace the no-break space there with a plain one."
    if error.msg == "Extra data":
        return " Give one JSON value, with nothing after it."
    return ""


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"The key {one_line(key, 40)!r} stands twice in one object. Keep one.")
    return members


def _exact_float(text: str) -> float:
    number = float(text)
    try:
        if Decimal(repr(number)) == Decimal(text):
            return number
    except ArithmeticError:
        pass
    raise ValueError(f"The number {one_line(text, 40)} would be rounded. Write it as a string.")


def _not_a_number(text: str) -> NoReturn:
    raise ValueError(f"JSON has no {text}. Write null or a string.")


def _parameter(name: str, parse: Callable[[str], object]) -> Any:
    kind = click.types.FuncParamType(parse)
    kind.name = name
    return kind


DURATION = _parameter("duration", _parse_wait)
TIME = _parameter("time", parse_time)
