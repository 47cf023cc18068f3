"""Ids of rows and events: 32 hex digits that begin with a time, and so sort by it.

A database's own counter would not do. SQLite hands out a deleted row's number again, and a slow
relay would then delete a row that it has never sent.
"""

import os
import re
import time

ID_PATTERN = re.compile(r"[0-9a-f]{32}")


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def new_id(after: str = "") -> str:
    """An id that is greater than `after`, whatever the clock of the machine that made that one."""
    milliseconds = max(now_ms(), made_ms(after) + 1) if after else now_ms()
    return f"{milliseconds:012x}{os.urandom(10).hex()}"


def made_ms(id: str) -> int:
    return int(id[:12], 16)
