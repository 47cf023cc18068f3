# mypy: disable-error-code="import-not-found, untyped-decorator"
"""Restate's service. A step may run again, so it writes a dedup row in its own transaction."""

import os
from typing import Any

import restate
from restate.serde import JsonSerde
from sqlalchemy import Connection, create_engine, text

from benchmarks.programs import accounts

engine = create_engine(os.environ["BUSINESS_URL"], pool_size=32)

_CLAIM = text("INSERT INTO done_steps VALUES (:key) ON CONFLICT DO NOTHING RETURNING 1")
# With no serde, the SDK inspects the function's signature at every step.
_JSON = restate.RunOptions(serde=JsonSerde())


def _is_new(connection: Connection, key: str) -> bool:
    return connection.execute(_CLAIM, {"key": key}).first() is not None


def credit(saga: int, step: int, refuse: bool) -> bool:
    if not refuse:
        with engine.begin() as connection:
            if _is_new(connection, f"{saga:012d}.{step}"):
                accounts.credit(connection, saga, step)
    return not refuse


def take_back(saga: int, step: int) -> None:
    with engine.begin() as connection:
        if _is_new(connection, f"{saga:012d}.{step}.undo"):
            accounts.take_back(connection, saga, step)


# These two are coroutines, which spares them the crossing to a thread.
async def do_nothing(saga: int, step: int, refuse: bool) -> bool:
    return not refuse


async def undo_nothing(saga: int, step: int) -> None:
    pass


ACTIONS = {"update": (credit, take_back), "empty": (do_nothing, undo_nothing)}

service = restate.Service("bench")


@service.handler(input_serde=JsonSerde(), output_serde=JsonSerde())
async def run(ctx: restate.Context, request: dict[str, Any]) -> bool:
    do, undo = ACTIONS[request["action"]]
    saga = request["saga"]
    for step in range(accounts.STEPS):
        refuse = request["refuse"] and step == accounts.STEPS - 1
        if not await ctx.run_typed("do", do, _JSON, saga, step, refuse):
            for done in reversed(range(step)):
                await ctx.run_typed("undo", undo, _JSON, saga, done)
            return False
    return True


app = restate.app([service])
