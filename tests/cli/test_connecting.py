"""Help, credentials and failed calls: all that needs no coordinator."""

import json
import shlex
import subprocess
import sys

import pytest
from grpc import StatusCode

from amends.v1 import transaction_pb2 as pb
from amends_coordinator.cli import main
from tests.client.scripted import Failing, Scripted, committed
from tests.support.certificates import Authority

COMMANDS = "run list show watch participants abort commit wake retry resolve pause resume"


def test_help_imports_no_heavy_library():
    code = (
        "import sys; from amends_coordinator.cli import main; "
        "main(['--help'], standalone_mode=False); "
        "print(sorted({'grpc', 'google', 'pydantic', 'rich', 'sqlalchemy'} & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.endswith("\n[]\n")
    assert all(f"  {name} " in output for name in COMMANDS.split())


@pytest.mark.parametrize("name", COMMANDS.split())
def test_the_examples_in_help_parse(amends_at, dead_address, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "order.json").touch()
    examples = amends_at(dead_address, name, "--help").out.partition("Examples:\n")[2].splitlines()
    assert examples
    for line in examples:
        arguments = shlex.split(line.partition(f"amends {name}")[2].partition(" | ")[0])
        with main.get_command(None, name).make_context(name, arguments) as parsed:
            assert parsed.params["as_json"] == ("--json" in line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lst", "Did you mean 'list'?"),
        ("list --summary", "Add --stuck"),
        ("list --since yesterday", "is not a time"),
        ("watch a --timeout soon", "is not a duration"),
        ("retry", "either a transaction's ID or --stuck"),
        ("retry a --stuck", "either a transaction's ID or --stuck"),
        ("retry a --dry-run", "go with --stuck"),
        ("retry --stuck --action ''", "It is empty"),
        ("resolve a b done", "--note"),
        ("resolve a b done -m why --output {x}", "This is not JSON"),
        ("run missing.json", "missing.json"),
        ("show a --coordinator nowhere", "Write host:port"),
    ],
)
def test_a_usage_error_says_what_to_change(amends_at, dead_address, line, message):
    ran = amends_at(dead_address, *shlex.split(line))
    assert (ran.code, ran.out) == (2, "")
    assert message in ran.err


def test_with_no_coordinator(amends_at, dead_address):
    ran = amends_at(dead_address, "list", "--json")
    assert (ran.code, ran.out) == (6, "")
    error = json.loads(ran.err)["error"]
    assert error["type"] == "Unavailable" and "amends serve" in error["message"]


def test_the_token_comes_from_a_file_or_the_environment(amends_at, tmp_path):
    file = tmp_path / "token"
    file.write_bytes(b"\xef\xbb\xbffrom-file\r\n")
    env = {"AMENDS_TOKEN": "from-env"}
    with Scripted() as server:
        assert amends_at(server.address, "show", "a", env=env).code == 0
        assert server.metadata["authorization"] == "Bearer from-env"
        amends_at(server.address, "show", "a", "--token-file", file, env=env)
        assert server.metadata["authorization"] == "Bearer from-file"

        resolved = f"dns:///{server.address}"
        assert "--insecure" in amends_at(resolved, "show", "a", env=env).err
        assert len(server.calls) == 2
        assert amends_at(resolved, "show", "a", "--insecure", env=env).code == 0

        file.write_text("hunter2\nhunter3")
        ran = amends_at(server.address, "show", "a", "--token-file", file)
        assert ran.code == 2 and "one line" in ran.err and "hunter" not in ran.err


def test_a_rejected_token_has_its_own_exit_code(amends_at):
    def reject(request):
        raise Failing(StatusCode.UNAUTHENTICATED, "UNAUTHENTICATED")

    with Scripted(reject) as server:
        ran = amends_at(server.address, "show", "a")
    assert ran.code == 7 and "--token-file" in ran.err


def test_mutual_tls(amends_at, tmp_path):
    authority = Authority(tmp_path)
    operator = authority.issue("operator")
    ca, certificate, key = authority.certificate, operator.certificate, operator.key
    with Scripted(credentials=authority.server_tls(verify_clients=True).credentials()) as server:

        def show(*options):
            return amends_at(server.address, "show", "a", *options)

        assert show("--ca", ca, "--cert", certificate, "--key", key).code == 0
        assert "together" in show("--ca", ca, "--cert", certificate).err
        assert "PEM file" in show("--ca", key).err
        plain = show()
        assert plain.code == 6 and "TLS" in plain.err
    assert len(server.calls) == 1


def test_the_trace_link(amends_at):
    def traced(request):
        message = committed(request)
        message.trace_id = "ab" * 16
        return message

    with Scripted(traced) as server:
        assert f"localhost:16686/trace/{'ab' * 16}" in amends_at(server.address, "show", "a").out
        for template, link in [
            ("https://t.example/", f"https://t.example/trace/{'ab' * 16}"),
            ("https://t.example/?id={trace_id}", f"https://t.example/?id={'ab' * 16}"),
        ]:
            env = {"AMENDS_TRACE_URL": template}
            assert (
                amends_at(server.address, "show", "a", "--json", env=env).json["trace_url"] == link
            )


def test_other_peoples_text_cannot_drive_the_terminal_or_a_pasted_command(amends_at):
    nasty = "\x1b]0;title\x07\x1b[2J\r\n\x9b\u202e[bold]x"
    id = "-a'; echo $(b)"

    def hostile(request):
        activity = pb.Activity(phase=pb.PHASE_EXECUTE, last_error=nasty, stuck=True)
        output = pb.Payload(json=nasty)
        step = pb.StepStatus(name="s t", state=pb.STEP_STATE_DONE, output=output, activity=activity)
        return pb.Transaction(
            id=id,
            name=nasty,
            state=pb.STATE_RUNNING,
            decision=pb.DECISION_UNDECIDED,
            steps=[step],
            history=[pb.Event(kind=pb.EVENT_KIND_STUCK, detail=nasty, actor=nasty)],
        )

    with Scripted(hostile) as server:
        text = amends_at(server.address, "show", "a", env={"FORCE_COLOR": "1"}).out
        as_json = amends_at(server.address, "show", "a", "--json")

    for raw in ("\x1b]", "\x07", "\x1b[2J", "\r", "\x9b", "\u202e"):
        assert raw not in text + as_json.out
    assert r"\x1b]0;title\x07\x1b[2J\r\n\x9b\u202e[bold]x" in text
    [hint] = [line for line in text.splitlines() if "amends retry" in line]
    assert shlex.split(hint) == ["amends", "retry", "--", id]
    step = as_json.json["steps"][0]
    assert (step["output"], step["output_format"]) == (nasty, "text")
