import html
import re
import subprocess
import sys
from urllib.parse import urlencode

import httpx
import pytest

from amends import Client, Saga, Tcc
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core.times import timestamp
from amends_coordinator.dashboard import graph
from amends_coordinator.dashboard.rendering import span
from amends_coordinator.dashboard.timeline import Axis, Bar, Timeline
from amends_coordinator.dashboard.trends import Trends
from amends_coordinator.monitoring.tally import PlanTally, Tally
from tests.client.bank import Money
from tests.dashboard.site import (
    dashboard_coordinator,
    listed_ids,
    page_of,
    start_pending,
    start_stuck,
)
from tests.monitoring.outside import announced
from tests.support.waiting import wait_until


def test_search_narrows_by_each_field(web, client, id):
    client.run(Saga(id).step("bank.debit", Money(1)), id=f"{id}-paid")
    client.run(Saga(id).step("bank.debit", Money(500)), id=f"{id}-refused")
    start_stuck(client, f"{id}-stuck", name=id)
    start_pending(client, f"{id}-waiting")

    def found(**fields):
        text = web.get("/search", params={"id": id, **fields}).text
        return [each.removeprefix(f"{id}-") for each in listed_ids(text)]

    assert found() == found(since="1h") == ["paid", "refused", "stuck", "waiting"]
    assert found(id="", name=id) == ["stuck", "refused", "paid"]
    assert found(state="aborted") == ["refused"]
    assert found(state="unfinished") == found(participant="bank") == ["stuck", "waiting"]
    assert found(state="stuck") == found(error="MAIL server") == ["stuck"]
    assert found(action="approve", phase="execute") == ["waiting"]
    assert found(until="1h") == found(phase="confirm") == found(error="%") == []
    assert web.get("/find", params={"q": id}).headers["location"] == f"/search?id={id}"


def test_the_next_page_keeps_a_filter_that_was_given_as_an_age(web, client, id):
    for number in range(55):
        client.start(Saga(id).step("bank.echo", number), id=f"{id}-{number}")
    first = web.get("/search", params={"name": id, "since": "1h"}).text
    [onward] = re.findall(r'<a href="([^"]+)" rel="next"', first)
    second = web.get(html.unescape(onward)).text
    assert listed_ids(first + second) == [f"{id}-{number}" for number in reversed(range(55))]
    assert 'rel="next"' not in second


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/search?state=stuk", 400, "is none of: stuck, unfinished"),
        ("/search?since=yesterday", 400, "is not a time"),
        ("/search?until=0001-01-01T00:00Z", 200, "Nothing matches"),
        ("/search?name=%00", 400, "NUL"),
        ("/search?name=%ff%ed%a0%80", 200, "Nothing matches"),
        ("/search?page=stale", 400, "page token"),
        ("/find?q=%00", 400, "NUL"),
        ("/transaction", 400, "id"),
        ("/transaction?id=absent", 404, "There is no transaction"),
        (f"/transaction?id={'x' * 300}", 400, "255"),
        ("/?window=ever", 200, "Overview"),
        ("/elsewhere", 404, "no such page"),
    ],
)
def test_a_bad_address_is_explained(web, path, status, words):
    response = web.get(path)
    assert (response.status_code, words in response.text) == (status, True)
    assert "frame-ancestors 'none'" in response.headers["content-security-policy"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("outcome=done", "needs a note"),
        ("note=x", "is none of"),
        ("outcome=compensated&note=x", "can now only be done or failed"),
        ("outcome=failed&note=x&output=1", "Only a done step"),
        ("outcome=done&note=%ff", "cannot be read"),
        pytest.param("note=" + "x" * 2**22, "larger than", id="huge"),
    ],
)
def test_a_bad_form_is_explained_and_changes_nothing(web, client, id, body, words):
    start_stuck(client, id)
    response = web.post(f"/transaction/resolve?id={id}&step=bank.notify", content=body)
    assert (response.status_code, words in response.text) == (400, True)
    assert client.get(id).history[-1].kind == "stuck"


def test_an_action_that_came_too_late_says_so(web, client, id):
    client.run(Saga("pay").step("bank.debit", Money(1)), id=id)
    for action, words in (("abort", "came too late"), ("retry", "already finished")):
        assert words in web.post(f"/transaction/{action}?id={id}", follow_redirects=True).text


def test_retrying_all_touches_only_those_that_match(web, client, bank, id):
    for name in ("chosen", "other"):
        start_stuck(client, f"{id}-{name}", name=f"{id}-{name}")
    bank.broken = {}
    web.post(f"/stuck/retry?{urlencode({'name': f'{id}-chosen'})}", data={"note": "mended"})
    wait_until(lambda: "Retried 1 of 1" in (text := web.get("/").text) and "<progress" not in text)
    assert client.wait(f"{id}-chosen").committed
    assert client.get(f"{id}-other").history[-1].kind == "stuck"


def test_each_kind_of_wait_and_payload_is_described(web, client, bank, id):
    bank.broken = {"confirm hold_debit": "the ledger is closed"}
    plan = Tcc("hold").step("bank.hold_debit", Money(1))
    plan.on_abort("bank.echo", b"\x00\xff", name="raw").on_abort("bank.echo", timestamp(1000))
    client.start(plan, id=id)
    wait_until(lambda: client.get(id).stuck)
    text = web.get(page_of(id)).text
    for words in ('value="confirmed"', "2 bytes: 00 ff", "google.protobuf.Timestamp"):
        assert words in text

    client.pause("bank")
    try:
        client.start(Saga("pay").step("bank.debit", Money(1)), id=f"{id}-2")
        wait_until(lambda: "as soon as the participant" in web.get(page_of(f"{id}-2")).text)
    finally:
        client.resume("bank")


def test_deciding_a_restored_transaction_needs_consent(tmp_path, bank, id):
    with dashboard_coordinator(tmp_path, bank) as node, Client(node.address) as client:
        client.start(pb.Plan(name="empty", open=True), id=id)
        node.stop()
        restore = [sys.executable, "-m", "amends_coordinator", "restore"]
        subprocess.run(restore, env=node.env, check=True, capture_output=True)
        node.start()
        url = announced(node, "Dashboard")
        with httpx.Client(
            base_url=url, headers={"Origin": url}, trust_env=False, timeout=60
        ) as web:
            assert 'name="override_restored"' in web.get(page_of(id)).text
            commit = f"/transaction/commit?id={id}"
            assert "restored backup" in web.post(commit).text
            assert web.post(commit, data={"override_restored": "on"}).is_redirect
        assert client.wait(id).committed


def test_a_large_transaction_is_shown_in_parts(web, client, id):
    plan = Saga("wide").step("bank.echo", "y" * 900_000, name="large")
    for number in range(249):
        plan.step("bank.echo", number, name=f"step-{number}", after=[])
    client.run(plan, id=id)
    first, last = (web.get(f"{page_of(id)}&steps={number}").text for number in ("x", 99))
    assert "With 250 steps, it is too large to draw" in first
    assert "898,002 more characters" in first
    assert len(first) < 300_000
    assert (first.count("<details"), last.count("<details")) == (100, 50)


def steps(*specs):
    return [pb.StepStatus(name=name, kind=kind, after=list(after)) for name, kind, after in specs]


def test_the_graph_shows_the_order_of_stages_and_no_needless_arrow():
    undoable, pivot, retriable, on_abort = range(1, 5)
    plan = steps(
        ("a", undoable, ""),
        ("b", undoable, "a"),
        ("c", undoable, "ab"),
        ("d", undoable, ""),
        ("x", on_abort, ""),
        ("p", pivot, ""),
        ("r", retriable, "a"),
    )
    follows = graph.predecessors(plan)
    assert (follows["p"], follows["r"], follows["x"]) == (["c", "d"], ["p"], [])
    drawing = graph.draw(plan)
    at = {box.step.name: box for box in drawing.boxes}
    assert at["d"].x == at["a"].x < at["b"].x < at["c"].x < at["p"].x < at["r"].x
    assert at["x"].y > max(at[name].y for name in "abcdpr")
    assert len(drawing.arrows) == 5


def test_a_bar_begins_when_its_step_was_free_to_run():
    happened = [
        (pb.EVENT_KIND_STARTED, "", 0),
        (pb.EVENT_KIND_DONE, "a", 10),
        (pb.EVENT_KIND_ATTEMPT_FAILED, "b", 15),
        (pb.EVENT_KIND_FAILED, "b", 30),
        (pb.EVENT_KIND_COMPENSATED, "b", 40),
        (pb.EVENT_KIND_COMPENSATED, "a", 70),
        (pb.EVENT_KIND_DONE, "x", 80),
    ]
    transaction = pb.Transaction(
        steps=steps(("a", 1, ""), ("b", 1, "a"), ("x", pb.STEP_KIND_ON_ABORT, "")),
        history=[pb.Event(kind=kind, step=step, time=timestamp(ms)) for kind, step, ms in happened],
    )
    timeline = Timeline(transaction, now=3_600_000)
    assert timeline.bars == {
        "a": [Bar("done", 0, 10), Bar("compensated", 40, 70)],
        "b": [Bar("failed", 10, 30), Bar("compensated", 30, 40)],
        "x": [Bar("done", 70, 80)],
    }
    assert timeline.marks == {"b": [("error", 15)]}
    # The hour of waiting since does not squeeze them.
    axis = timeline.axis
    assert axis.shortened == [(80, 3_600_000)]
    assert (axis.left(48), axis.width(0, 24)) == ("50.00%", "25.00%")
    assert (axis.elapsed_ms(50), axis.elapsed_ms(100)) == pytest.approx((48, 3_600_000))
    assert Axis([5]).left(5) == "0.00%"


def test_trends_count_only_their_window():
    tally, now = Tally(), [1_200_000]
    trends = Trends(tally, lambda: now[0])
    plan = tally.plans["order"] = PlanTally()
    for _ in range(7200):
        plan.started += 1
        plan.committed.add(40)
        now[0] += 1000
        # It awaits nothing, so it needs no event loop.
        next(trends.sample().__await__(), None)
    for window, seconds, bar_seconds in (("5 min", 295, 5), ("1 hour", 3540, 60)):
        trend = trends.over(window)
        assert trend.total.started == trend.seconds == seconds
        assert [bar.committed for bar in trend.bars] == [bar_seconds] * 59 + [0]
        assert 25 < trend.total.duration_ms(0.5) < 50
    tally.plans["idle"] = PlanTally()
    assert [name for name, _ in trends.over("5 min").plans] == ["order"]


def test_durations_read_naturally():
    written = [span(ms) for ms in (-3, 0.4, 99.6, 1250, 9990, 90_000, 3 * 86_400_000)]
    assert written == ["0 ms", "0.4 ms", "100 ms", "1.2 s", "10 s", "1.5 min", "3 d"]
