"""Measuring payloads. Apart from the codec, since the coordinator never looks inside one."""

from amends.v1.transaction_pb2 import Payload

# The most that a Payload's tag and length add to its value, below the size limit.
_ENVELOPE_BYTES = 4


def payload_bytes(payload: Payload) -> int:
    """The size that the limits count. Exact near the 1 MiB limit, and never an overcount."""
    return max(payload.ByteSize() - _ENVELOPE_BYTES, 0)
