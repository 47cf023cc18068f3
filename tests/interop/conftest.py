import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.collector import Collector
from tests.support.programs import require_program
from tests.support.waiting import free_port, is_listening, wait_until

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def go_program(tmp_path_factory):
    """Built in a copy, from stubs that are generated there from the .proto files."""
    go = require_program("go", "/usr/local/go/bin")
    buf = require_program("buf", str(Path(sys.executable).parent))
    folder = shutil.copytree(HERE / "go", tmp_path_factory.mktemp("interop") / "go")
    env = {**os.environ, "PATH": os.pathsep.join([str(Path(go).parent), os.environ["PATH"]])}
    for command in (
        [buf, "generate", HERE.parents[1] / "protos"],
        # Without -trimpath, the build cache would miss in each new folder.
        [go, "build", "-trimpath", "-o", "interop", "."],
    ):
        process = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
    return folder / "interop"


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


class GoWallet:
    def __init__(self, program, database, env):
        self.program = program
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._command = [program, "serve", self.address, database]
        self._env = {**os.environ, **env, "OTEL_SERVICE_NAME": "go-wallet"}

    def start(self):
        self._process = subprocess.Popen(self._command, env=self._env)
        wait_until(lambda: is_listening(self.port), "the Go participant to listen")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def balance(self, account):
        """The money that is available, and the money that is held."""
        output = subprocess.check_output([self.program, "balance", self.address, account])
        return tuple(map(int, output.split()))


@pytest.fixture(scope="module")
def wallet(go_program, collector, tmp_path_factory):
    wallet = GoWallet(go_program, tmp_path_factory.mktemp("wallet") / "wallet.db", collector.env)
    try:
        wallet.start()
        yield wallet
    finally:
        wallet.kill()
