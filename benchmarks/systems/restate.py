import json
import urllib.request
from dataclasses import dataclass
from typing import Any

from sqlalchemy import text

from benchmarks.database import Server
from benchmarks.processes import HOST, free_port, wait_until
from benchmarks.systems.deployment import Deployment
from benchmarks.systems.peers import install_peers


@dataclass(frozen=True)
class Restate:
    workers: int = 1
    # Its default is 24. Fewer make larger batches on a small machine.
    partitions: int = 24

    def deployment(self, postgres: Server) -> Deployment:
        return RestateDeployment(postgres, self)

    def describe(self) -> str:
        return f"workers: {self.workers}; partitions: {self.partitions}"


class RestateDeployment(Deployment):
    def __init__(self, postgres: Server, setup: Restate) -> None:
        super().__init__(postgres)
        self.setup = setup
        self._admin_port = free_port()

    def start(self) -> None:
        peers = install_peers()
        ingress_port, service_port = free_port(), free_port()
        server = self.spawn(
            "server",
            [peers.restate_server, "--no-logo", "--bind-ip", HOST, "--advertised-host", HOST],
            {
                "RESTATE_DISABLE_TELEMETRY": "true",
                "RESTATE_LISTEN_MODE": "tcp",
                "RESTATE_BIND_PORT": str(free_port()),
                "RESTATE_ADMIN__BIND_ADDRESS": f"{HOST}:{self._admin_port}",
                "RESTATE_INGRESS__BIND_ADDRESS": f"{HOST}:{ingress_port}",
                "RESTATE_DEFAULT_NUM_PARTITIONS": str(self.setup.partitions),
                # By default it logs several lines for each invocation.
                "RESTATE_LOG_FILTER": "warn",
                # A worker is chosen by connection, so one connection would leave the others idle.
                "RESTATE_WORKER__INVOKER__HTTP2_STREAMS_PER_CONNECTION_LIMIT": (
                    "128" if self.setup.workers == 1 else "16"
                ),
            },
        )
        self.create_business()
        with self.business.begin() as connection:
            connection.execute(text('CREATE TABLE done_steps (key text COLLATE "C" PRIMARY KEY)'))
        service = self.spawn(
            "service",
            [peers.python, "-m", "granian", "benchmarks.programs.restate_app:app"],
            {
                "BUSINESS_URL": str(self.business.url),
                "GRANIAN_HOST": HOST,
                "GRANIAN_PORT": str(service_port),
                "GRANIAN_INTERFACE": "asginl",
                "GRANIAN_HTTP": "2",
                "GRANIAN_LOOP": "uvloop",
                "GRANIAN_WORKERS": str(self.setup.workers),
                "GRANIAN_BACKPRESSURE": "4096",
            },
        )
        caller = [peers.python, "-m", "benchmarks.programs.restate_caller"]
        self.callers = [
            self.spawn("caller", [*caller, f"http://{HOST}:{ingress_port}"], talks=True)
        ]
        self.callers[0].receive()
        service.wait_for_port(service_port)
        server.wait_for_port(ingress_port)

        def registers() -> bool:
            server.check()
            try:
                self._admin("deployments", {"uri": f"http://{HOST}:{service_port}"})
                self.count_finished()
            except OSError:
                return False
            return True

        wait_until(registers, "Restate to register the service", pause=0.1)

    def count_finished(self) -> int:
        query = "SELECT count(*) AS n FROM sys_invocation_status WHERE status = 'completed'"
        return int(self._admin("query", {"query": query})["rows"][0]["n"])

    def _admin(self, path: str, body: object) -> Any:
        request = urllib.request.Request(
            f"http://{HOST}:{self._admin_port}/{path}",
            json.dumps(body).encode(),
            {"content-type": "application/json", "accept": "application/json"},
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=60) as response:
            return json.load(response)
