"""Follows the tutorial, comparing what it promises with what happens, and runs the how-to."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from amends import Client
from tests.support.collector import Collector
from tests.support.waiting import free_port, wait_until

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "tutorial.md").read_text()
PROGRAMS = {
    "python": [sys.executable],
    "amends": [sys.executable, "-m", "amends_coordinator"],
    "pytest": [sys.executable, "-m", "pytest"],
}


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.M | re.S)


class Reader:
    """Saves the page's own blocks in an empty folder, with free ports in place of the usual."""

    def __init__(self, folder, stack):
        self.folder = folder
        self._stack = stack
        ports = {usual: str(free_port()) for usual in ("7400", "50061", "50062")}
        self.coordinator = f"127.0.0.1:{ports['7400']}"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("AMENDS_", "OTEL_"))}
        self.env["AMENDS_COORDINATOR"] = self.coordinator
        quoted = r"<!-- from: \S+/(\S+) -->\n```\w+\n(.*?)^```$"
        for name, code in re.findall(quoted, PAGE, re.M | re.S):
            (folder / name).write_text(re.sub(r"(?<=127.0.0.1:)\d+", lambda m: ports[m[0]], code))

    def start(self, command, output=subprocess.PIPE):
        program, *arguments = shlex.split(command)
        process = subprocess.Popen(
            [*PROGRAMS[program], *arguments],
            cwd=self.folder,
            env=self.env,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def run(self, command):
        return self.start(command).communicate()[0]

    def serve(self, *commands):
        logs = {command: self.folder / f"{command}.log" for command in commands}
        processes = []
        for command, path in logs.items():
            with path.open("w") as log:
                processes.append(self.start(command, log))
        for command, path in logs.items():
            wait_until(lambda path=path: "Listening on" in path.read_text(), command)
        return processes

    def follow(self, session):
        for command, promised in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.M):
            assert_shows(self.run(command), promised)


def assert_shows(output, promised):
    """Each promised line ends a line of the output, in that order."""
    lines = (" ".join(line.split()) for line in output.splitlines())
    for wanted in filter(None, (" ".join(line.split()) for line in promised.splitlines())):
        assert any(line.endswith(wanted) for line in lines), f"{wanted!r} is not in:\n{output}"


@pytest.fixture
def reader(tmp_path):
    with ExitStack() as stack:
        yield Reader(tmp_path, stack)


def test_the_tutorial_sells_undoes_survives_a_crash_and_is_traced(reader):
    commands = next(block for block in blocks("sh") if "amends serve" in block).splitlines()
    buying, undoing, tracing = blocks("console")
    after_crash, tree, _ = blocks("text")
    with Collector() as collector, Client(reader.coordinator) as client:
        reader.env |= collector.env
        _, inventory, coordinator = reader.serve(*commands)
        reader.follow(buying)
        reader.follow(undoing)

        inventory.send_signal(signal.SIGTERM)
        inventory.wait()
        buyer = reader.start(re.search(r"`(python buy.py order-3.*?)`", PAGE)[1])
        wait_until(lambda: any(row.last_error for row in client.list(state="running")))
        assert "next attempt as soon as it is back" in reader.run("amends show order-3")
        coordinator.kill()
        coordinator.wait()
        reader.serve(commands[1])
        reader.serve(commands[2])
        assert buyer.communicate()[0] == after_crash

        reader.follow(tracing)
        promised = [line.strip("├└│─ ").split() for line in tree.splitlines()]
        trace_id = client.get("order-4").trace_id
        assert f"http://localhost:16686/trace/{trace_id}" in reader.run("amends show order-4")
        spans = collector.wait_for_trace(trace_id, lambda spans: len(spans) >= len(promised))

    def below(parent_id):
        children = [span for span in spans if span.parent_id == parent_id]
        for span in sorted(children, key=lambda span: span.raw.start_time_unix_nano):
            yield [*span.name.split(), span.service]
            yield from below(span.span_id)

    assert list(below("")) == promised


def test_the_tutorials_sweep_passes_and_then_tells_of_the_planted_bug(reader):
    assert "1 passed" in reader.run("pytest")
    right, wrong = re.search(r"change `(.*?)` to `(.*?)`", PAGE).groups()
    source = reader.folder / "payments.py"
    source.write_text(source.read_text().replace(right, wrong))
    assert_shows(reader.run("pytest"), blocks("text")[-1])


def test_the_examples_of_the_how_to_pass_with_the_installed_plugin(reader):
    (reader.folder / "test_shop.py").write_text(
        (DOCS / "examples/testing/test_shop.py").read_text()
    )
    output = reader.run("pytest -W error test_shop.py")
    assert re.search(r"= 4 passed in", output), output
