"""Which faults to try next, given a run that passed."""

from collections.abc import Iterable, Iterator

from amends_coordinator.testing.sweeping.faults import (
    CRASHES,
    FAILURES,
    SILENCES,
    Fault,
    Faults,
    Point,
    Trouble,
)
from amends_coordinator.testing.sweeping.run import Run

_NETWORK = (Trouble.REPLY_LOST, Trouble.REPEATED, Trouble.REPEATED_LATE)


def additions(run: Run, max_crashes: int) -> Iterator[Faults]:
    """Each is one fault, or one kind of trouble for every command at once."""
    troubles = [fault.trouble for fault in run.faults]
    if not set(troubles) <= FAILURES | CRASHES:
        return
    crashes = sum(trouble in CRASHES for trouble in troubles)
    failing_plans = {fault.point.plan for fault in run.faults if fault.trouble in FAILURES}
    if not run.faults:
        yield from _failures(run)
    if 1 not in failing_plans:
        if crashes < max_crashes:
            yield from _crashes(run)
        if not crashes:
            yield from _network(run)
    if len(run.coordinators) > 1 and set(troubles) <= {Trouble.REFUSED}:
        yield from _interleavings(run, failing_plans)


def _failures(run: Run) -> Iterator[Faults]:
    for point, visit in run.visits.items():
        if point.plan == 0 and visit.can_fail:
            troubles = [Trouble.REFUSED, Trouble.ARRIVES_TOO_LATE, Trouble.NEVER_ANSWERED]
            if visit.is_external:
                # A transactional action would be rolled back, as if it had never arrived.
                troubles += [Trouble.DIES_BEFORE_EFFECT, Trouble.DIES_AFTER_EFFECT]
            for trouble in troubles:
                yield (Fault(trouble, point),)


def _crashes(run: Run) -> Iterator[Faults]:
    refused = {fault.point for fault in run.faults if fault.trouble is Trouble.REFUSED}
    for point in _open_points(run):
        yield (Fault(Trouble.COORDINATOR_CRASH, point),)
        if run.visits[point].handler_ran and point not in refused:
            yield (Fault(Trouble.PARTICIPANT_CRASH, point),)


def _network(run: Run) -> Iterator[Faults]:
    points = _open_points(run)
    for trouble in _NETWORK:
        yield _everywhere(trouble, points)
    if parallel := [point for point in points if run.visits[point].has_company]:
        yield _everywhere(Trouble.OVERTAKEN, parallel)
        # Where nothing is heard until the deadline, the order decides nothing new.
        if not any(fault.trouble in SILENCES for fault in run.faults):
            for point in parallel:
                yield (Fault(Trouble.OVERTAKEN, point),)


def _interleavings(run: Run, failing_plans: set[int]) -> Iterator[Faults]:
    first, second = ([point for point in run.visits if point.plan == n] for n in (0, 1))
    if 1 not in failing_plans:
        # The first plan is refused at each step. The second is refused where that undoes most.
        for point in [point for point in second if run.visits[point].can_fail][-1:]:
            yield (Fault(Trouble.REFUSED, point),)
    # One runs whole before each command of the other; and then they take turns.
    for point in first:
        yield (Fault(Trouble.PAUSED, point),)
    for point in second[1:]:
        yield _everywhere(Trouble.PAUSED, [*first[:1], point])
    yield _everywhere(Trouble.PAUSED, [*first, *second])


def _open_points(run: Run) -> list[Point]:
    """Those of the first plan whose answer can still be lost."""
    silent = {fault.point for fault in run.faults if fault.trouble in SILENCES}
    return [point for point in run.visits if point.plan == 0 and point not in silent]


def _everywhere(trouble: Trouble, points: Iterable[Point]) -> Faults:
    return tuple(Fault(trouble, point) for point in points)
