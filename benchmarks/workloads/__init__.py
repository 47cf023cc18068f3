"""Every workload, by name, in the order in which they run."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from benchmarks.bench import Bench
from benchmarks.results import Result
from benchmarks.workloads import itself, peers, wide


class Workload(NamedTuple):
    group: str
    measure: Callable[[Bench], Result]


_GROUPS: dict[str, Mapping[str, Callable[[Bench], Result]]] = {
    "peers": peers.WORKLOADS,
    "self": itself.WORKLOADS,
    "wide": wide.WORKLOADS,
    "soak": {"ten-minutes": itself.ten_minutes},
}
DEFAULT_GROUPS = ("peers", "self", "wide")
WORKLOADS = {
    name: Workload(group, measure)
    for group, members in _GROUPS.items()
    for name, measure in members.items()
}


def select(names: Iterable[str]) -> dict[str, Workload]:
    wanted = set(names)
    if unknown := wanted - WORKLOADS.keys() - _GROUPS.keys():
        raise LookupError(
            f"There is no workload or group named {min(unknown)!r}. "
            "`python -m benchmarks list` shows them."
        )
    return {name: each for name, each in WORKLOADS.items() if {name, each.group} & wanted}
