"""A uid sorts by its start time, so one index serves both order and ranges of time."""

_LAST_MS = 16**11 - 1


def make_uid(now: int, sequence: int, random_bits: int) -> str:
    """`sequence` orders the starts of one millisecond. `random_bits` has 64 bits."""
    return f"{now:011x}{sequence & 0xFFFFF:05x}{random_bits:016x}"


def uid_floor(ms: int) -> str:
    """Sorts after every uid made before that time, and before all others."""
    return f"{min(max(ms, 0), _LAST_MS):011x}"
