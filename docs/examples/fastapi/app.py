"""An HTTP API that runs a saga for each request, on a participant named "bank"."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Annotated

from fastapi import Depends, FastAPI, Header, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, PositiveInt

from amends import (
    AsyncClient,
    IdReused,
    NotFound,
    Overloaded,
    Saga,
    StillRunning,
    Transaction,
    Unavailable,
)

ANSWER_WITHIN = timedelta(seconds=5)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with AsyncClient(os.environ["AMENDS_COORDINATOR"]) as app.state.amends:
        yield


async def amends_client(request: Request) -> AsyncClient:
    return request.app.state.amends


app = FastAPI(lifespan=lifespan)
Amends = Annotated[AsyncClient, Depends(amends_client)]


class Transfer(BaseModel):
    amount: PositiveInt


@app.post("/transfers")
async def create_transfer(
    transfer: Transfer,
    idempotency_key: Annotated[str, Header(pattern=r"^[A-Za-z0-9-]{1,64}$")],
    amends: Amends,
) -> JSONResponse:
    plan = Saga("transfer").step("bank.debit", transfer).pivot("bank.credit", transfer)
    try:
        result = await amends.run(plan, id=f"transfer-{idempotency_key}", timeout=ANSWER_WITHIN)
    except StillRunning as waiting:
        result = waiting.transaction
    return answer(idempotency_key, result)


@app.get("/transfers/{key}")
async def read_transfer(key: str, amends: Amends) -> JSONResponse:
    return answer(key, await amends.get(f"transfer-{key}"))


def answer(key: str, result: Transaction) -> JSONResponse:
    if not result.finished:
        return JSONResponse({"state": result.state}, 202, {"Location": f"/transfers/{key}"})
    if failure := result.failure:
        return JSONResponse({"state": result.state, "code": failure.code or failure.kind}, 422)
    return JSONResponse({"state": result.state})


@app.exception_handler(IdReused)
async def key_reused(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "This key belongs to another transfer."}, 409)


@app.exception_handler(NotFound)
async def not_found(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "There is no such transfer."}, 404)


@app.exception_handler(Unavailable)
@app.exception_handler(Overloaded)
async def try_again(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "Repeat this, with the same key."}, 503, {"Retry-After": "1"})
