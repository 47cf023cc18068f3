"""Times are whole milliseconds since 1970, so that no time zone can touch them."""

from functools import lru_cache

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

NEVER = 2**62
LONGEST_MS = 3650 * 24 * 3600 * 1000


@lru_cache(maxsize=256)
def timestamp(ms: int) -> Timestamp:
    """Shared between callers, who must copy it rather than change it."""
    return Timestamp(seconds=ms // 1000, nanos=ms % 1000 * 1_000_000)


def milliseconds(value: Duration | Timestamp) -> int:
    """Rounded up, so that a short duration does not read as unset."""
    return value.seconds * 1000 - value.nanos // -1_000_000
