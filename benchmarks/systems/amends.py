# mypy: disable-error-code="no-untyped-call"
import json
import sys
import time
from dataclasses import dataclass
from typing import Literal

import sqlalchemy as sa

from amends.v1.transaction_pb2 import STATE_ABORTED, STATE_COMMITTED
from amends_coordinator.core.uids import uid_floor
from amends_coordinator.store.tables import transactions
from benchmarks.audit import AuditError
from benchmarks.database import Server
from benchmarks.processes import HOST, Process, free_port, wait_until
from benchmarks.programs.load import Job, Tally
from benchmarks.systems.deployment import Deployment, scalar
from tests.support.certificates import Authority

# The exporters' default is 5 s, which would move the end of one run's spans into the next.
_EXPORT_DELAY_MS = 250

_t = transactions.c


@dataclass(frozen=True)
class Amends:
    # "sdk" and "async" keep dedup records. "plain" and "unary" store nothing; "unary" lacks Batch.
    participant: Literal["sdk", "async", "plain", "unary"] = "sdk"
    # Different participants, which take the steps in turn.
    participants: int = 1
    # Processes that share each participant's load.
    replicas: int = 1
    nodes: int = 1
    sqlite: bool = False
    tls: bool = False
    traced: bool = False
    commit_delay_ms: int = 0

    @property
    def uses_sdk(self) -> bool:
        return self.participant in ("sdk", "async")

    def deployment(self, postgres: Server) -> "AmendsDeployment":
        return AmendsDeployment(postgres, self)

    def describe(self) -> str:
        kind = "SDK" if self.uses_sdk else "plain"
        return f"{kind} participants: {self.participants * self.replicas}"


class AmendsDeployment(Deployment):
    def __init__(self, postgres: Server, setup: Amends) -> None:
        super().__init__(postgres)
        self.setup = setup
        self.node_ports = [free_port() for _ in range(setup.nodes)]
        self.participant_ports = {
            f"service{index}": [free_port() for _ in range(setup.replicas)]
            for index in range(setup.participants)
        }
        self._env: dict[str, str] = {}
        self.count_from_now()
        self._ca = ""
        # The servers' certificate and key.
        self._tls: list[str] = []

    def start(self) -> None:
        self.create_business(sqlite=self.setup.sqlite)
        self.log = self.new_database("log", sqlite=self.setup.sqlite)
        if delay := self.setup.commit_delay_ms:
            # PostgreSQL then sleeps before each flush of its WAL, holding the lock that a slow
            # disk would hold, so that commits queue and group just as they would behind one.
            for setting in (f"commit_delay = {delay * 1000}", "commit_siblings = 0"):
                self.postgres.execute(f"ALTER DATABASE {self.log.url.database} SET {setting}")
        if self.setup.tls:
            authority = Authority(self.folder)
            server = authority.issue("server")
            self._ca = str(authority.certificate)
            self._tls = [str(server.certificate), str(server.key)]
        if self.setup.traced:
            self._start_trace_sink()
        listeners = self._spawn_participants()
        self.callers = [self._spawn_caller(port) for port in self.node_ports]
        for process, port in listeners:
            process.wait_for_port(port)
        self.start_coordinators()
        for caller in self.callers:
            caller.receive()

    def start_coordinators(self) -> None:
        command = [sys.executable, "-m", "amends_coordinator", "serve", "--database", self.log.url]
        trust = {"ca": self._ca} if self._ca else {}
        participants = {
            name: {"address": "ipv4:" + ",".join(f"{HOST}:{port}" for port in ports), **trust}
            for name, ports in self.participant_ports.items()
        }
        env = {**self._env, "AMENDS_PARTICIPANTS": json.dumps(participants)}
        if self._tls:
            env["AMENDS_TLS_CERTIFICATE"], env["AMENDS_TLS_KEY"] = self._tls
        nodes = [
            self.spawn("coordinator", [*command, "--listen", f"{HOST}:{port}"], env)
            for port in self.node_ports
        ]
        for node, port in zip(nodes, self.node_ports, strict=True):
            node.wait_for_port(port)

    def count_from_now(self) -> None:
        """Leave what the log holds so far out of the audits."""
        self._is_counted = _t.uid >= uid_floor(int(time.time() * 1000))

    def count_outcomes(self, condition: sa.ColumnElement[bool]) -> tuple[int, int]:
        """How many committed, and how many aborted."""
        query = sa.select(sa.func.count()).where(condition, _t.state == sa.bindparam("state"))
        with self.log.connect() as connection:
            committed, aborted = (
                connection.execute(query, {"state": state}).scalar_one()
                for state in (STATE_COMMITTED, STATE_ABORTED)
            )
        return committed, aborted

    def count_finished(self) -> int:
        return sum(self.count_outcomes(self._is_counted))

    def settle(self, job: Job, tallies: list[Tally]) -> float:
        """A caller that writes to an outbox hears no more, so its times come from the log."""
        if not (queued := tallies[0].queued):
            return super().settle(job, tallies)
        is_recent = _t.uid >= uid_floor(int(min(queued.values()) * 1000))
        wait_until(
            lambda: sum(self.count_outcomes(is_recent)) >= len(queued), "the outbox", pause=0.1
        )
        with self.log.connect() as connection:
            query = sa.select(_t.id, _t.started_ms, _t.finished_ms).where(
                is_recent, _t.state.in_([STATE_COMMITTED, STATE_ABORTED])
            )
            rows = connection.execute(query).all()
        # The log rounds its times down to a millisecond.
        tallies[0].latencies = [(row.started_ms + 0.5) / 1000 - queued[row.id] for row in rows]
        finished: float = max(row.finished_ms + 1 for row in rows) / 1000
        return finished - time.time() + time.monotonic()

    def audit(self) -> None:
        super().audit()
        if (aborted := self.count_outcomes(self._is_counted)[1]) != self.ledger.aborted:
            raise AuditError(
                f"The log holds {aborted} aborts, and the callers counted {self.ledger.aborted}."
            )
        if not self.setup.uses_sdk:
            return
        if scalar(self.business, "SELECT count(*) FROM amends_locks"):
            raise AuditError("A lock has outlived its transaction.")
        records = scalar(self.business, "SELECT count(*) FROM amends_steps")
        if records < self.ledger.committed_steps:
            raise AuditError(
                f"There are {records} dedup records for {self.ledger.committed_steps} steps."
            )

    def spans_per_saga(self) -> float:
        """Over all runs so far, once no more arrive."""
        counts = [-1]

        def has_settled() -> bool:
            self._sink.send("")
            counts.append(int(self._sink.receive()))
            return 0 < counts[-1] == counts[-2]

        wait_until(has_settled, "the spans", pause=4 * _EXPORT_DELAY_MS / 1000)
        return counts[-1] / (self.ledger.committed + self.ledger.aborted)

    def _start_trace_sink(self) -> None:
        port = free_port()
        self._sink = self.spawn("collector", _program("trace_sink", f"{HOST}:{port}"), talks=True)
        self._sink.wait_for_port(port)
        self._env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{HOST}:{port}",
            "OTEL_METRICS_EXPORTER": "none",
            "OTEL_BSP_SCHEDULE_DELAY": str(_EXPORT_DELAY_MS),
        }

    def _spawn_participants(self) -> list[tuple[Process, int]]:
        listeners = []
        for name, ports in self.participant_ports.items():
            for port in ports:
                command = self._participant_command(name, f"{HOST}:{port}")
                listeners.append((self.spawn("participant", command, self._env), port))
        return listeners

    def _participant_command(self, name: str, address: str) -> list[str]:
        if not self.setup.uses_sdk:
            return _program("plain_participant", address, self.setup.participant)
        arguments = {
            "name": name,
            "address": address,
            "url": str(self.business.url),
            "is_async": self.setup.participant == "async",
            "tls": self._tls,
        }
        return _program("sdk_participant", json.dumps(arguments))

    def _spawn_caller(self, port: int) -> Process:
        arguments = {
            "address": f"{HOST}:{port}",
            "names": list(self.participant_ports),
            "business_url": str(self.business.url),
            "ca": self._ca,
        }
        command = _program("amends_caller", json.dumps(arguments))
        return self.spawn("caller", command, self._env, talks=True)


def _program(name: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.programs.{name}", *arguments]
