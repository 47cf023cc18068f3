import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from amends_coordinator.settings import load_settings
from tests.support.certificates import Authority
from tests.support.coordinator import Coordinator
from tests.support.waiting import free_port, is_listening, wait_until

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "docs" / "examples"


def python(name, usual_address, address):
    source = (EXAMPLES / "readme" / name).read_text()
    assert usual_address in source
    return [sys.executable, "-c", source.replace(usual_address, address)]


def test_the_readme_transfers_once_and_undoes_the_refused_one(tmp_path):
    port = free_port()
    command = python("bank.py", "127.0.0.1:50061", f"127.0.0.1:{port}")
    with subprocess.Popen(command, cwd=tmp_path) as bank:
        try:
            wait_until(lambda: is_listening(port))
            with Coordinator(tmp_path, {"bank": f"127.0.0.1:{port}"}) as coordinator:
                caller = python("transfer.py", "127.0.0.1:7400", coordinator.address)
                first, again = (subprocess.check_output(caller, text=True) for _ in range(2))
        finally:
            bank.terminate()
    assert first == again
    for line in first.splitlines():
        assert f"# {line.strip()}\n" in (ROOT / "README.md").read_text()
    with closing(sqlite3.connect(tmp_path / "bank.db")) as db:
        assert dict(db.execute("SELECT * FROM accounts")) == {"checking": 700, "savings": 300}


def test_the_deployment_settings_are_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("tls", "secrets"):
        Path(folder).mkdir()
    own = Authority("tls").issue("coordinator")
    shutil.copy(own.certificate, "tls/coordinator.pem")
    shutil.copy(own.key, "tls/coordinator.key")
    shutil.copy("tls/authority-authority.pem", "tls/authority.pem")
    for name in ("callers", "operators", "payments"):
        Path("secrets", name).write_text(f"token-of-{name}\n")
    settings = load_settings(EXAMPLES / "deployment" / "amends.toml", {})
    assert settings.participants["payments"].read_token() == "token-of-payments"
    assert not settings.insecure
