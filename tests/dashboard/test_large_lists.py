"""Lists give the same rows whichever index they walk, and however little one call may scan."""

import itertools
import random

import pytest
import sqlalchemy as sa

from amends.v1 import coordinator_pb2 as api
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core.times import timestamp
from amends_coordinator.core.uids import make_uid
from amends_coordinator.store import listing
from amends_coordinator.store.log import Log
from amends_coordinator.store.tables import transactions
from benchmarks import pages

CHOICES = {
    "id_prefix": ("a", lambda row: row["id"].startswith("a")),
    "name": ("rare", lambda row: row["name"] == "rare"),
    "states": ([1, 5], lambda row: row["state"] in (1, 5)),
    "stuck": (True, lambda row: row["stuck_ms"]),
    "participant": ("bank", lambda row: row["participant"] == "bank"),
    "started_after": (timestamp(1040), lambda row: row["started_ms"] >= 1040),
    "started_before": (timestamp(1150), lambda row: row["started_ms"] < 1150),
}


def some_rows():
    chance = random.Random(7)
    blank = dict.fromkeys(("step", "action", "last_error"), "") | {"snapshot": b"", "tail": b""}
    blank |= dict.fromkeys(("version", "phase", "part_count", "mode", "token"), 1)
    for number in range(200):
        state = chance.choice([1, 1, 2, 3, 4, 4, 4, 5])
        is_unfinished = state < pb.STATE_COMMITTED
        yield blank | {
            "id": f"{chance.choice('aabé')}{chance.getrandbits(32):x}",
            "uid": make_uid(1000 + number, 0, 0),
            "started_ms": 1000 + number,
            "state": state,
            "name": "rare" if chance.random() < 0.2 else "common",
            "stuck_ms": 1 if is_unfinished and chance.random() < 0.3 else None,
            "participant": chance.choice(["bank", "mail"]) if is_unfinished else "",
        }


def test_every_mix_of_filters_lists_each_match_once_and_in_order(new_database, monkeypatch):
    monkeypatch.setattr(listing, "MAX_SCANNED", 25)
    rows, short_pages = list(some_rows()), 0
    mixes = (mix for size in range(4) for mix in itertools.combinations(CHOICES, size))
    with Log(new_database()) as log:
        log.change(sa.insert(transactions).values(rows))
        for mix in mixes:
            wanted = api.Filter(**{field: CHOICES[field][0] for field in mix})
            matches = [row for row in rows if all(CHOICES[field][1](row) for field in mix)]
            expected = [row["id"] for row in reversed(matches)]
            request, listed = api.ListRequest(filter=wanted, page_size=9), []
            while True:
                page = listing.list_transactions(log, request)
                listed += [each.id for each in page.transactions]
                request.page_token = page.next_page_token
                if not request.page_token:
                    break
                short_pages += len(page.transactions) < 9
            assert listed == (sorted(expected) if "id_prefix" in mix else expected), mix
            stuck = sum(bool(row["stuck_ms"]) for row in matches)
            assert listing.summarize_stuck(log, wanted).total == stuck, mix
    assert short_pages


def test_one_that_finishes_during_a_list_is_listed_once(tmp_path, monkeypatch):
    with Log(f"sqlite:///{tmp_path}/log.db") as log:
        log.change(sa.insert(transactions).values(next(some_rows()) | {"state": pb.STATE_RUNNING}))
        read = log.read

        def read_then_finish(query):
            rows = read(query)
            log.change(sa.update(transactions).values(state=pb.STATE_COMMITTED))
            return rows

        monkeypatch.setattr(log, "read", read_then_finish)
        listed = listing.list_transactions(log, api.ListRequest()).transactions
    assert [each.state for each in listed] == [pb.STATE_COMMITTED]


@pytest.mark.postgres
def test_the_benchmark_can_ask_all_its_questions():
    figures = pages.run("postgresql", count=1000, repeats=1)
    assert {"list --stuck", "show", "page /"} <= figures.keys()
