import os
from datetime import timedelta
from pathlib import Path

import pytest

from amends_coordinator.settings import ParticipantSettings, Settings, SettingsError, load_settings

CLEAN = 'deadline = "5m"\n\n[participants]\npayments = "127.0.0.1:1"\n'


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AMENDS_")]:
        monkeypatch.delenv(name)

    def load(content, **options):
        file = tmp_path / "amends.toml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(file, options)

    return load


def test_it_listens_on_loopback_by_default(load):
    assert load("").listen == "127.0.0.1:7400"


@pytest.mark.parametrize("saved", ["\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.strip()])
def test_a_file_as_editors_save_it_reads_the_same(load, saved):
    assert load(saved) == load(CLEAN)


def test_options_beat_variables_which_beat_the_file_and_participants_add_up(load, monkeypatch):
    monkeypatch.setenv("AMENDS_DEADLINE", "90s")
    monkeypatch.setenv("AMENDS_LISTEN", "127.0.0.1:2")
    monkeypatch.setenv("AMENDS_PARTICIPANTS", "Mail=localhost:3, orders=localhost:4")
    settings = load(CLEAN, listen="127.0.0.1:5", participants={"orders": "localhost:6"})
    assert (settings.deadline, settings.listen) == (timedelta(seconds=90), "127.0.0.1:5")
    assert {name: each.address for name, each in settings.participants.items()} == {
        "payments": "127.0.0.1:1",
        "Mail": "localhost:3",
        "orders": "localhost:6",
    }


def test_a_participants_token_can_come_from_a_variable(load, monkeypatch):
    monkeypatch.setenv("AMENDS_PARTICIPANTS__PAYMENTS__TOKEN", "12345")
    assert load(CLEAN).participants["payments"].read_token() == "12345"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('dedline = "5m"', "Did you mean 'deadline'"),
        ('[participant]\na = "h:1"', "Did you mean 'participants'"),
        ('[participants.a]\naddress = "h:1"\ntokenfile = "x"', "Did you mean 'token_file'"),
        (CLEAN + 'retention = "1d"', "move it above"),
        (CLEAN + 'listen = "127.0.0.1:9"', "move it above"),
        ("deadline = 5", "a number and a unit"),
        ("deadline = 5m", "not valid TOML.*line 1"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ('[participants]\na = "http://h:1"', "no http://"),
        ('[participants]\n"a.b" = "h:1"', "no dot"),
        ('listen = "0.0.0.0:7400"', "reached from other machines"),
        ('listen = "[::]:7400"\ncaller_token = "hunter2"', "reached from other machines"),
        ('caller_token = "hunter2"\noperator_token = "hunter2"', "share a token"),
        ('caller_token = ""', "empty"),
        ('caller_token = "hunter2é"', "printable ASCII"),
        ('caller_token_file = "/no/such/file"', "caller_token_file"),
        ('[participants.a]\naddress = "h:1"\ntoken = "hunter2"', "in the clear"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_shown(load, content, words):
    with pytest.raises(SettingsError, match=words) as raised:
        load(content)
    assert "hunter2" not in str(raised.value)


def test_insecure_allows_any_address(load):
    assert load('listen = "0.0.0.0:7400"', insecure=True).insecure


def test_the_reference_lists_every_setting():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "settings.md").read_text()
    for name in (*Settings.model_fields, *ParticipantSettings.model_fields):
        assert f"`{name}`" in page
