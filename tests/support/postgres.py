import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.programs import require_program
from tests.support.waiting import free_port, wait_until


class Postgres:
    """A throwaway PostgreSQL server on loopback. `settings` go on its command line."""

    def __init__(self, **settings):
        self.bin = Path(require_program("initdb", "/usr/lib/postgresql/*/bin")).resolve().parent
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="amends-postgres-"))
        self.settings = {"max_connections": 300, **settings}
        self.process = None
        self._names = itertools.count()
        self._as_user = []
        if os.geteuid() == 0:
            # PostgreSQL will not run as root. Popen's own `user=` needs a full fork, in which
            # gRPC's threads now and then abort the child.
            self._as_user = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"]
            shutil.chown(self.folder, "postgres")
        initdb = [self.bin / "initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8"]
        subprocess.run(
            [*self._as_user, *initdb, "--no-sync"], cwd=self.folder, check=True, capture_output=True
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        options = [f"--{name}={value}" for name, value in self.settings.items()]
        command = [self.bin / "postgres", "-D", "data", "-h", "127.0.0.1", "-k", "", *options]
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                [*self._as_user, *command, "-p", str(self.port)], cwd=self.folder, stderr=log
            )
        wait_until(self._answers, "PostgreSQL to start")

    def stop(self):
        """As a crash would: no checkpoint, and recovery at the next start."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def connect(self, database="postgres"):
        return psycopg.connect(
            host="127.0.0.1", port=self.port, user="postgres", dbname=database, autocommit=True
        )

    def create_database(self):
        """The SQLAlchemy URL of a new, empty database."""
        name = f"test_{next(self._names)}"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql+psycopg://postgres@127.0.0.1:{self.port}/{name}"

    def _answers(self):
        if self.process.poll() is not None:
            raise RuntimeError((self.folder / "log").read_text()[-2000:])
        try:
            self.connect().close()
        except psycopg.OperationalError:
            return False
        return True
