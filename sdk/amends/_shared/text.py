"""Helpers for messages that quote other people's text."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from amends._shared.limits import MAX_TEXT_CHARS

# Control characters, and lone surrogates, which UTF-8 cannot carry.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def one_line(text: str, limit: int = MAX_TEXT_CHARS) -> str:
    """Text that is safe in a log line, a terminal, a status and a database column."""
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    return text if text.isprintable() else UNPRINTABLE.sub(" ", text)


def suggest(typed: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known name, or else the first few."""
    names = sorted(known)
    if nearest := get_close_matches(typed, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not names:
        return "There are none."
    return f"Known: {', '.join(names[:10])}{', …' if len(names) > 10 else ''}."
