"""Every workload runs and passes its audits, far too briefly to time anything."""

import subprocess
import sys

import pytest

from benchmarks.processes import ROOT
from benchmarks.results import Results
from benchmarks.workloads import select
from tests.support.programs import require_program

pytestmark = [pytest.mark.postgres, pytest.mark.timeout(600)]


def benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


def test_every_workload_of_amends_gives_a_figure(tmp_path):
    require_program("initdb", "/usr/lib/postgresql/*/bin")
    groups = ["peers", "self", "wide", "soak"]
    path = tmp_path / "results.json"

    benchmarks(*groups, "--no-peers", "--rounds=1", "--scale=0.002", f"--results={path}")

    results = Results.load(path).workloads
    report = benchmarks("report", f"--results={path}", f"--chart={tmp_path}/chart.svg")
    assert list(results) == list(select(groups))
    for name, result in results.items():
        assert result.rows, name
        assert all(row.values(result.metric) for row in result.rows), name
        assert f"`{name}`" in report
    assert "Amends" in (tmp_path / "chart.svg").read_text()
