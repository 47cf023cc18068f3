import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import sqlalchemy as sa

from amends import Saga, Tcc
from tests.support.coordinator import Coordinator
from tests.support.waiting import wait_until

PATIENCE = timedelta(seconds=100)


class Nodes(ExitStack):
    """Coordinators that share one log."""

    def __init__(self, folder, url, participant):
        super().__init__()
        self.url = url
        self._folder = folder
        self._participants = {"ledger": participant.address}
        self.engine = sa.create_engine(url, pool_pre_ping=True)
        self.callback(self.engine.dispose)

    def start(self, **settings):
        # A reply that a test holds back must not time out meanwhile.
        settings = {"lease": "1s", "step_timeout": "5m", **settings}
        return self.enter_context(
            Coordinator(self._folder, self._participants, self.url, **settings)
        )

    def query(self, statement, **values):
        with self.engine.begin() as connection:
            result = connection.execute(sa.text(statement), values)
            return result.all() if result.returns_rows else None

    def row(self, id):
        return self.query("SELECT * FROM amends_transactions WHERE id = :id", id=id)[0]

    def wait_until_parked(self, id):
        wait_until(lambda: self.row(id).holder is None, "the transaction to be parked")

    def wait_until_all_finish(self):
        unfinished = "SELECT id FROM amends_transactions WHERE finished_ms IS NULL LIMIT 1"
        wait_until(lambda: not self.query(unfinished), "every transaction to finish")


def plan_of(*names, kind=Saga, deadline=None, **payloads):
    plan = kind("plan", deadline=deadline)
    for name in names:
        plan.step("ledger.hold" if kind is Tcc else "ledger.work", payloads.get(name), name=name)
    return plan


@contextmanager
def traffic(client, callers):
    """Run two-step sagas throughout the block, and list their ids. Any failure is raised."""
    committed, is_over = [], threading.Event()

    def call():
        while not is_over.is_set():
            id = uuid.uuid4().hex
            assert client.run(plan_of("a", "b"), id=id, timeout=PATIENCE).committed
            committed.append(id)

    with ThreadPoolExecutor(callers) as threads:
        running = [threads.submit(call) for _ in range(callers)]
        try:
            yield committed
        finally:
            is_over.set()
        for caller in running:
            caller.result()


def wait_for_more(committed, count=20):
    goal = len(committed) + count
    wait_until(lambda: len(committed) >= goal, "the traffic to go on")
