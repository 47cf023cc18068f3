"""A trip of four steps, on the real log: each sold-out step against each pair of crashes."""

from collections import Counter
from itertools import product

from sqlalchemy import text

from amends import Participant, Refuse, Saga
from amends.client import EventKind

SERVICES = ["flight", "hotel", "car", "payment"]
OR_NONE = [None, *SERVICES]


class Service:
    def __init__(self, name, engine):
        self.engine = engine
        self.calls = Counter()
        self.participant = Participant(name, engine)
        self._run("CREATE TABLE stock AS SELECT 1 AS free")

        @self.participant.transactional("book")
        def book(ctx):
            self.calls["book"] += 1
            if not ctx.session.scalar(text("SELECT free FROM stock")):
                raise Refuse("sold out")
            ctx.session.execute(text("UPDATE stock SET free = free - 1"))

        @book.compensate
        def cancel(ctx):
            self.calls["cancel"] += 1
            ctx.session.execute(text("UPDATE stock SET free = free + 1"))

    def restock(self, free):
        self.calls.clear()
        self._run(f"UPDATE stock SET free = {free}")

    @property
    def state(self):
        with self.engine.connect() as db:
            return db.scalar(text("SELECT free FROM stock")), +self.calls

    def _run(self, statement):
        with self.engine.begin() as db:
            db.execute(text(statement))


def test_the_trip_is_all_or_nothing_in_all_125_runs(sqlite, embedded_coordinator):
    services = {name: Service(name, sqlite(name)) for name in SERVICES}
    coordinator = embedded_coordinator([service.participant for service in services.values()])
    plan = Saga("trip")
    for name in SERVICES:
        plan.step(f"{name}.book", name=name)

    ids = []
    for sold_out, after_step, after_undo in product(OR_NONE, repeat=3):
        id = f"sold out {sold_out}, crash after step {after_step} and after undo {after_undo}"
        ids.append(id)
        booked = SERVICES[: SERVICES.index(sold_out)] if sold_out else SERVICES
        tried = [*booked, sold_out] if sold_out else booked
        undone = booked if sold_out else []
        for name, service in services.items():
            service.restock(int(name != sold_out))
        coordinator.cancel_crashes()
        crashes_before = coordinator.crashes
        if after_step:
            coordinator.crash_after(f"{after_step}.book")
        if after_undo:
            coordinator.crash_after(f"{after_undo}.book", "compensate")

        result = coordinator.client.run(plan, id=id)

        crashes = coordinator.crashes - crashes_before
        assert crashes == (after_step in tried) + (after_undo in undone), id
        assert result.committed == (sold_out is None), id
        expected = {
            name: (
                int(name != sold_out and sold_out is not None),
                +Counter(book=int(name in tried), cancel=int(name in undone)),
            )
            for name in SERVICES
        }
        assert {name: service.state for name, service in services.items()} == expected, id
        # After a crash any step may have run, for all that the log knows.
        covered = [] if result.committed else SERVICES if after_step in tried else tried
        compensated = [e.step for e in result.history if e.kind is EventKind.COMPENSATED]
        assert compensated == covered[::-1], id

        again = coordinator.client.run(plan, id=id)
        coordinator.settle()
        assert again.to_proto() == result.to_proto() == coordinator.client.get(id).to_proto(), id
        assert {name: service.state for name, service in services.items()} == expected, id

    assert len(ids) == 125
    assert sorted(row.id for row in coordinator.client.list()) == sorted(ids)
