"""What a reader needs to know about where the figures come from."""

import os
import platform
import subprocess
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.database import SETTINGS, Server
from benchmarks.processes import ROOT
from benchmarks.systems.peers import RESTATE_SERVER, pinned_versions

_LIBRARIES = ("grpcio", "protobuf", "sqlalchemy", "psycopg", "uvloop")


def describe_environment(postgres: Server) -> dict[str, str]:
    settings = ["fsync", "synchronous_commit", *SETTINGS]
    peers = {**pinned_versions(), "restate-server": RESTATE_SERVER}
    memory = psutil.virtual_memory().total / 2**30
    return {
        "Machine": f"{os.cpu_count()} cores of {_processor()}, {memory:.0f} GiB",
        "System": f"{platform.system()} {platform.release()}, Python {platform.python_version()}",
        "Libraries": ", ".join(f"{name} {version(name)}" for name in _LIBRARIES),
        "PostgreSQL": ", ".join(
            [postgres.show("server_version"), *(f"{s}={postgres.show(s)}" for s in settings)]
        ),
        "Peers": ", ".join(f"{name} {number}" for name, number in peers.items()),
    }


def describe_commit() -> str:
    if not (ROOT / ".git").exists():
        return ""
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
