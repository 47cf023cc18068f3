"""Builds each saga's plan, and sends it in the way that the job's shape names."""

import base64
import json
import random
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import grpc
import uvloop

from amends import Aborted, AsyncClient, Client, Plan, Saga, Tcc, configure_tracing
from amends.v1 import coordinator_pb2, coordinator_pb2_grpc, transaction_pb2
from benchmarks.programs.load import (
    Job,
    Outcome,
    Tally,
    answer,
    drive_tasks,
    drive_threads,
    jobs,
    saga_id,
)

_PATIENCE = timedelta(seconds=100)


@cache
def _padding(size: int) -> str:
    """Random, so that the database cannot compress it away."""
    return base64.b64encode(random.Random(0).randbytes(size)).decode()[:size]


def steps_of(job: Job, saga: int, names: list[str]) -> Iterator[tuple[str, dict[str, object], str]]:
    """Each step's action, payload and name."""
    refuses = job.refuses(saga)
    for step in range(job.steps):
        payload: dict[str, object] = {
            "saga": saga,
            "step": step,
            "refuse": refuses and step == job.steps - 1,
        }
        if step == 0 and job.is_slow(saga):
            payload["slow"] = True
        if job.payload_bytes:
            rest = len(json.dumps({**payload, "padding": ""}))
            payload["padding"] = _padding(job.payload_bytes - rest)
        yield f"{names[step % len(names)]}.{job.action}", payload, f"step-{step}"


def plan_of(job: Job, saga: int, names: list[str]) -> Plan:
    plan = Tcc("bench") if job.shape == "tcc" else Saga("bench")
    for action, payload, name in steps_of(job, saga, names):
        plan.step(action, payload, name=name, after=() if job.shape == "parallel" else None)
    return plan


class Caller:
    def __init__(self, address: str, names: list[str], business_url: str, ca: str) -> None:
        credentials = grpc.ssl_channel_credentials(Path(ca).read_bytes()) if ca else None
        self._address = address
        self._names = names
        self._business_url = business_url
        self._client = AsyncClient(address, credentials=credentials)
        self._blocking = Client(address, credentials=credentials)
        self._stub: Any = coordinator_pb2_grpc.CoordinatorServiceStub(
            grpc.aio.insecure_channel(address)
        )
        self._shape = ""
        self._relaying = ExitStack()

    async def perform(self, job: Job) -> Tally:
        if job.shape != self._shape:
            self._shape = job.shape
            self._relaying.close()
            if job.shape.startswith("outbox"):
                self._start_relay(polled=job.shape == "outbox-polled")
        match job.shape:
            case "threads":
                return drive_threads(job, self._run_blocking)
            case "outbox" | "outbox-polled":
                return drive_threads(job, self._write_to_outbox)
            case "open":
                return await drive_tasks(job, self._run_open)
            case "unary":
                return await drive_tasks(job, self._run_unary)
            case _:
                return await drive_tasks(job, self._run)

    async def _run(self, job: Job, saga: int) -> Outcome:
        plan = plan_of(job, saga, self._names)
        result = await self._client.run(plan, id=saga_id(saga), timeout=_PATIENCE)
        return Outcome(result.committed)

    def _run_blocking(self, job: Job, saga: int) -> Outcome:
        plan = plan_of(job, saga, self._names)
        return Outcome(self._blocking.run(plan, id=saga_id(saga), timeout=_PATIENCE).committed)

    async def _run_open(self, job: Job, saga: int) -> Outcome:
        try:
            async with self._client.open(Saga("bench"), id=saga_id(saga)) as transaction:
                for action, payload, name in steps_of(job, saga, self._names):
                    await transaction.step(action, payload, name=name)
                await transaction.commit()
        except Aborted:
            return Outcome(False)
        return Outcome(True)

    async def _run_unary(self, job: Job, saga: int) -> Outcome:
        plan = plan_of(job, saga, self._names).to_proto()
        request = coordinator_pb2.StartRequest(id=saga_id(saga), plan=plan)
        request.wait.FromTimedelta(_PATIENCE)
        response = await self._stub.Start(request)
        return Outcome(response.transaction.state == transaction_pb2.STATE_COMMITTED)

    def _start_relay(self, *, polled: bool) -> None:
        # Imported here, since other callers do without SQLAlchemy.
        from sqlalchemy import create_engine

        from amends.events import Outbox, Relay

        self._engine = create_engine(self._business_url)
        self._relaying.callback(self._engine.dispose)
        self._outbox = Outbox("bench", self._engine)
        self._outbox.create_tables()
        # A relay with an Outbox of its own hears of no commit, as if in another process.
        relayed = Outbox("bench", self._engine) if polled else self._outbox
        self._relaying.enter_context(Relay(relayed, coordinator=self._address))

    def _write_to_outbox(self, job: Job, saga: int) -> Outcome:
        began = time.time()
        with self._engine.begin() as connection:
            plan = plan_of(job, saga, self._names)
            self._outbox.start(plan, id=saga_id(saga), session=connection)
        return Outcome(not job.refuses(saga), queued=began)


async def main() -> None:
    configure_tracing("caller")
    caller = Caller(**json.loads(sys.argv[1]))
    for job in jobs():
        answer(await caller.perform(job))


if __name__ == "__main__":
    uvloop.run(main())
