"""A participant on the SDK, written as the docs show and on its default settings."""

import asyncio
import json
import sys
import time
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy.ext.asyncio import create_async_engine

from amends import AsyncContext, Context, Participant, Refuse, Tls, configure_tracing
from benchmarks.programs import accounts
from benchmarks.programs.load import CONTENDED_LOCKS, NAP_SECONDS, SLOW_SECONDS


@dataclass
class Entry:
    saga: int
    step: int
    refuse: bool
    slow: bool = False
    padding: str = ""

    def check(self) -> None:
        if self.refuse:
            raise Refuse("The caller asked for a refusal.", code="told_to")


def add_actions(service: Participant) -> None:
    def undo_nothing(ctx: Context, entry: Entry, output: object) -> None:
        pass

    def take_back(ctx: Context, entry: Entry, output: object) -> None:
        accounts.take_back(ctx.session, entry.saga, entry.step)

    @service.transactional("empty")
    def empty(ctx: Context, entry: Entry) -> None:
        entry.check()
        if entry.slow:
            time.sleep(SLOW_SECONDS)

    @service.transactional("nap")
    def nap(ctx: Context, entry: Entry) -> None:
        time.sleep(NAP_SECONDS)

    @service.external("external-nap")
    async def external_nap(ctx: AsyncContext, entry: Entry) -> None:
        await asyncio.sleep(NAP_SECONDS)

    @service.transactional("update")
    def update(ctx: Context, entry: Entry) -> None:
        entry.check()
        accounts.credit(ctx.session, entry.saga, entry.step)

    @service.transactional("output")
    def output(ctx: Context, entry: Entry) -> dict[str, int]:
        entry.check()
        accounts.credit(ctx.session, entry.saga, entry.step)
        return accounts.entry(entry.saga, entry.step)

    @service.transactional("locked")
    def locked(ctx: Context, entry: Entry) -> None:
        entry.check()
        if entry.step == 0:
            ctx.lock(f"lock:{entry.saga % CONTENDED_LOCKS}", wait=timedelta(seconds=5))
        accounts.credit(ctx.session, entry.saga, entry.step)

    for idle in (empty, nap, external_nap):
        idle.compensate(undo_nothing)
    for crediting in (update, output, locked):
        crediting.compensate(take_back)

    @service.transactional("reserve")
    def reserve(ctx: Context, entry: Entry) -> None:
        entry.check()
        accounts.move(ctx.session, entry.saga, entry.step, held=1, paid=0)

    @reserve.confirm
    def pay(ctx: Context, entry: Entry, output: object) -> None:
        accounts.move(ctx.session, entry.saga, entry.step, held=-1, paid=1)

    @reserve.compensate
    def release(ctx: Context, entry: Entry, output: object) -> None:
        accounts.move(ctx.session, entry.saga, entry.step, held=-1, paid=0)

    @service.external("external")
    def external(ctx: Context, entry: Entry) -> None:
        entry.check()
        ctx.on_done(lambda session: accounts.credit(session, entry.saga, entry.step))

    @external.compensate
    def undo_external(ctx: Context, entry: Entry, output: object) -> None:
        if ctx.was_done:
            ctx.on_done(lambda session: accounts.take_back(session, entry.saga, entry.step))


def add_async_actions(service: Participant) -> None:
    @service.transactional("update")
    async def update(ctx: AsyncContext, entry: Entry) -> None:
        entry.check()
        await ctx.session.run_sync(accounts.credit, entry.saga, entry.step)

    @update.compensate
    async def take_back(ctx: AsyncContext, entry: Entry, output: object) -> None:
        await ctx.session.run_sync(accounts.take_back, entry.saga, entry.step)


def serve(name: str, address: str, url: str, is_async: bool, tls: list[str]) -> None:
    configure_tracing(name)
    service = Participant(name, create_async_engine(url) if is_async else url)
    (add_async_actions if is_async else add_actions)(service)
    service.create_tables()
    service.serve(address, tls=Tls(*tls) if tls else None)


if __name__ == "__main__":
    serve(**json.loads(sys.argv[1]))
