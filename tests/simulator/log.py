"""The log: one row, changed only by compare-and-set."""

from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core.record_pb2 import Snapshot
from amends_coordinator.core.records import Record
from amends_coordinator.core.stages import Stage


class Log:
    def __init__(self, world):
        self.row = None
        self.is_deleted = False
        # Each is called with the row, after every commit.
        self.watchers = []
        self._world = world
        self._parts = []

    @property
    def state(self):
        return self.row.state if self.row else pb.STATE_UNSPECIFIED

    def load(self):
        if self.row is None or self.is_deleted:
            return None
        return Record(self.row, b"".join([*self._parts[: self.row.part_count], self.row.tail]))

    def accepts(self, row):
        return row.version == (self.row.version if self.row else 0) + 1

    def write(self, who, save):
        """Say whether the row is now this save's. A repeat of one that landed changes nothing."""
        row, world = save.row, self._world
        if self.is_deleted or not (row is self.row or self.accepts(row)):
            world.say(who, "loses the compare-and-set for version", row.version)
            return False
        if row is not self.row:
            self.row = row
            if save.part:
                self._parts[row.part_count - 1 :] = [save.part]
            if world.transcript is not None:
                world.say(who, f"saves version {row.version}:", _describe(row))
            for watcher in self.watchers:
                watcher(row)
        return True


def _describe(row):
    words = [
        Stage(Snapshot.FromString(row.snapshot).stage).name,
        row.stuck_ms and "stuck",
        not (row.holder or row.finished_ms) and "parked",
        row.blocked_on and f"waiting for {row.blocked_on}",
    ]
    return ", ".join(filter(None, words))
