# mypy: disable-error-code="import-not-found"
"""Calls Restate's ingress over kept-alive connections, with the saga's id as idempotency key."""

import sys

import aiohttp
import uvloop

from benchmarks.programs.load import Job, Outcome, answer, drive_tasks, jobs, saga_id


async def main(ingress: str) -> None:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=600)
    async with aiohttp.ClientSession(ingress, connector=connector, raise_for_status=True) as http:

        async def run(job: Job, saga: int) -> Outcome:
            request = {"action": job.action, "saga": saga, "refuse": job.refuses(saga)}
            headers = {"idempotency-key": saga_id(saga)}
            async with http.post("/bench/run", json=request, headers=headers) as response:
                return Outcome(await response.json())

        for job in jobs():
            answer(await drive_tasks(job, run))


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
