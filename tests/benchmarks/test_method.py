"""The parts that keep the figures honest."""

import time
from xml.etree import ElementTree

import pytest
from sqlalchemy import create_engine

from benchmarks.audit import AuditError, Ledger, create_accounts
from benchmarks.chart import draw
from benchmarks.profiling import summarize
from benchmarks.programs import accounts
from benchmarks.programs.load import Job, Outcome, Tally, drive_threads
from benchmarks.report import render
from benchmarks.results import Result, Results, Row, Run, percentile
from benchmarks.workloads import peers, select


@pytest.fixture
def books(tmp_path):
    """Ten sagas, run as they should be: the ledger, and the database that agrees with it."""
    engine = create_engine(f"sqlite:///{tmp_path}/accounts.db")
    create_accounts(engine)
    with engine.begin() as connection:
        for saga in range(9):
            for step in range(3):
                accounts.credit(connection, saga, step)
    ledger = Ledger()
    ledger.add(Job(), Tally(first=0, began=0, count=10, aborted=[9]))
    ledger.check_accounts(engine)
    yield ledger, engine
    engine.dispose()


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(lambda db: accounts.credit(db, 4, 1), id="a step ran twice"),
        pytest.param(lambda db: accounts.take_back(db, 4, 1), id="a step was lost"),
        pytest.param(lambda db: accounts.credit(db, 9, 0), id="a step was not undone"),
        pytest.param(lambda db: accounts.move(db, 9, 0, held=1, paid=0), id="a try was left"),
    ],
)
def test_the_audit_finds_a_wrong_account(books, fault):
    ledger, engine = books
    with engine.begin() as connection:
        fault(connection)
    with pytest.raises(AuditError, match=r"ccount (13|27) "):
        ledger.check_accounts(engine)


def test_the_audit_finds_a_saga_that_the_log_lacks(books):
    ledger, _ = books
    ledger.check_log(10)
    with pytest.raises(AuditError, match="holds 9 finished"):
        ledger.check_log(9)


@pytest.mark.parametrize("aborted", [[], [3, 9]])
def test_the_audit_finds_a_wrong_outcome(aborted):
    with pytest.raises(AuditError, match="wrong outcome"):
        Ledger().add(Job(), Tally(first=0, began=0, count=10, aborted=aborted))


def test_at_a_fixed_rate_a_stall_counts_against_the_sagas_that_it_holds_up():
    def run(job, saga):
        if saga == 0:
            time.sleep(0.1)
        return Outcome(True)

    tally = drive_threads(Job(rate=10_000, limit=20), run)
    assert tally.count == 20
    assert min(tally.latencies) > 0.09


def test_percentiles_are_by_nearest_rank():
    assert [percentile(range(1, 201), percent) for percent in (50, 99)] == [100, 198]
    assert percentile([7], 99) == 7


def compared(metric, bound):
    def row(label, *rounds):
        return Row(label=label, runs=[Run(sagas=n, seconds=1, p50_ms=n) for n in rounds])

    rows = [
        row("Amends <1>", 330, 290, 300),
        row("DBOS", 100, 100, 100),
        row("Restate", 200, 200, 900),
    ]
    result = Result(group="peers", title="A & B", metric=metric, rows=rows)
    return peers.judged(result, [peers.SDK, peers.DBOS, peers.RESTATE], bound)


@pytest.mark.parametrize(
    ("metric", "bound", "verdict"),
    [
        ("per_second", 2, "against Restate | 1.5x | at least 2x | **no** |"),
        ("per_second", 1.5, "against Restate | 1.5x | at least 1.5x | yes |"),
        ("p50_ms", 0.7, "against DBOS | 3x | at most 0.7x | **no** |"),
    ],
)
def test_the_report_judges_the_median_against_the_best_peer(metric, bound, verdict, tmp_path):
    Results(workloads={"update": compared(metric, bound)}).save(tmp_path / "results.json")
    report = render(Results.load(tmp_path / "results.json"), ["update"])
    assert verdict in report
    assert "**300** (290 to 330)" in report
    assert "disturbed" not in report


def test_the_report_says_when_the_machine_was_busy():
    row = Row(label="row", runs=[Run(sagas=1, seconds=1, other_cores=0.9)])
    report = render(Results(workloads={"tcc": Result(group="wide", rows=[row])}), ["tcc"])
    assert "`tcc` was disturbed" in report


def test_the_chart_draws_bars_in_proportion():
    chart = ElementTree.fromstring(draw([compared("per_second", 2)]))
    _background, *bars = (rect.get("width") for rect in chart.findall("{*}rect"))
    assert [float(bar) / float(bars[1]) for bar in bars] == pytest.approx([3, 1, 2], rel=0.01)
    assert "Amends <1>" in list(chart.itertext())


def test_a_profile_charges_a_library_to_the_function_that_called_it():
    claim = "claim (/src/sdk/amends/participant/store.py)"
    execute = "execute (/venv/site-packages/psycopg/cursor.py)"
    shares = summarize("participant", {(claim,): 10, (claim, execute): 30})
    assert [(share.place, share.cpu_us) for share in shares] == [
        ("psycopg", 30),
        ("amends", 10),
        ("amends/participant/store.py: claim", 40),
    ]


def test_workloads_are_chosen_by_name_or_group():
    assert list(select(["tcc", "peers"])) == ["empty", "update", "one-at-a-time", "paced", "tcc"]
    with pytest.raises(LookupError, match="'tpc'"):
        select(["tpc"])
