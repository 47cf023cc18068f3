"""Installs the peers, pinned, in an environment of their own."""

import hashlib
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from benchmarks.processes import CACHE, BenchmarkError

RESTATE_SERVER = "1.8.1"


@dataclass(frozen=True)
class Peers:
    python: Path
    restate_server: Path


def pinned_versions() -> dict[str, str]:
    lines = Path(__file__).with_name("peers.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


@cache
def install_peers() -> Peers:
    shared = {name: version(name) for name in ("sqlalchemy", "psycopg", "psycopg-binary", "uvloop")}
    pins = [f"{name}=={number}" for name, number in (pinned_versions() | shared).items()]
    digest = hashlib.sha256(repr([pins, RESTATE_SERVER, sys.version]).encode()).hexdigest()
    folder = CACHE / f"peers-{digest[:12]}"
    python = folder / "venv/bin/python"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "installed").exists():
            if not shutil.which("npm"):
                raise BenchmarkError("Restate's server installs with npm. Install Node.js first.")
            uv = [sys.executable, "-m", "uv", "--quiet"]
            _run(*uv, "venv", "--clear", "--python", sys.executable, folder / "venv")
            _run(*uv, "pip", "install", "--compile-bytecode", "--python", python, *pins)
            # The package's install script only reports the download.
            server = f"@restatedev/restate-server@{RESTATE_SERVER}"
            _run("npm", "install", "--ignore-scripts", "--no-audit", "--prefix", folder, server)
            (folder / "installed").touch()
    binaries = folder.glob("node_modules/@restatedev/restate-server-*/bin/restate-server")
    return Peers(python, next(binaries))


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"Could not install the peers:\n{done.stderr[-2000:]}")
