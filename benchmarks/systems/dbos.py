from dataclasses import dataclass

from benchmarks.database import Server
from benchmarks.systems.deployment import Deployment, scalar
from benchmarks.systems.peers import install_peers


@dataclass(frozen=True)
class Dbos:
    processes: int = 1

    def deployment(self, postgres: Server) -> Deployment:
        return DbosDeployment(postgres, self)

    def describe(self) -> str:
        return f"processes: {self.processes}"


class DbosDeployment(Deployment):
    def __init__(self, postgres: Server, setup: Dbos) -> None:
        super().__init__(postgres)
        self.setup = setup

    def start(self) -> None:
        self.create_business()
        self.log = self.new_database("log")
        app = [install_peers().python, "-m", "benchmarks.programs.dbos_app"]
        for index in range(self.setup.processes):
            command = [*app, self.log.url, self.business.url, f"executor-{index}"]
            self.callers.append(self.spawn("application", command, talks=True))
            if index == 0:
                # It creates the tables.
                self.callers[0].receive()
        for caller in self.callers[1:]:
            caller.receive()

    def count_finished(self) -> int:
        query = "SELECT count(*) FROM dbos.workflow_status WHERE status = 'SUCCESS'"
        return int(scalar(self.log, query))
