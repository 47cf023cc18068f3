"""A service that kills itself at each point in turn: `python -m tests.events.dying_service`.

Run N is a forked process with the outbox "runN". It writes a note and a start or an event, relays
them, and dies by SIGKILL at its Nth point. The first run that has no Nth point ends the sweep.
"""

import itertools
import os
import signal
import sys
import traceback
from datetime import timedelta

from sqlalchemy import create_engine, event
from sqlalchemy.orm import Session

from amends import Saga
from amends.events import Inbox, Outbox, Relay
from amends.events.nats import Nats
from tests.events.helpers import note, noted, wait_until_empty
from tests.support.waiting import wait_until

# Short, since the relay that comes after a death must sit it out.
LEASE_SECONDS = 2


def plan(run):
    return Saga("note").step("notes.add", f"{run} applied")


def inbox_of(outbox):
    inbox = Inbox(outbox)
    inbox.on(outbox.service)(lambda ctx, run: note(ctx.session, f"{run} applied"))
    return inbox


def die_at(number, engine):
    """The points are before each statement that writes, and before and after each commit."""
    points = itertools.count()

    def point():
        if next(points) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    @event.listens_for(engine, "before_cursor_execute")
    def before_statement(connection, cursor, statement, *_):
        if statement.startswith(("INSERT", "UPDATE", "DELETE")):
            point()

    def commit(connection, do_commit=engine.dialect.do_commit):
        point()
        do_commit(connection)
        point()

    engine.dialect.do_commit = commit


def live(number, url, address, prefix=None):
    run = f"run{number}"
    engine = create_engine(url)
    die_at(number, engine)
    outbox = Outbox(run, engine)
    with Session(engine) as session, session.begin():
        note(session, f"{run} written")
        if prefix is None:
            outbox.start(plan(run), id=f"{engine.name}-{run}", session=session)
        else:
            outbox.publish(run, run, saga=run, session=session)
    lease = timedelta(seconds=LEASE_SECONDS)
    if prefix is None:
        with Relay(outbox, coordinator=address, lease=lease):
            wait_until_empty(outbox)
    else:
        with Relay(inbox_of(outbox), broker=Nats(address, prefix=prefix), lease=lease):
            wait_until(lambda: f"{run} applied" in noted(engine))
            wait_until_empty(outbox)


def sweep(*arguments):
    for number in itertools.count():
        if not (child := os.fork()):
            try:
                live(number, *arguments)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code != -signal.SIGKILL:
            print(number + 1)
            return code
    return None


if __name__ == "__main__":
    sys.exit(sweep(*sys.argv[1:]))
