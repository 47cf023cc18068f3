"""A real participant in the test's process, whose handlers a test can hold up or break."""

import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import create_engine, text

from amends import Done, Participant, Pending, Refuse


@dataclass
class Money:
    amount: int


@dataclass
class Hold:
    net: int


class Gate:
    """A handler waits at it, until the test opens it."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def pass_through(self):
        self.reached.set()
        assert self.opened.wait(120)

    def wait_until_reached(self):
        assert self.reached.wait(60)


class Bank:
    def __init__(self, folder):
        self.engine = create_engine(f"sqlite:///{folder}/bank.db", connect_args={"timeout": 60})
        self.participant = Participant("bank", self.engine, reveal_errors=True)
        # The message that each broken handler raises, by the entry that it would write.
        self.broken = {}
        self.approved = set()
        self._gates = defaultdict(Gate)
        self._lock = threading.Lock()
        self._add_actions()
        with self.engine.begin() as connection:
            connection.execute(text("PRAGMA journal_mode=WAL"))
            connection.execute(text("CREATE TABLE journal (id TEXT, entry TEXT)"))
        self.participant.create_tables()

    def journal(self, id):
        """The effects that were committed for a transaction, in order."""
        with self.engine.connect() as connection:
            query = text("SELECT entry FROM journal WHERE id = :id ORDER BY rowid")
            return list(connection.scalars(query, {"id": id}))

    def counts(self, id_prefix):
        with self.engine.connect() as connection:
            query = text("SELECT entry, count(*) FROM journal WHERE id LIKE :like GROUP BY entry")
            return dict(connection.execute(query, {"like": f"{id_prefix}%"}).all())

    def gate(self, id, phase="execute"):
        with self._lock:
            return self._gates[id, phase]

    @contextmanager
    def serving(self):
        with self.participant.start("127.0.0.1:0") as server:
            self.address = server.address
            try:
                yield self
            finally:
                for gate in list(self._gates.values()):
                    gate.opened.set()
        self.participant.close()
        self.engine.dispose()

    def _write(self, ctx, entry, session=None):
        if entry in self.broken:
            raise RuntimeError(self.broken[entry])
        insert = text("INSERT INTO journal VALUES (:id, :entry)")
        (session or ctx.session).execute(insert, {"id": ctx.transaction_id, "entry": entry})

    def _add_booking(self, name):
        @self.participant.transactional(name)
        def book(ctx, money: Money) -> Hold:
            if money.amount > 100:
                raise Refuse("not enough money", code="insufficient_funds")
            self._write(ctx, name)
            return Hold(money.amount - 1)

        @book.compensate
        def undo(ctx, money: Money, hold: Hold | None) -> None:
            self._write(ctx, f"undo {name}")

        if name.startswith("hold"):

            @book.confirm
            def confirm(ctx, money: Money, hold: Hold | None) -> None:
                self._write(ctx, f"confirm {name}")

    def _add_actions(self):
        participant = self.participant
        for name in ("debit", "credit", "notify", "hold_debit", "hold_credit"):
            self._add_booking(name)

        @participant.transactional("echo", read_only=True)
        def echo(ctx, value: object):
            return value

        @participant.transactional("rate", read_only=True)
        def rate(ctx, label: str):
            return Done(None, label=label)

        @participant.transactional("refuse", read_only=True)
        def refuse(ctx, reason: str):
            raise Refuse(reason, code="no")

        @participant.transactional("approve", read_only=True)
        def approve(ctx, _: object):
            if ctx.transaction_id in self.approved:
                return "approved"
            return Pending({"queue": 3}, check_after=timedelta(hours=1))

        @participant.external("slow")
        def slow(ctx, _: object):
            self.gate(ctx.transaction_id).pass_through()
            ctx.on_done(lambda session: self._write(ctx, "slow", session))

        @slow.compensate
        def undo_slow(ctx, _: object, output: object) -> None:
            self.gate(ctx.transaction_id, "compensate").pass_through()
            # Written at once, so that a second run of this handler would show.
            with self.engine.begin() as connection:
                self._write(ctx, "undo slow", connection)
