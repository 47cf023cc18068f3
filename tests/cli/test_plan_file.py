import io
import json
from datetime import timedelta
from pathlib import Path

import pytest

from amends import Retry, Saga, Tcc
from amends_coordinator.cli.plan_file import PlanFileError, read_plan
from amends_coordinator.cli.values import parse_duration

EXAMPLE = Path(__file__).parents[2] / "docs/examples/cli/transfer.json"


def read(source):
    if isinstance(source, dict):
        source = json.dumps(source)
    return read_plan(io.BytesIO(source.encode() if isinstance(source, str) else source))


def with_step(**step):
    return {"name": "x", "steps": [{"action": "a.b"}, {"action": "c.d", **step}]}


def test_a_file_makes_the_same_plan_as_the_sdk():
    retry = Retry(max_attempts=20, max_backoff=timedelta(minutes=1))
    assert read(EXAMPLE.read_bytes()) == (
        Saga("transfer", deadline=timedelta(minutes=5))
        .step("bank.debit", {"amount": 25}, timeout=timedelta(seconds=10))
        .pivot("bank.credit", {"amount": 25})
        .retriable("bank.notify", {"amount": 25}, uses={"debit": "bank.debit"}, retry=retry)
        .to_proto()
    )


def test_short_and_loose_forms():
    step = {"after": "a.b", "uses": ["a.b"], "when": {"step": "a.b", "labels": "low"}}
    plan = with_step(**step, kind="On-Abort", name=None, payload={"n": None, "price": 19.90})
    expected = Tcc("x").step("a.b")
    expected.on_abort(
        "c.d", {"n": None, "price": 19.9}, after=["a.b"], uses="a.b", when=("a.b", "low")
    )
    assert read({**plan, "mode": "TCC"}) == expected.to_proto()
    assert read(with_step(retry={"max_attempts": 3.0})).steps[1].retry.max_attempts == 3
    assert read(with_step(after=[])).steps[1].HasField("after")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_as_editors_and_powershell_save_them(encoding):
    text = json.dumps(with_step(payload="Zoë"), indent="\t", ensure_ascii=False)
    assert read(text.replace("\n", "\r\n").encode(encoding)).steps[1].payload.json == '"Zoë"'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"name": "x", "step": []}, "The key 'step' is unknown. Did you mean 'steps'?"),
        (with_step(Payload=1), "At steps[1]: The key 'Payload' is unknown. Did you mean 'payload'"),
        (with_step(retry={"maxAttempts": 2}), "Did you mean 'max_attempts'?"),
        (with_step(kind="retryable"), "At steps[1].kind: 'retryable' is unknown. Did you mean"),
        (with_step(action="charge"), 'At steps[1]: A step names "participant.action"'),
        (with_step(timeout=5000), "At steps[1].timeout: A duration is a string with a unit"),
        (with_step(timeout="5"), "'5' is not a duration"),
        (with_step(timeout="0s"), "longer than zero"),
        (with_step(retry={"max_attempts": "3"}), "max_attempts: Write a whole number"),
        (with_step(retry={"max_attempts": 0}), "greater than or equal to 1"),
        ({"steps": {}}, "At name: This key is required. At steps: Write a list"),
        ("[]", "A plan is one object"),
        ("", "It is empty"),
        ('{"name": "x",\n // why\n}', "line 2, column 2. JSON has no comments"),
        ('{"name": "x", "steps": [1,\n]}', "Remove the comma"),
        ("{'name': 'x'}", "straight double quotes"),
        ('{"name": True}', "lower case"),
        ("```json\n{}\n```", "Markdown fence"),
        ("{} {}", "one JSON value"),
        ('{"name": "x", "name": "y"}', "'name' stands twice"),
        ('{"amount": 12345678901234567.89}', "12345678901234567.89 would be rounded"),
        ('{"amount": 1e999999999999999999999}', "would be rounded"),
        ('{"amount": NaN}', "JSON has no NaN"),
        ('{\n"name": "Zoë"}'.encode("cp1252"), "Line 2 is not UTF-8"),
        pytest.param("[" * 1_000_000, "nested too deeply", id="nested"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_its_fix(source, message):
    with pytest.raises(PlanFileError) as caught:
        read(source)
    assert message in str(caught.value)


def test_a_huge_file_is_turned_down_unparsed():
    with pytest.raises(PlanFileError, match="at most 16 MiB"):
        read(b"x" * (65 * 2**20))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("500ms", 0.5), ("1.5s", 1.5), (" 5 min ", 300), ("1h30m", 5400), ("2 Days", 172800)],
)
def test_durations(text, seconds):
    assert parse_duration(text).total_seconds() == seconds


@pytest.mark.parametrize("text", ["", "-5s", "1,5s", "1h30", "3 months", "99999999999d"])
def test_what_is_not_plainly_a_duration_is_not_guessed(text):
    with pytest.raises(ValueError, match=r"not a duration|too long"):
        parse_duration(text)
