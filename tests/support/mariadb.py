import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pymysql

from tests.support.programs import require_program
from tests.support.waiting import free_port, wait_until


class MariaDb:
    """A throwaway MariaDB server on loopback, at its default isolation level and collation."""

    def __init__(self):
        self.program = require_program("mariadbd", "/usr/sbin")
        install = require_program("mariadb-install-db")
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="amends-mariadb-"))
        self.process = None
        self._names = itertools.count()
        self._options = [
            "--no-defaults",
            f"--datadir={self.folder}/data",
            f"--tmpdir={self.folder}",
            "--innodb-log-file-size=16M",
            # As in Debian's configuration. Its collation ignores case and accents.
            "--character-set-server=utf8mb4",
            # No test cuts the power, so the wait for the disk would prove nothing.
            "--innodb-flush-log-at-trx-commit=0",
            "--innodb-file-per-table=0",
            "--debug-no-sync",
            *(["--user=root"] if os.geteuid() == 0 else []),
        ]
        subprocess.run(
            [install, *self._options, "--auth-root-authentication-method=normal", "--skip-test-db"],
            check=True,
            capture_output=True,
        )

    def __enter__(self):
        listen = ["--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self.folder}/s"]
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen([self.program, *self._options, *listen], stderr=log)
        wait_until(self._is_ready, "MariaDB to start")
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder)

    def connect(self):
        return pymysql.connect(host="127.0.0.1", port=self.port, user="root", autocommit=True)

    def create_database(self):
        """The SQLAlchemy URL of a new, empty database."""
        name = f"test_{next(self._names)}"
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.execute(f"CREATE DATABASE {name}")
        return f"mysql+pymysql://root@127.0.0.1:{self.port}/{name}"

    def _is_ready(self):
        log = (self.folder / "log").read_text()
        if self.process.poll() is not None:
            raise RuntimeError(log[-2000:])
        return "ready for connections" in log
