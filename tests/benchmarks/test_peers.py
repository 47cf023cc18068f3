import pytest

from benchmarks.database import Server
from benchmarks.programs.load import Job
from benchmarks.systems.dbos import Dbos
from benchmarks.systems.restate import Restate
from tests.support.programs import require_program


@pytest.mark.postgres
@pytest.mark.slow
@pytest.mark.parametrize("setup", [Dbos(), Restate(partitions=1)], ids=["dbos", "restate"])
def test_a_peer_installs_and_passes_the_audit(postgres, setup):
    require_program("npm")
    deployment = setup.deployment(Server(postgres))
    try:
        deployment.start()
        for action in ("empty", "update"):
            run = deployment.run(Job(action=action, concurrency=4, limit=20, seconds=60))
            assert (run.sagas, run.aborted) == (20, 2)
    finally:
        deployment.close()
