# mypy: disable-error-code="import-not-found, untyped-decorator"
"""DBOS: caller, workflow and steps in one process, with no queue, which is its shortest path."""

import sys

from dbos import DBOS, SetWorkflowID, SQLAlchemyDatasource

from benchmarks.programs import accounts
from benchmarks.programs.load import Job, Outcome, answer, drive_threads, jobs, saga_id

LOG_URL, BUSINESS_URL, EXECUTOR = sys.argv[1:]
POOL_SIZE = 32

DBOS(
    config={
        "name": "bench",
        "system_database_url": LOG_URL,
        "sys_db_pool_size": POOL_SIZE,
        # By default it pays a round trip for each connection that it takes from the pool.
        "db_engine_kwargs": {"pool_pre_ping": False},
        "executor_id": EXECUTOR,
        "log_level": "WARNING",
    }
)
business = SQLAlchemyDatasource.create(BUSINESS_URL, engine_kwargs={"pool_size": POOL_SIZE})


# Its default is SERIALIZABLE, which costs more than the level that the other systems run at.
@business.transaction(isolation_level="READ COMMITTED")
def credit(saga: int, step: int, refuse: bool) -> bool:
    if not refuse:
        accounts.credit(business.sql_session(), saga, step)
    return not refuse


@business.transaction(isolation_level="READ COMMITTED")
def take_back(saga: int, step: int) -> None:
    accounts.take_back(business.sql_session(), saga, step)


@DBOS.step()
def do_nothing(saga: int, step: int, refuse: bool) -> bool:
    return not refuse


@DBOS.step()
def undo_nothing(saga: int, step: int) -> None:
    pass


ACTIONS = {"update": (credit, take_back), "empty": (do_nothing, undo_nothing)}


@DBOS.workflow()
def workflow(action: str, saga: int, refuse: bool) -> bool:
    do, undo = ACTIONS[action]
    for step in range(accounts.STEPS):
        if not do(saga, step, refuse and step == accounts.STEPS - 1):
            for done in reversed(range(step)):
                undo(saga, done)
            return False
    return True


def run(job: Job, saga: int) -> Outcome:
    with SetWorkflowID(saga_id(saga)):
        return Outcome(workflow(job.action, saga, job.refuses(saga)))


if __name__ == "__main__":
    DBOS.launch()
    for job in jobs():
        answer(drive_threads(job, run))
    DBOS.destroy()
