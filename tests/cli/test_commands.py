"""Each command, on a real coordinator and participant."""

import json
import os
import re
import signal
import subprocess
import sys
from datetime import timedelta

from amends import Saga, Tcc
from tests.cli.test_plan_file import EXAMPLE
from tests.client.bank import Money
from tests.support.coordinator import Coordinator
from tests.support.waiting import wait_until


def plan(*actions, name="x", **more):
    steps = [{"action": f"bank.{action}", "payload": {"amount": 1}} for action in actions]
    return {"name": name, "steps": steps, **more}


def test_run_a_file_twice(amends, bank, id):
    ran = amends("run", EXAMPLE, "--id", id)
    assert ran.code == 0
    assert ran.out.startswith(f"{id} is committed\n")
    assert re.search(r'bank\.credit +pivot +done +output \{"net":24\}', ran.out)

    again = amends("run", EXAMPLE, "--id", id, "--json").json
    assert (again["state"], again["steps"][0]["output"]) == ("committed", {"net": 24})
    assert bank.journal(id) == ["debit", "credit", "notify"]


def test_exit_codes_tell_failed_work_from_a_failed_call(amends, bank, id):
    refused = {"name": "x", "steps": [{"action": "bank.refuse", "payload": "sold out"}]}
    ran = amends("run", "--id", id, input=refused)
    assert ran.code == 3 and "bank.refuse was refused (no): sold out" in ran.out
    assert (amends("show", id).code, amends("watch", id).code) == (0, 3)

    reused = amends("run", "-", "--id", id, "--json", input=plan("debit"))
    assert (reused.code, reused.out) == (1, "")
    assert json.loads(reused.err)["error"]["reason"] == "ID_REUSED"
    assert amends("run", input="{").code == 1
    assert amends("show", f"{id}-missing").code == 5


def test_a_pending_step_is_shown_and_woken(amends, client, bank, id):
    assert amends("run", "--id", id, "--no-wait", input=plan("approve")).code == 0
    wait_until(lambda: client.get(id).progress("bank.approve"))
    unfinished = amends("run", "--id", id, "--timeout", "0.1", input=plan("approve"))
    assert unfinished.code == 4
    assert 'progress {"queue":3}' in unfinished.out and f"amends watch {id}" in unfinished.out
    timed_out = amends("watch", id, "--timeout", "100ms")
    assert timed_out.code == 4 and "It waits to execute bank.approve (pending)" in timed_out.out

    bank.approved.add(id)
    assert amends("wake", id, "bank.approve").code == 0
    watched = amends("watch", id, "--json")
    assert watched.code == 0 and json.loads(watched.out.splitlines()[-1])["state"] == "committed"


# A shell's background jobs inherit an ignored SIGINT. The child restores it itself, since
# `preexec_fn` needs a full fork, in which gRPC's threads now and then abort the child.
INTERRUPTIBLE = """
import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("amends_coordinator", run_name="__main__")
"""


def watching(coordinator, id):
    return subprocess.Popen(
        [sys.executable, "-c", INTERRUPTIBLE, "watch", id],
        env={**os.environ, "AMENDS_COORDINATOR": coordinator.address},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_watch_prints_each_event_once_and_an_interrupt_harms_nothing(coordinator, client, bank, id):
    client.start(Saga("x").step("bank.slow").step("bank.credit", Money(1)), id=id)
    with watching(coordinator, id) as leaving, watching(coordinator, id) as staying:
        try:
            first_lines = leaving.stdout.readline(), staying.stdout.readline()
            leaving.send_signal(signal.SIGINT)
            assert leaving.wait(60) == 130
        finally:
            bank.gate(id).opened.set()
        rest = staying.stdout.read().splitlines()
        assert "goes on" in leaving.stderr.read()

    assert all("started" in line for line in first_lines)
    assert [line.split()[3] for line in rest[:-1]] == ["done", "done", "committed"]
    assert (rest[-1], staying.returncode) == (f"{id} is committed", 0)


def test_list(amends, client, id):
    ids = [client.run(Saga(id).step("bank.debit", Money(n))).id for n in (1, 500, 2)][::-1]

    def listed(*options):
        return [row["id"] for row in amends("list", "--name", id, "--json", *options).json]

    assert listed() == listed("--since", "1h") == listed("--since", "2020-01-31") == ids
    assert listed("--state", "ABORTED") == [ids[1]]
    assert listed("--until", "1h") == listed("--stuck") == []

    whole, cut = amends("list", "--name", id), amends("list", "--name", id, "--limit", 2)
    assert [line.split()[0] for line in whole.out.splitlines()] == ["ID", *ids]
    assert "not enough money" in whole.out and whole.err == ""
    assert len(cut.out.splitlines()) == 3 and "--all" in cut.err


def test_abort_records_who_and_why_and_says_when_it_is_too_late(amends, client, id):
    client.start(Saga("x").step("bank.approve"), id=id)
    ran = amends("abort", id, "--note", "cancelled by phone", "--actor", "on-call")
    assert ran.code == 0
    assert re.search(r"abort requested +cancelled by phone \(by on-call", amends("show", id).out)

    late = amends("abort", client.run(Saga("x").step("bank.echo")).id)
    assert late.code == 3 and "Too late" in late.out


def test_abort_claims_nothing_while_the_pivot_is_in_doubt(amends, client, bank, id):
    client.start(Saga("x").pivot("bank.slow"), id=id)
    bank.gate(id).wait_until_reached()
    ran = amends("abort", id, "--wait", 0)
    assert ran.code == 4 and "no decision yet" in ran.out
    bank.gate(id).opened.set()
    assert client.wait(id).committed


def test_commit_closes_an_open_transaction(amends, client, bank, id):
    ran = amends("run", "--id", id, input=plan("hold_debit", mode="tcc", open=True))
    assert ran.code == 0
    assert amends("commit", id, "--wait", "1m", "--json").json["state"] == "committed"
    assert bank.journal(id) == ["hold_debit", "confirm hold_debit"]

    with client.open(Tcc("x")) as abandoned:
        pass
    assert amends("commit", abandoned.id).code == 3


def test_a_stuck_step_is_explained_and_resolved_by_hand(amends, client, bank, id, monkeypatch):
    monkeypatch.setitem(bank.broken, "notify", "the mail server is down")
    brief = timedelta(seconds=1)
    client.start(Saga("x").retriable("bank.notify", Money(1), timeout=brief), id=id)
    wait_until(lambda: client.get(id).stuck)

    shown = amends("show", id).out
    assert shown.startswith(f"{id} is committing, stuck\nIt waits to execute bank.notify")
    assert "1 failed attempt" in shown and f"amends retry {id}" in shown
    assert amends("retry", id, "-m", "once more").code == 0
    assert amends("resolve", id, "bank.notify", "confirmed", "-m", "wrong phase").code == 1
    assert amends("resolve", id, "bank.nofity", "done", "-m", "wrong step").code == 5

    output = ["--output", '{"sent": true}']
    ran = amends("resolve", id, "bank.notify", "done", *output, "-m", "phoned", "--actor", "ops")
    assert ran.code == 0 and "resolved as done" in ran.out
    assert "amends resolve" not in amends("show", id).out
    result = client.wait(id, timeout=timedelta(minutes=2))
    assert result.output("bank.notify") == {"sent": True}
    asked = {event.kind: event for event in result.history}
    assert asked["retry_requested"].detail == "once more"
    assert "phoned" in asked["resolve_requested"].detail
    assert "ops" in asked["resolve_requested"].actor


def test_pause_holds_work_back_until_resume(amends, client, bank, id):
    assert amends("pause", "bank", "-m", "upgrade", "--actor", "dba").code == 0
    try:
        assert re.search(r"bank +paused.*by dba.*: upgrade", amends("participants").out)
        client.start(Saga("x").step("bank.debit", Money(1)), id=id)
        wait_until(lambda: "(paused)" in amends("show", id).out)
        assert bank.journal(id) == []
    finally:
        assert amends("resume", "bank", "--json").json["paused"] is False
    assert amends("watch", id).code == 0
    assert [(p["name"], p["paused"]) for p in amends("participants", "--json").json] == [
        ("bank", False)
    ]
    unknown = amends("pause", "bnak")
    assert unknown.code == 1 and "bank" in unknown.err


def test_a_callers_token_reads_and_an_operators_token_intervenes(amends_at, bank, tmp_path):
    tokens = {"caller_token": "caller-secret", "operator_token": "operator-secret"}
    with Coordinator(tmp_path, participants={"bank": bank.address}, **tokens) as coordinator:
        runs = [
            amends_at(coordinator.address, *command, env={"AMENDS_TOKEN": token})
            for command in (["list"], ["pause", "bank"])
            for token in ("", "wrong-secret", *tokens.values())
        ]
    assert [ran.code for ran in runs] == [7, 7, 0, 0, 7, 7, 7, 0]
    assert not any("secret" in ran.out + ran.err for ran in runs)
