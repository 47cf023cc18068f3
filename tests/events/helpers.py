import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

from sqlalchemy import Column, Integer, MetaData, String, Table, func, select, table
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from amends.events import Inbox, Outbox, _ids
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]

# No key but the line's number, so a handler that ran twice would show.
notes = Table(
    "notes",
    MetaData(),
    Column("line", Integer, primary_key=True),
    Column("text", String(300)),
)


def note(session, text):
    return session.execute(notes.insert().values(text=text))


def noted(engine):
    with engine.connect() as connection:
        return connection.scalars(select(notes.c.text).order_by(notes.c.line)).all()


def wait_for_notes(engine, count):
    wait_until(lambda: len(noted(engine)) >= count, f"{count} notes")
    return noted(engine)


def rows_in(engine, name, where=None):
    query = select(func.count()).select_from(table(name))
    with engine.connect() as connection:
        return connection.scalar(query if where is None else query.where(where))


def new_outbox(service, engine, **options):
    outbox = Outbox(service, engine, **options)
    outbox.create_tables()
    return outbox


def noting_inbox(outbox, *types, **options):
    """An inbox that notes the payload of each event."""
    inbox = Inbox(outbox, **options)
    inbox.on(*types)(lambda ctx, text: note(ctx.session, text))
    return inbox


def publish(engine, outbox, type, payload=None, saga=None):
    with Session(engine) as session, session.begin():
        return outbox.publish(type, payload, session=session, saga=saga)


def wait_until_empty(outbox):
    wait_until(lambda: not outbox.backlog().waiting, "the outbox to empty")


def dead_letters(server, broker, count):
    stream = f"{broker.prefix}_dead"
    wait_until(lambda: len(server.messages(stream)) >= count, f"{count} dead letters")
    return server.messages(stream)


def let_time_pass(monkeypatch, duration):
    """Move the clock of this process's outboxes, inboxes and relays."""
    nanoseconds = round(duration.total_seconds() * 1e9)
    monkeypatch.setattr(_ids, "time", SimpleNamespace(time_ns=lambda: time.time_ns() + nanoseconds))


class Detour:
    """A broker on which events of one type take longer: they reach it once `open` is set."""

    def __init__(self, broker, type):
        self.broker = broker
        self.type = type
        self.open = threading.Event()

    def link(self):
        link = self.broker.link()
        publish = link.publish

        async def publish_unless_held(message, id):
            if message.topic == self.type and not self.open.is_set():
                raise RuntimeError("This event is held up.")
            await publish(message, id)

        link.publish = publish_unless_held
        return link


def run_module(module, *arguments, env=None):
    """What it prints. It must succeed."""
    ended = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        cwd=ROOT,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def url_of(engine):
    return engine.url.render_as_string(hide_password=False)


def async_twin(engine):
    """An async engine on the same database."""
    driver = {"sqlite": "aiosqlite", "postgresql": "psycopg_async"}.get(engine.name, "asyncmy")
    return create_async_engine(engine.url.set(drivername=f"{engine.name}+{driver}"))
