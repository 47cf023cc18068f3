# mypy: disable-error-code="no-untyped-call, union-attr"
"""Times `list`, `show` and the dashboard's pages on a large log: python -m benchmarks.pages"""

import logging
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import click
import grpc
import httpx
import psutil
import sqlalchemy as sa

from amends import Client, Context, Participant, Pending, Refuse, Saga
from amends.v1 import coordinator_pb2 as api
from amends.v1 import transaction_pb2 as pb
from amends.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from amends_coordinator.store.tables import transactions
from benchmarks.filling import fill
from tests.support.coordinator import Coordinator
from tests.support.postgres import Postgres
from tests.support.waiting import wait_until

LIMIT_MS = 200
# Nothing comes due while the pages are timed.
_SETTINGS = {"retry_max_attempts": 1, "stuck_probe": "1d", "deadline": "1d", "stuck_after": "1d"}
# Copied in turn, so that each kind lies scattered through the log. The stuck ones lie together,
# as a bad deploy leaves them.
_MIX = [("place-order", "go")] * 15 + [("place-order", "refuse")] * 2 + [("book-trip", "go")] * 2
_MIX.append(("place-order", "wait"))
_ORIGINALS = [f"original-{number}" for number in range(len(_MIX))]
_STUCK_ONE_IN = 250
_PAGE = 50
# Where no index serves a filter, the server answers in short pages. The limit is on each answer,
# and the whole search, which grows with what it must look through, is shown beside it.
_ALL_CALLS = ", all calls"

Question = Callable[[], object]


def _shop(folder: Path) -> Participant:
    shop = Participant("shop", f"sqlite:///{folder}/shop.db")

    @shop.transactional("step", read_only=True)
    def step(ctx: Context, what: str) -> Any:
        if what == "refuse":
            raise Refuse("sold out")
        if what == "wait":
            return Pending(None, check_after=timedelta(hours=12))
        return what

    shop.create_tables()
    return shop


def _plan(name: str, middle: str = "go") -> Saga:
    return (
        Saga(name)
        .step("shop.step", "go", name="first")
        .step("shop.step", middle, name="second")
        .step("shop.step", "go", name="third")
    )


def _start_originals(client: Client) -> None:
    for id, (name, middle) in zip(_ORIGINALS, _MIX, strict=True):
        (client.start if middle == "wait" else client.run)(_plan(name, middle), id=id)
    # A refusal is an error in a retriable step.
    client.start(_plan("place-order").retriable("shop.step", "refuse"), id="stuck")
    wait_until(lambda: client.get("stuck").stuck)
    wait_until(lambda: "pending" in [event.kind for event in client.get(_ORIGINALS[-1]).history])


def _fill(url: str, count: int) -> None:
    engine, stuck = sa.create_engine(url), count // _STUCK_ONE_IN
    fill(engine, _ORIGINALS, count - stuck, first=stuck)
    fill(engine, ["stuck"], stuck)
    with engine.begin() as connection:
        # The other ids begin with a hex digit. So a prefix and a name can each match many
        # transactions, and together none.
        is_trip = transactions.c.name == "book-trip"
        connection.execute(transactions.update().where(is_trip).values(id="t" + transactions.c.id))
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        # Autovacuum would have done this over time. Nothing analyses a SQLite log.
        if engine.dialect.name == "postgresql":
            connection.exec_driver_sql("VACUUM ANALYZE")
        stored = connection.scalar(sa.select(sa.func.count()).select_from(transactions))
    engine.dispose()
    click.echo(f"{stored:,} transactions")


def _filters() -> dict[str, api.Filter]:
    def before(seconds: int) -> Any:
        return {"seconds": int(time.time()) - seconds}

    aborted, running = [pb.STATE_ABORTED], [pb.STATE_RUNNING]
    return {
        "": api.Filter(),
        "--state aborted": api.Filter(states=aborted),
        "--name": api.Filter(name="place-order"),
        "--name, no match": api.Filter(name="never-run"),
        "--name --state, no match": api.Filter(name="book-trip", states=aborted),
        "--since --until": api.Filter(started_after=before(7200), started_before=before(3600)),
        "--stuck": api.Filter(stuck=True),
        "--stuck --name, no match": api.Filter(stuck=True, name="book-trip"),
        "--action --phase": api.Filter(action="step", phase=pb.PHASE_EXECUTE),
        "--participant, no match": api.Filter(participant="nobody"),
        "--error, no match": api.Filter(error_contains="never said"),
        "id prefix": api.Filter(id_prefix="a"),
        "id prefix --stuck": api.Filter(id_prefix="a", stuck=True),
        "id prefix --state running": api.Filter(id_prefix="a", states=running),
        "id prefix --name, no match": api.Filter(id_prefix="a", name="book-trip"),
        "id prefix --since, no match": api.Filter(id_prefix="a", started_after=before(0)),
    }


def _questions(
    stub: CoordinatorServiceStub, web: httpx.Client, metrics: str
) -> Iterator[tuple[str, Question]]:
    def page(address: str) -> None:
        web.get(address, follow_redirects=True).raise_for_status()

    def first_rows(wanted: api.Filter) -> None:
        """As the command does, it follows short pages until it has enough or the list ends."""
        request = api.ListRequest(filter=wanted, page_size=_PAGE)
        while request.page_size:
            answer = stub.List(request)
            request.page_size -= len(answer.transactions)
            request.page_token = answer.next_page_token
            if not request.page_token:
                break

    for words, wanted in _filters().items():
        first_call = partial(stub.List, api.ListRequest(filter=wanted))
        yield f"list {words}", first_call
        if (answer := first_call()).next_page_token and len(answer.transactions) < _PAGE:
            yield f"list {words}{_ALL_CALLS}", partial(first_rows, wanted)
    token = stub.List(api.ListRequest(page_size=1000)).next_page_token
    yield "list, a later page", partial(stub.List, api.ListRequest(page_token=token))
    yield "list, 1,000 a page", partial(stub.List, api.ListRequest(page_size=1000))
    for words, wanted in (("", api.Filter()), ("--name", api.Filter(name="place-order"))):
        request = api.SummarizeStuckRequest(filter=wanted)
        yield f"list --stuck --summary {words}", partial(stub.SummarizeStuck, request)
    yield "show", partial(stub.Get, api.GetRequest(id="original-15"))
    for address in (
        "/",
        "/search",
        "/search?state=stuck",
        "/search?id=a&name=book-trip",
        "/search?error=never+said",
        "/find?q=original-15",
        "/transaction?id=stuck",
    ):
        yield f"page {address}", partial(page, address)
    yield "page /metrics", partial(page, metrics)


def _cpu_ms(servers: list[psutil.Process]) -> float:
    total = 0.0
    for process in [*servers, *(child for each in servers for child in each.children())]:
        with suppress(psutil.NoSuchProcess):
            # With its ended children's, so that the sum never falls.
            total += sum(process.cpu_times()[:4])
    return total * 1000


def _measure(question: Question, servers: list[psutil.Process], repeats: int) -> list[float]:
    """The median and the slowest answer, the first included, and the servers' mean CPU time."""
    times, cpu_ms = [], _cpu_ms(servers)
    for _ in range(repeats):
        began = time.perf_counter()
        question()
        times.append((time.perf_counter() - began) * 1000)
    return [statistics.median(times), max(times), (_cpu_ms(servers) - cpu_ms) / repeats]


def run(kind: str, count: int, repeats: int) -> dict[str, list[float]]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="amends-pages-")))
        url, servers = f"sqlite:///{folder}/log.db", []
        if kind == "postgresql":
            postgres = stack.enter_context(Postgres(max_wal_size="4GB"))
            url, servers = postgres.create_database(), [psutil.Process(postgres.process.pid)]
        shop = _shop(folder)
        stack.callback(shop.close)
        addresses = {"shop": stack.enter_context(shop.start("127.0.0.1:0")).address}
        node = Coordinator(folder, addresses, url, dashboard_listen="auto", **_SETTINGS)
        stack.enter_context(node)
        with Client(node.address) as client:
            _start_originals(client)
        node.stop()
        _fill(url, count)
        node.start()
        servers.append(psutil.Process(node.process.pid))

        links = dict(re.findall(r"(Dashboard|Metrics): (http\S+)", node.log))
        stub = CoordinatorServiceStub(stack.enter_context(grpc.insecure_channel(node.address)))
        web = httpx.Client(base_url=links["Dashboard"], trust_env=False, timeout=120)
        stack.enter_context(web)
        figures = {}
        click.echo(f"{kind + ', in ms':<46}{'median':>9}{'slowest':>9}{'CPU':>9}")
        for name, question in _questions(stub, web, links["Metrics"]):
            figures[name] = _measure(question, servers, repeats)
            click.echo(f"{name:<46}" + "".join(f"{ms:>9.0f}" for ms in figures[name]))
        return figures


@click.command()
@click.option(
    "--count", default=1_000_000, type=click.IntRange(1000), help="Transactions to store."
)
@click.option("--repeats", default=15, type=click.IntRange(1), help="Times to ask each question.")
@click.option("--database", "kinds", multiple=True, type=click.Choice(["sqlite", "postgresql"]))
def main(count: int, repeats: int, kinds: tuple[str, ...]) -> None:
    """Each time is a round trip on loopback. It exits with 1 where a median is over the limit."""
    # The participant's one failure is on purpose.
    logging.getLogger("amends").setLevel(logging.CRITICAL)
    slow = [
        f"{name} on {kind}"
        for kind in kinds or ("sqlite", "postgresql")
        for name, (median, *_) in run(kind, count, repeats).items()
        if median >= LIMIT_MS and not name.endswith(_ALL_CALLS)
    ]
    click.echo(f"Answers over {LIMIT_MS} ms: {'; '.join(slow) or 'none'}.")
    sys.exit(1 if slow else 0)


if __name__ == "__main__":
    main()
