"""Runs the five services in this process, in either style, each on its own database."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from amends.events import Broker, Outbox, Relay
from amends_demo.books import Databases, sqlite_database
from amends_demo.library import choreographed, orchestrated, tables
from amends_demo.library.work import Loan

RequestLoan = Callable[[Loan], None]


@contextmanager
def new_databases(folder: Path) -> Iterator[Databases]:
    folder.mkdir()
    databases = {service: sqlite_database(folder, service) for service in tables.TABLE_OF}
    try:
        tables.create(databases)
        yield databases
    finally:
        for database in databases.values():
            database.dispose()


@contextmanager
def with_coordinator(
    databases: Databases, coordinator: str, addresses: Mapping[str, str]
) -> Iterator[RequestLoan]:
    """Serve each participant at its address, and relay the desk's outbox."""
    with ExitStack() as stack:
        for name, participant in orchestrated.participants(databases).items():
            participant.create_tables()
            stack.enter_context(participant.start(addresses[name]))
        outbox = Outbox("desk", databases["desk"])
        outbox.create_tables()
        stack.enter_context(Relay(outbox, coordinator=coordinator))
        yield partial(orchestrated.request_loan, databases["desk"], outbox)


@contextmanager
def with_broker(databases: Databases, broker: Broker) -> Iterator[RequestLoan]:
    """Run a relay for each service's inbox and outbox."""
    with ExitStack() as stack:
        inboxes = choreographed.inboxes(databases)
        for inbox in inboxes.values():
            inbox.outbox.create_tables()
            stack.enter_context(Relay(inbox, broker=broker))
        yield partial(choreographed.request_loan, databases["desk"], inboxes["desk"].outbox)
