"""The processes of a chaos run. Each is reached through a proxy, whose connections can be cut."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import sqlalchemy as sa

from tests.chaos.bank import TABLES
from tests.support.coordinator import Coordinator
from tests.support.freezing import frozen, signal_all
from tests.support.ports import held_port
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy
from tests.support.waiting import is_listening, wait_until

ROOT = Path(__file__).resolve().parents[2]
BANKS = ("east", "west")
NODES = ("node-1", "node-2", "node-3")
REPLICAS = tuple(f"{bank}-{number}" for bank in BANKS for number in (1, 2))
DATABASES = ("log-database", "bank-database")


class Replica:
    def __init__(self, log_path, port, bank, url, *flags):
        self.process = None
        self._log_path = log_path
        self._port = port
        self._arguments = [bank, f"127.0.0.1:{port}", url, *flags]

    @property
    def log(self):
        return self._log_path.read_text()

    def start(self):
        with self._log_path.open("ab") as log:
            command = [sys.executable, "-m", "tests.chaos.bank", *self._arguments]
            self.process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)

        def listening():
            if self.process.poll() is not None:
                raise RuntimeError(f"The bank exited: {self.log[-2000:]}")
            return is_listening(self._port)

        wait_until(listening, "a bank to listen")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)


class Database(Postgres):
    def __init__(self, port):
        # Processes die here, but the machine does not, so what was written stays without fsync.
        super().__init__(fsync="off")
        self.port = port

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def kill(self):
        with frozen(self.process) as family:
            signal_all(family, signal.SIGKILL)
        self.process.wait()
        wait_until(lambda: not any(map(_is_alive, family)), "PostgreSQL's processes to end")

    def end_sessions(self):
        with self.connect() as connection:
            connection.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname LIKE 'test%'"
            )


class World:
    """Three nodes on default settings, two banks of two replicas, and two PostgreSQL servers."""

    def __init__(self, folder, *, careless=False):
        self.folder = Path(folder)
        self.members = {}
        self.proxies = {}
        # "log", and each bank's name.
        self.urls = {}
        self._flags = ["careless"] if careless else []

    def __enter__(self):
        with ExitStack() as self._stack:
            self._start_databases()
            self._start_programs()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def addresses(self):
        return [self._address(name) for name in NODES]

    def query(self, database, statement):
        engine = sa.create_engine(self.urls[database], poolclass=sa.NullPool)
        with engine.begin() as connection:
            result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None

    def _start_databases(self):
        ports = {name: self._stack.enter_context(held_port()) for name in DATABASES}
        for name, port in ports.items():
            self.members[name] = self._stack.enter_context(Database(port))
        self._add_proxy("log-database", ports["log-database"])
        self.urls["log"] = self.members["log-database"].create_database()
        for bank in BANKS:
            self.urls[bank] = self.members["bank-database"].create_database()
            self.query(bank, TABLES)

    def _start_programs(self):
        ports = {name: self._stack.enter_context(held_port()) for name in REPLICAS + NODES}
        for name, port in ports.items():
            self._add_proxy(name, port)
        participants = {}
        for bank in BANKS:
            names = [name for name in REPLICAS if name.startswith(bank)]
            participants[bank] = "ipv4:" + ",".join(map(self._address, names))
            for name in names:
                self.members[name] = Replica(
                    self.folder / f"{name}.log", ports[name], bank, self.urls[bank], *self._flags
                )
        log = sa.make_url(self.urls["log"]).set(port=self.proxies["log-database"].port)
        for name in NODES:
            listen = f"127.0.0.1:{ports[name]}"
            self.members[name] = Coordinator(self.folder, participants, str(log), listen=listen)
        programs = [self.members[name] for name in ports]
        for program in programs:
            self._stack.callback(lambda program=program: program.process and program.kill())
        # All at once, so they also race to create their tables.
        with ThreadPoolExecutor(len(programs)) as threads:
            list(threads.map(lambda program: program.start(), programs))

    def _add_proxy(self, name, port):
        self.proxies[name] = self._stack.enter_context(Proxy(port))

    def _address(self, name):
        return f"127.0.0.1:{self.proxies[name].port}"


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
