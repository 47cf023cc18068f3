"""The contract's enums in lower case, as labels, log lines and pages show them."""

from collections.abc import Sequence
from typing import Protocol

from amends.v1 import transaction_pb2 as pb


class _Enum(Protocol):
    def items(self) -> Sequence[tuple[str, int]]: ...


def words_of(enum: _Enum) -> dict[int, str]:
    """The unspecified value becomes an empty string."""
    (unspecified, _), *named = enum.items()
    prefix = unspecified.removesuffix("UNSPECIFIED")
    return {0: "", **{number: name.removeprefix(prefix).lower() for name, number in named}}


STATES = words_of(pb.State)
PHASES = words_of(pb.Phase)
FAILURES = words_of(pb.FailureKind)
WAITS = words_of(pb.WaitReason)
