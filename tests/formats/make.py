"""Writes down what this release stores: `python -m tests.formats.make NAME` for a new format."""

import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from amends import Client, Retry, Saga, Tcc
from tests.support.coordinator import Coordinator
from tests.support.ledger import Ledger
from tests.support.postgres import Postgres
from tests.support.waiting import wait_until

# They have all passed by the time that the files are read.
DEADLINE = timedelta(seconds=20)
ONCE = Retry(max_attempts=1)


def saga(payload=None):
    return Saga("plan", deadline=DEADLINE).step("ledger.work", payload, name="a", retry=ONCE)


def leave_in_every_state(client, ledger):
    client.run(saga({"pad": "x" * 5000, "label": "large"}), id="finished")
    client.start(saga().step("ledger.work", {"pending": True}, name="b"), id="pending")
    opened = Tcc("plan", deadline=DEADLINE).step("ledger.hold", name="a").to_proto()
    opened.open = True
    client.start(opened, id="open")
    ledger.hold_reply("pivoting", "execute", "b")
    client.start(saga().pivot("ledger.work", name="b"), id="pivoting")
    ledger.fail("confirming", "confirm", "a")
    client.start(Tcc("plan").step("ledger.hold", name="a", retry=ONCE), id="confirming")
    ledger.fail("undoing", "compensate", "a")
    client.start(saga().step("ledger.work", {"refuse": True}, name="b"), id="undoing")
    ledger.wait_for_effect("pivoting", "do b")
    wait_until(lambda: client.get("confirming").stuck and client.get("undoing").stuck)
    wait_until(lambda: client.get("pending").progress("b", str))
    wait_until(lambda: client.get("open").steps["a"].state == "done")


def dump_sqlite(path):
    with closing(sqlite3.connect(path)) as database:
        return "\n".join(database.iterdump()) + "\n"


def dump_postgres(server, url):
    command = [server.bin / "pg_dump", "--inserts", "--no-owner", url.replace("+psycopg", "")]
    lines = subprocess.check_output(command, text=True).splitlines()
    return "".join(f"{line}\n" for line in lines if line and not line.startswith(("--", "\\")))


def main(name):
    target = Path(__file__).parent / name
    target.mkdir(exist_ok=True)
    with Postgres() as server:
        for kind, url in (("sqlite", None), ("postgres", server.create_database())):
            with tempfile.TemporaryDirectory() as folder, Ledger(folder) as ledger:
                with (
                    Coordinator(folder, {"ledger": ledger.address}, url) as coordinator,
                    Client(coordinator.address) as client,
                ):
                    leave_in_every_state(client, ledger)
                log = dump_postgres(server, url) if url else dump_sqlite(f"{folder}/amends.db")
                (target / f"{kind}-log.sql").write_text(log)
                (target / f"{kind}-ledger.sql").write_text(dump_sqlite(f"{folder}/ledger.db"))


if __name__ == "__main__":
    main(sys.argv[1])
