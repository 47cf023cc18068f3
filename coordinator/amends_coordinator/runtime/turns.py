"""Steps that wait for another transaction's lock take turns, instead of asking again and again.

This only chooses when to ask. The participant decides who gets a lock, and each step keeps its
timer, so a turn that is lost costs a moment.
"""

from collections.abc import Mapping

from amends.v1.participant_pb2 import RetryLater
from amends_coordinator.core.steps import Activity
from amends_coordinator.core.times import milliseconds
from amends_coordinator.runtime.holds import Hold

ASK_ANYWAY_MS = 250


def line_up(holds: Mapping[str, Hold], hold: Hold, activity: Activity, later: RetryLater) -> None:
    """Call before the core sees `later`, whose delay this may lengthen."""
    ahead = holds.get(later.behind)
    if ahead is None or ahead is hold or ahead.tx.finished_ms:
        return
    _add_followers(ahead, {activity: hold})
    if milliseconds(later.delay) < ASK_ANYWAY_MS:
        later.delay.FromMilliseconds(ASK_ANYWAY_MS)


def pass_turn(ended: Hold) -> Hold | None:
    """End the longest wait behind it, and give that one's hold. The rest now wait behind that."""
    followers, ended.followers = ended.followers or {}, None
    waiting = {
        activity: hold
        for activity, hold in followers.items()
        if hold.is_live and not hold.is_parking and activity.due_ms and hold.tx.awaits(activity)
    }
    if not waiting:
        return None
    first = min(waiting, key=lambda activity: activity.since_ms)
    hold = waiting.pop(first)
    hold.tx.hasten(first)
    _add_followers(hold, waiting)
    return hold


def _add_followers(hold: Hold, followers: dict[Activity, Hold]) -> None:
    if hold.followers is None:
        hold.followers = {}
    hold.followers.update(followers)
