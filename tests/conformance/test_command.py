import json
import os
import pty
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner
from google.protobuf.any_pb2 import Any

from amends_coordinator.cli import main
from tests.conformance.handmade import GOOD, REFUSED, Wallet
from tests.support.certificates import Authority
from tests.support.waiting import free_port

QUICK = ["--as", "saga", "--race-rounds", "1", "--payload", GOOD]


def conformance(address, *options, step="wallet.debit"):
    arguments = ["conformance", address, step, *map(str, options)]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_a_pass_warns_and_says_what_was_left_unchecked():
    with Wallet().serving() as address:
        result = conformance(address, *QUICK, "--yes")
    assert result.exit_code == 0
    assert "really runs wallet.debit" in result.stderr and "test instance" in result.stderr
    assert "  passed   tombstone: Execute answers refused\n" in result.stdout
    assert "checks: Give --refused-payload." in result.stdout
    assert "Give --observe" in result.stdout
    assert " 0 failed" in result.stdout


def test_a_failure_is_explained_and_exits_with_1():
    with Wallet("forgets refusals").serving() as address:
        result = conformance(address, *QUICK, "--refused-payload", REFUSED, "--yes")
    assert result.exit_code == 1
    assert "FAILED as saga: stored: a refused step stays refused" in result.stdout
    assert "    Execute k1 with --refused-payload -> refused" in result.stdout
    assert "    Execute k1 with --payload -> done" in result.stdout
    assert "Rule: Store refusals" in result.stdout


def test_json_holds_every_check_and_observe_shows_effects(tmp_path):
    data = tmp_path / "the data"
    with Wallet("runs again in silence", data_file=data).serving() as address:
        observe = shlex.join(["cat", str(data)])
        result = conformance(address, *QUICK, "--observe", observe, "--yes", "--json")
    report = json.loads(result.stdout)
    failed = [check for check in report["checks"] if check["status"] == "failed"]
    assert result.exit_code == 1
    assert (report["ok"], report["error"], report["effects_observed"]) == (False, None, True)
    assert report["counts"]["failed"] == len(failed)
    assert sum(report["counts"].values()) == len(report["checks"])
    assert failed[0].keys() == {"role", "name", "status", "detail", "story", "rule"}
    assert "The data should be '(9999, 0)'" in failed[0]["detail"]


def test_a_script_must_say_that_it_is_a_test_instance():
    wallet = Wallet()
    with wallet.serving() as address:
        result = conformance(address, *QUICK)
    assert (result.exit_code, wallet.requests) == (2, [])
    assert "--yes" in result.stderr


@pytest.mark.parametrize(("typed", "exit_code"), [(b"y\n", 0), (b"\n", 2)])
def test_a_person_is_asked_first(typed, exit_code):
    wallet = Wallet()
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, typed)
        with wallet.serving() as address:
            command = [sys.executable, "-m", "amends_coordinator", "conformance", address]
            process = subprocess.run(
                [*command, "wallet.debit", *QUICK], stdin=terminal, capture_output=True, text=True
            )
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert "Is it a test instance?" in process.stderr
    assert process.returncode == exit_code
    assert bool(wallet.requests) == (exit_code == 0)


def test_nobody_listening_is_no_pass():
    result = conformance(f"127.0.0.1:{free_port()}", "--yes", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["checks"]) == (2, False, [])
    assert "Check that it is running" in report["error"]


def test_the_participants_text_cannot_drive_the_terminal():
    with Wallet().serving() as address:
        arguments = ["conformance", address, "wallet.unknown", *QUICK, "--yes"]
        result = CliRunner().invoke(main, arguments, color=True)
    assert "red: " in result.stderr and "\x1b" not in result.stderr


def test_a_token_is_sent_and_never_shown(tmp_path):
    (tmp_path / "token").write_text("s3cret\n")
    with Wallet(token="s3cret").serving() as address:
        without = conformance(address, *QUICK, "--yes")
        result = conformance(address, *QUICK, "--yes", "--token-file", tmp_path / "token")
    assert without.exit_code == 2 and "--token-file" in without.stderr
    assert result.exit_code == 0 and "passed   token: every RPC needs it" in result.stdout
    assert "s3cret" not in result.output


def test_tls_and_a_client_certificate_are_used(tmp_path):
    authority = Authority(tmp_path)
    client = authority.issue("coordinator")
    options = [*QUICK, "--yes", "--ca", authority.certificate]
    with Wallet().serving(authority.server_tls(verify_clients=True).credentials()) as address:
        in_clear = conformance(address, *QUICK, "--yes")
        nameless = conformance(address, *options)
        known = conformance(address, *options, "--cert", client.certificate, "--key", client.key)
    assert (in_clear.exit_code, nameless.exit_code, known.exit_code) == (2, 2, 0)
    assert "whether it needs TLS" in in_clear.stderr


def test_a_token_does_not_leave_the_machine_in_clear_text(tmp_path):
    (tmp_path / "token").write_text("s3cret")
    # With no --yes, nothing is sent even if the check is broken.
    result = conformance("wallet.invalid:50061", "--token-file", tmp_path / "token")
    assert result.exit_code == 2 and "clear text" in result.stderr


@pytest.mark.parametrize(
    ("value_format", "content", "field"),
    [
        ("json", b'{"b": 1.10,  "a": 2}', lambda payload: payload.json.encode()),
        ("raw", b"\xff\x00", lambda payload: payload.raw),
        (
            "proto",
            Any(type_url="type/shop.Order", value=b"\x08\x01").SerializeToString(),
            lambda payload: payload.proto.SerializeToString(),
        ),
    ],
)
def test_payloads_and_inputs_arrive_unchanged(tmp_path, value_format, content, field):
    (tmp_path / "value").write_bytes(content)
    value = f"@{tmp_path / 'value'}"
    wallet = Wallet()
    with wallet.serving() as address:
        options = ["--format", value_format, "--payload", value, "--input", f"quote={value}"]
        conformance(address, *options, "--timeout", "1s", "--yes", step="wallet.other")
    assert field(wallet.requests[0].command.payload) == content
    assert field(wallet.requests[0].inputs["quote"]) == content


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--payload", "{'a': 1}"], "--payload: This is not JSON"),
        (["--refused-payload", "@missing.json"], "--refused-payload: [Errno 2]"),
        (["--payload", "1" * (1024 * 1024 + 1)], "at most 1 MiB"),
        (["--format", "proto", "--payload", "{}"], "not a serialized google.protobuf.Any"),
        (["--input", "quote"], "NAME=VALUE"),
        (["--timeout", "0"], "more than zero"),
        (["--observe", " "], "--observe is empty"),
        (["--observe", "cat 'x"], "--observe: No closing quotation"),
        (["--observe", "no-such-program"], "Cannot run the command of --observe"),
        (["--observe", "false"], "--observe exited with 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_is_named(options, message):
    with Wallet().serving() as address:
        result = conformance(address, *QUICK, "--yes", *options)
    assert result.exit_code == 2 and message in result.stderr


def test_a_bad_step_or_address_is_named():
    address = f"127.0.0.1:{free_port()}"
    assert "PARTICIPANT.ACTION, not 'debit'" in conformance(address, step="debit").stderr
    assert "HOST:PORT" in conformance(f"http://{address}").stderr
