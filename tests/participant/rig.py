"""A participant on a real database, and short ways to command it and to see what it did."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
from sqlalchemy import Integer, String, create_engine, make_url, select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from amends import Participant, Refuse
from amends._shared.codec import encode
from amends.participant import Crash, tables
from amends.v1 import participant_pb2 as pb
from amends.v1 import transaction_pb2
from amends.v1.participant_pb2_grpc import ParticipantServiceStub

PIVOT = transaction_pb2.STEP_KIND_PIVOT
RETRIABLE = transaction_pb2.STEP_KIND_RETRIABLE
ON_ABORT = transaction_pb2.STEP_KIND_ON_ABORT
TCC = transaction_pb2.MODE_TCC
# Only ends a test that is lost.
LONG = 60

_ASYNC_DRIVERS = {
    "sqlite": "sqlite+aiosqlite",
    "postgres": "postgresql+psycopg_async",
    "mariadb": "mysql+asyncmy",
}


def only(*kinds):
    """For a test that has nothing to do with the kind of database, or is about one kind."""
    marks = {kind: [] if kind == "sqlite" else [getattr(pytest.mark, kind)] for kind in kinds}
    return pytest.mark.parametrize(
        "database_kind", [pytest.param(kind, marks=marks[kind]) for kind in kinds]
    )


class Base(DeclarativeBase):
    pass


class Effect(Base):
    __tablename__ = "effects"
    id: Mapped[int] = mapped_column(primary_key=True)
    what: Mapped[str] = mapped_column(String(200))


class Account(Base):
    __tablename__ = "accounts"
    name: Mapped[str] = mapped_column(String(50), primary_key=True)
    balance: Mapped[int] = mapped_column(default=0)
    version = mapped_column(Integer, nullable=False)
    __mapper_args__ = {"version_id_col": version}  # noqa: RUF012


def write(session, what):
    return session.execute(Effect.__table__.insert().values(what=what))


def command(key="a.0", action="pay", payload=None, *, expires=None, waited=None, **fields):
    made = pb.Command(
        key=key,
        action=action,
        payload=encode(payload),
        **{
            "transaction_id": f"order-{key.partition('.')[0]}",
            "participant": "bank",
            "step": f"bank.{action}",
            "kind": transaction_pb2.STEP_KIND_COMPENSABLE,
            "mode": transaction_pb2.MODE_SAGA,
            **fields,
        },
    )
    made.expire_time.FromSeconds(int(expires or time.time() + 86400))
    if waited is not None:
        made.waited.FromTimedelta(waited)
    return made


def execute(*args, inputs=None, abort_requested=False, **fields):
    return pb.ExecuteRequest(
        command=command(*args, **fields),
        inputs={name: encode(value) for name, value in (inputs or {}).items()},
        abort_requested=abort_requested,
    )


def confirm(*args, **fields):
    return pb.ConfirmRequest(command=command(*args, **fields))


def compensate(*args, **fields):
    return pb.CompensateRequest(command=command(*args, **fields))


def batch(*requests):
    field = lambda request: type(request).__name__.removesuffix("Request").lower()  # noqa: E731
    return pb.BatchRequest(commands=[pb.BatchCommand(**{field(r): r}) for r in requests])


def replies(stream):
    """(index, response) for each reply, as it arrives."""
    for message in stream:
        for reply in message.replies:
            yield reply.index, getattr(reply, reply.WhichOneof("response"))


def in_order(stream):
    return [response for _, response in sorted(replies(stream), key=lambda pair: pair[0])]


def outcome(response):
    return response.WhichOneof("outcome")


def at_once(function, items):
    items = list(items)
    barrier = threading.Barrier(len(items))

    def run(item):
        barrier.wait(LONG)
        return function(item)

    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(run, items))


class Gate:
    """Holds a handler in its middle."""

    def __init__(self):
        self._reached = threading.Event()
        self._opened = threading.Event()

    def pass_through(self):
        self._reached.set()
        assert self._opened.wait(LONG)

    def wait_until_reached(self):
        assert self._reached.wait(LONG)

    def open(self):
        self._opened.set()


class Storage:
    def __init__(self, kind, url):
        self.kind = kind
        self.url = url
        self.async_url = make_url(url).set(drivername=_ASYNC_DRIVERS[kind])
        self.engine = create_engine(url)
        Participant("bank", url).create_tables()
        Base.metadata.create_all(self.engine)

    def emptied(self):
        with self.engine.begin() as connection:
            for table in (*Base.metadata.sorted_tables, *tables.metadata.sorted_tables):
                connection.execute(table.delete())
        return self

    def read(self, query):
        with self.engine.connect() as connection:
            return connection.scalars(query).all()

    def open_transactions(self):
        if self.kind == "sqlite":
            with self.engine.begin() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            return 0
        query = {
            "postgres": "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
            "AND state LIKE 'idle in transaction%'",
            "mariadb": "SELECT count(*) FROM information_schema.innodb_trx",
        }[self.kind]
        if self.kind == "mariadb":
            # That table is refreshed only when nobody has read it for a tenth of a second.
            time.sleep(0.11)
        return self.read(text(query))[0]


class Rig(ExitStack):
    """Register actions on `bank`. They run on a copy of it that has this rig's clock."""

    def __init__(self, storage, database, **options):
        super().__init__()
        self.storage = storage
        self.bank = Participant("bank", database, **options)
        self.errors = []
        self.skipped_seconds = 0
        self.crashes_left = 0
        self.threads = ThreadPoolExecutor(4)
        self.running = self.replica()
        self.callback(self.threads.shutdown)

    def replica(self, database=None):
        twin = self.bank.copy(
            database,
            clock=lambda: time.time() + self.skipped_seconds,
            after_handler=self._maybe_crash,
            on_error=self.errors.append,
        )
        return self.enter_context(twin)

    def add_pay(self):
        """An action that notes each phase in the database, and refuses the payload "no"."""

        @self.bank.transactional("pay")
        def pay(ctx, payload):
            write(ctx.session, f"pay {ctx.key}")
            if payload == "no":
                raise Refuse("not enough money", code="insufficient_funds")
            return payload

        pay.compensate(lambda ctx: write(ctx.session, f"refund {ctx.key}"))
        return pay

    def send(self, request):
        return self.running.handle(request)

    def says(self, request):
        return outcome(self.send(request))

    def in_background(self, request):
        return self.threads.submit(self.send, request)

    def serve(self, **options):
        server = self.enter_context(self.running.start("127.0.0.1:0", **options))
        return self.stub(server.address)

    def stub(self, address):
        return ParticipantServiceStub(self.enter_context(grpc.insecure_channel(address)))

    def let_leases_lapse(self):
        self.skipped_seconds += 3600

    def effects(self):
        return self.storage.read(select(Effect.what).order_by(Effect.id))

    def states(self):
        return self.storage.read(select(tables.steps.c.state).order_by(tables.steps.c.step_key))

    def locks(self):
        return self.storage.read(select(tables.locks.c.name).order_by(tables.locks.c.name))

    def _maybe_crash(self, phase, command):
        if self.crashes_left:
            self.crashes_left -= 1
            raise Crash
