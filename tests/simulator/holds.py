"""One node's copy of the transaction, driven as the coordinator's own driver does it."""

from amends_coordinator.core import answers, commands, records, timers, views

_PARK_MS = 1000
_IDLE_ROUND_MS = 500


class Hold:
    is_live = True
    is_queued = False
    is_parking = False
    is_stopping = False
    _frozen_until_ms = 0
    # When its next round is due, in the world's time.
    _round_ms = 0

    def __init__(self, cluster, node, tx):
        self.node = node
        self.name = node.name
        self.tx = tx
        # Calls whose change is in this copy, but not yet known to be saved.
        self.calls = []
        # Calls that wait for a frozen node.
        self.inbox = []
        self._cluster = cluster
        self._world = cluster.world

    @property
    def now(self):
        return self._world.now + self.node.offset_ms

    def later(self, delay_ms, action, *arguments):
        self._world.after(delay_ms, self.do, action, arguments)

    def do(self, action, arguments):
        """Every event of this copy comes through here."""
        if not self.is_live:
            return
        if (frozen_ms := self._frozen_until_ms - self._world.now) > 0:
            self.later(frozen_ms, action, *arguments)
            return
        action(*arguments)
        self.drive()

    def receive(self, call):
        self.inbox.append(call)
        self.do(self._apply, (call,))

    def _apply(self, call):
        self.inbox.remove(call)
        self.calls.append(call)
        timers.tick(self.tx, self.now)
        call.apply(self.tx, self.now)
        self.tx.require_save()
        if self.is_queued:
            self.is_parking = False

    def unblock(self, participant):
        if not self.is_parking:
            answers.unblock(self.tx, participant)

    def drive(self):
        if not self.is_live:
            return
        tx, now = self.tx, self.now
        if not (self.is_parking or self.is_stopping):
            while tx.ready and (attempts := commands.take_attempts(tx, now)):
                for attempt in attempts:
                    self._cluster.network.send(self, attempt)
        if not (tx.saving or self.is_queued) and (tx.needs_save or self.is_stopping):
            self.is_parking = self.is_stopping
            self._enqueue()
        if not self.is_parking:
            delay_ms = self._cluster.lazy_save_ms if tx.dirty and not tx.saving else _IDLE_ROUND_MS
            delay_ms = max(min(delay_ms, timers.next_tick_ms(tx) - now), 1)
            due_ms = self._world.now + delay_ms
            if not 0 < self._round_ms <= due_ms:
                self._round_ms = due_ms
                self._world.after(delay_ms, self._on_timer, due_ms)

    def disturb(self):
        """Faults follow answers and saves, so that they fall where something is happening."""
        world = self._world
        if world.fault("crash between saves"):
            self.later(world.up_to(12) - 1, self._crash)
        if world.fault("node stopped"):
            self.later(world.up_to(12), self._stop)
        if world.fault("node frozen"):
            self._frozen_until_ms = world.now + world.up_to(8000)
            world.after(world.up_to(2000), self._cluster.steal)
        if world.fault("takeover from a living node"):
            world.after(world.up_to(15), self._cluster.steal)
        self._cluster.meddle()

    def _crash(self):
        self._world.say(self.name, "crashes")
        self._cluster.release(self, restart=True)

    def _stop(self):
        self._world.say(self.name, "is asked to stop")
        self.is_stopping = True

    def _on_timer(self, due_ms):
        if self.is_live and due_ms == self._round_ms:
            self._round_ms = 0
            self.do(self._make_round, ())

    def _make_round(self):
        if self.is_parking:
            return
        tx, now = self.tx, self.now
        timers.tick(tx, now)
        if tx.saving or self.is_queued:
            return
        if not (tx.in_flight or tx.ready) and timers.next_tick_ms(tx) - now > _PARK_MS:
            self.is_parking = True
            self._enqueue()
        elif tx.dirty:
            self._enqueue()

    def _enqueue(self):
        self.is_queued = True
        self.later(self._world.up_to(3) - 1, self._begin_save)

    def _begin_save(self):
        world, tx = self._world, self.tx
        self.is_queued = False
        if world.fault("crash before a save"):
            self._crash()
            return
        save = records.begin_save(tx, None if self.is_parking else self.name, self.now)
        view = views.describe(tx) if self.calls else None
        world.after(self._save_ms(), self._commit, save, view, len(self.calls))
        if world.fault("crash during a save"):
            self._crash()

    def _save_ms(self):
        world = self._world
        return world.up_to(world.pick((40, 3000)) if world.fault("save slow") else 4)

    def _commit(self, save, view, call_count):
        """This is the database's doing, so it happens even if the node has died."""
        world = self._world
        is_unknown = self.is_live and world.fault("commit unknown")
        if is_unknown:
            if world.chance() < 0.7:
                self._cluster.log.write(self.name, save)
            world.after(world.up_to(1500), self._commit, save, view, call_count)
            return
        has_landed = self._cluster.log.write(self.name, save)
        if self.is_live and world.fault("crash after a save"):
            self._crash()
        self.later(self._save_ms(), self._end_save, save, has_landed, view, call_count)

    def _end_save(self, save, has_landed, view, call_count):
        if not has_landed:
            self._cluster.release(self)
            return
        tx, row = self.tx, save.row
        records.saved(tx, save)
        answered, self.calls = self.calls[:call_count], self.calls[call_count:]
        for call in answered:
            call.answer(view)
        if row.finished_ms or (row.holder is None and not tx.dirty):
            self._cluster.release(self, restart=self.is_stopping)
        else:
            self.is_parking = False
            self.disturb()
