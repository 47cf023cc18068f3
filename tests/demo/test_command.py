import re
import shlex
import signal
import sqlite3
import subprocess
from contextlib import closing

import httpx
import pytest
from click.testing import CliRunner

from amends_demo.cli import demo as demo_command
from tests.demo.running import AMENDS, Demo, scenes_of
from tests.support.waiting import free_port, wait_until

pytestmark = pytest.mark.timeout(400)


def has_in_order(lines, *beginnings):
    remaining = iter(lines)
    return all(any(line.startswith(start) for line in remaining) for start in beginnings)


def test_the_demo_tells_its_stories_audits_and_leaves_nothing_behind(tmp_path):
    users_settings = {
        "AMENDS_DATABASE": f"sqlite:///{tmp_path}/production.db",
        "https_proxy": f"http://127.0.0.1:{free_port()}",
        "no_proxy": "",
    }
    with Demo(tmp_path, env=users_settings) as demo:
        assert demo.wait() == 0, demo.output
        assert demo.processes() == []
    assert [path.name for path in tmp_path.iterdir()] == ["output.txt"]

    expected = {
        1: ["done payments.charge", "committed", "account $500.00 -> $470.00, kettles 10 -> 9"],
        2: [
            "done payments.charge",
            "failed inventory.reserve",
            "compensated payments.charge",
            "compensated orders.create",
            "done mail.apologise",
            "aborted",
            "account still $470.00",
        ],
        3: ["held", "confirmed", "committed", "wallet $5,000.00 -> $4,100.00, flights 5 -> 4"],
        4: ["failed cars.hold", "cancelled", "aborted", "wallet still $4,100.00, flights still 4"],
        5: ["pending payments.charge_card", "committed", "card takings $0.00 -> $30.00"],
        6: ["deadline passed", "aborted", "card takings still $30.00"],
        7: [
            "kill -9",
            "account $470.00 -> $440.00, kettles still 8",
            "committed",
            "account still $440.00, kettles 8 -> 7",
        ],
    }
    scenes = scenes_of(demo.output)
    for number, beginnings in expected.items():
        assert has_in_order(scenes[number], *beginnings), scenes[number]
    assert "Money and stock add up." in demo.output
    assert "Trace:" not in demo.output


def test_serving_keeps_it_up_for_the_commands_that_it_suggests(tmp_path):
    with Demo(tmp_path, "--serve", "--folder", "my [demo] files") as demo:
        demo.wait_for(lambda: "Press Ctrl-C" in demo.output, "the demo to serve")
        suggested = re.findall(r"^ +amends (.*)$", demo.output, re.MULTILINE)
        assert len(suggested) >= 3
        for command in suggested:
            answer = subprocess.run([AMENDS, *shlex.split(command)], capture_output=True, text=True)
            assert "Traceback" not in answer.stderr
            assert re.search("committed|aborted", answer.stdout, re.IGNORECASE), answer
        dashboard = re.search(r"Dashboard: (http://127\.0\.0\.1:\d+)", demo.output)[1]
        assert httpx.get(dashboard, trust_env=False, timeout=60).status_code == 200
        # The demo, its watchdog, the coordinator and nine services.
        assert len(demo.processes()) == 12

        demo.process.send_signal(signal.SIGINT)
        assert demo.wait() == 0, demo.output
        assert demo.processes() == []
    with closing(sqlite3.connect(tmp_path / "my [demo] files" / "orders.db")) as orders:
        assert ("order-6", "approved") in orders.execute("SELECT id, status FROM orders")


def test_a_missing_cent_fails_the_demo(tmp_path):
    kept = tmp_path / "kept"
    with Demo(tmp_path, "--folder", kept) as demo:
        demo.wait_for((kept / "payments.log").exists, "the opening balances")
        with closing(sqlite3.connect(kept / "payments.db", timeout=60)) as payments, payments:
            payments.execute("UPDATE accounts SET cents = cents - 1 WHERE owner = 'customer-2'")
        assert demo.wait() == 1
        assert demo.processes() == []
    assert "The books do not add up: customer-2 account." in demo.output
    assert re.search(r"WRONG +customer-2 account +\$19\.99 +expected \$20\.00", demo.output)


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_nothing_outlives_a_demo_that_is_stopped(tmp_path, signal_number, exit_code):
    with Demo(tmp_path) as demo:
        demo.wait_for(lambda: len(demo.processes()) >= 5, "some services")
        demo.process.send_signal(signal_number)
        assert demo.wait() == exit_code, demo.output
        wait_until(lambda: not demo.processes(), "the services to end")


def test_a_service_that_dies_is_named(tmp_path):
    with Demo(tmp_path) as demo:
        (orders,) = demo.wait_for(
            lambda: [
                process for process in demo.processes() if "orders" in process.info["cmdline"]
            ],
            "the orders service",
        )
        orders.kill()
        assert demo.wait() == 1
        assert demo.processes() == []
    assert "orders exited with code -9" in demo.output


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "orders.db").write_text("mine")
    result = CliRunner().invoke(demo_command, ["--folder", str(tmp_path)])
    assert result.exit_code == 2
    assert "is not empty" in result.output
    assert (tmp_path / "orders.db").read_text() == "mine"


@pytest.mark.parametrize("link", ["http://127.0.0.1/trace", "127.0.0.1/trace/{trace_id}"])
def test_a_trace_link_is_a_url_with_a_place_for_the_id(link):
    result = CliRunner().invoke(demo_command, ["--trace-url", link])
    assert result.exit_code == 2
    assert "{trace_id}" in result.output
