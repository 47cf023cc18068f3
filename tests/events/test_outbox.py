"""Starts through the outbox, to a real coordinator and a real participant."""

import asyncio
import subprocess
import sys
from datetime import timedelta

import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from amends import Client, NotFound, Participant, Refuse, Saga
from amends.events import Outbox, Relay
from tests.events import dying_service
from tests.events.helpers import (
    ROOT,
    async_twin,
    new_outbox,
    note,
    noted,
    notes,
    rows_in,
    run_module,
    url_of,
    wait_for_notes,
    wait_until_empty,
)
from tests.support.coordinator import Coordinator
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def effects(tmp_path_factory):
    """The participant's database. Each step that runs leaves a note there."""
    folder = tmp_path_factory.mktemp("effects")
    engine = create_engine(f"sqlite:///{folder}/effects.db", connect_args={"timeout": 30})
    notes.create(engine)
    yield engine
    engine.dispose()


@pytest.fixture(scope="module")
def coordinator(effects, tmp_path_factory):
    participant = Participant("notes", effects)
    participant.create_tables()
    outbox = new_outbox("notes", effects)

    @participant.transactional("add")
    def add(ctx, text: str):
        note(ctx.session, text)

    @add.compensate
    def remove(ctx, text: str, output):
        note(ctx.session, f"undone {text}")

    @participant.transactional("hand_on")
    def hand_on(ctx, text: str):
        outbox.start(adding(text), id=text, session=ctx.session)
        if text == "refused":
            raise Refuse("No")

    hand_on.compensate(lambda ctx, text, output: None)

    with participant.start("127.0.0.1:0") as server:
        folder = tmp_path_factory.mktemp("coordinator")
        with Coordinator(folder, participants={"notes": server.address}) as node:
            yield node


@pytest.fixture
def client(coordinator, effects):
    with effects.begin() as connection:
        connection.execute(notes.delete())
    with Client(coordinator.address) as client:
        yield client


def adding(text):
    return Saga("note").step("notes.add", text)


def start(engine, outbox, plan, id):
    with Session(engine) as session, session.begin():
        outbox.start(plan, id=id, session=session)


def test_a_commit_starts_the_saga_and_a_rollback_does_not(engine, coordinator, client, effects):
    outbox = new_outbox("shop", engine)
    with Relay(outbox, coordinator=coordinator.address), Session(engine) as session:
        outbox.start(adding("rolled back"), id=f"{engine.name}-rollback", session=session)
        session.rollback()
        outbox.start(adding("committed"), id=f"{engine.name}-commit", session=session)
        session.commit()
        wait_until_empty(outbox)
    assert client.wait(f"{engine.name}-commit").committed
    with pytest.raises(NotFound):
        client.get(f"{engine.name}-rollback")
    assert noted(effects) == ["committed"]
    assert rows_in(engine, "amends_outbox") == 0


def test_an_async_session_starts_a_saga(engine, coordinator, client):
    id = f"{engine.name}-async"

    async def scenario(engine):
        outbox = new_outbox("shop", engine)
        async with Relay(outbox, coordinator=coordinator.address):
            async with AsyncSession(engine) as session, session.begin():
                await outbox.start_async(adding("async"), id=id, session=session)
            await asyncio.to_thread(wait_until_empty, outbox)
        await engine.dispose()

    asyncio.run(scenario(async_twin(engine)))
    assert client.wait(id).committed


def test_a_step_starts_another_saga_together_with_its_own_record(coordinator, client, effects):
    outbox = Outbox("notes", effects)
    with Relay(outbox, coordinator=coordinator.address):
        assert not client.run(Saga("first").step("notes.hand_on", "refused")).committed
        assert client.run(Saga("first").step("notes.hand_on", "handed on")).committed
        wait_until_empty(outbox)
    assert client.wait("handed on").committed
    assert noted(effects) == ["handed on"]


def test_bad_starts_block_no_others(engine, coordinator, client, effects, caplog):
    outbox = new_outbox("shop", engine)
    taken = client.run(adding("first"), id=f"{engine.name}-taken").id
    start(engine, outbox, Saga("late").pivot("notes.add", "x").step("notes.add", name="y"), "order")
    start(engine, outbox, adding("another plan"), taken)
    start(engine, outbox, Saga("early").step("stranger.add"), "stranger")
    start(engine, outbox, adding("first"), taken)
    start(engine, outbox, adding("good"), f"{engine.name}-good")
    with Relay(outbox, coordinator=coordinator.address):
        assert wait_for_notes(effects, 2) == ["first", "good"]
        wait_until(lambda: "'stranger' is not delivered yet" in caplog.text)
    parked = {start.id: start.error for start in outbox.parked()}
    assert parked.keys() == {"order", taken}
    assert "pivot" in parked["order"]
    assert (outbox.backlog().waiting, outbox.backlog().parked) == (1, 2)


def test_a_service_killed_at_any_point_starts_each_committed_saga_once(
    engine, coordinator, client, effects
):
    new_outbox("any", engine)
    printed = run_module(dying_service.__name__, url_of(engine), coordinator.address)
    runs = {f"run{number}": Outbox(f"run{number}", engine) for number in range(int(printed))}

    def started():
        prefix = f"{engine.name}-"
        return {row.id.removeprefix(prefix) for row in client.list(id_prefix=f"{prefix}run")}

    committed = {run for run in runs if f"{run} written" in noted(engine)}
    still_in_outbox = {run for run, outbox in runs.items() if outbox.backlog().waiting}
    # The deaths fell before the commit, before the start was sent, and before it was deleted.
    assert runs.keys() - committed
    assert still_in_outbox - started()
    assert still_in_outbox & started()

    for outbox in runs.values():
        with Relay(outbox, coordinator=coordinator.address):
            wait_until_empty(outbox)
    assert started() == committed
    assert all(client.wait(f"{engine.name}-{run}").committed for run in committed)
    assert sorted(noted(effects)) == sorted(f"{run} applied" for run in committed)


RELAY = """
import sys
from datetime import timedelta
from amends.events import Outbox, Relay
Relay(Outbox("shop", sys.argv[1]), coordinator=sys.argv[2], lease=timedelta(seconds=1)).run()
"""


@pytest.mark.postgres
@pytest.mark.parametrize("database_kind", ["postgres"])
def test_killing_relays_and_the_coordinator_under_traffic_loses_and_repeats_nothing(
    engine, coordinator, client, effects
):
    outbox = new_outbox("shop", engine)
    command = [sys.executable, "-W", "error", "-c", RELAY, url_of(engine), coordinator.address]
    relays = [subprocess.Popen(command, cwd=ROOT) for _ in range(3)]
    ids = []

    def write(count):
        for _ in range(count):
            ids.append(f"traffic-{len(ids)}")
            start(engine, outbox, adding(ids[-1]), ids[-1])

    try:
        write(1)
        wait_until_empty(outbox)
        write(40)
        relays[0].kill()
        write(40)
        coordinator.kill()
        write(40)
        relays[1].kill()
        coordinator.start()
        write(40)
        wait_until_empty(outbox)
        relays[2].terminate()
        assert relays[2].wait(60) == 0
    finally:
        for relay in relays:
            relay.kill()
            relay.wait()
    assert all(client.wait(id, timeout=timedelta(seconds=90)).committed for id in ids)
    assert sorted(noted(effects)) == sorted(ids)
