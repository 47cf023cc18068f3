"""The dashboard as an operator uses it, in Chromium."""

import re
import threading
from contextlib import contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from amends import Client, Saga, Tcc
from tests.client.bank import Money
from tests.dashboard.site import (
    CALLER,
    OPERATOR,
    dashboard_coordinator,
    page_of,
    start_pending,
    start_stuck,
)
from tests.monitoring.outside import announced
from tests.support.waiting import wait_until

pytestmark = pytest.mark.browser

TRACE_ID = "4c1f9a7be2d04e58a3b6f0c97d21e845"


def act(page, button, within=None, **fields):
    """Open a button's form, fill it in and send it."""
    (within or page).get_by_role("button", name=button, exact=True).click()
    form = page.get_by_role("dialog")
    for name, text in fields.items():
        form.locator(f"[name={name}]").fill(text)
    form.locator("footer button").last.click()


def test_an_id_leads_to_its_graph_timeline_and_trace(page, url, client, id):
    plan = (
        Saga("transfer")
        .step("bank.debit", Money(1), name="open")
        .step("bank.debit", Money(2), name="left", after=["open"])
        .step("bank.credit", Money(3), name="right", after=["open"])
        .pivot("bank.refuse", "sold out")
    )
    client.start(plan, id=id, traceparent=f"00-{TRACE_ID}-00f067aa0ba902b7-01")
    result = client.wait(id)
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    page.goto(url)
    page.get_by_role("searchbox").fill(f" {id} ")
    page.keyboard.press("Enter")

    expect(page.locator("#state")).to_have_text("aborted")
    expect(page.locator("#failure")).to_contain_text("bank.refuse was refused. no: sold out")
    expect(page.locator(".box .word")).to_have_text(["compensated"] * 3 + ["failed"])
    first, left, right, pivot = (box.bounding_box() for box in page.locator(".box rect").all())
    assert first["x"] < left["x"] == right["x"] < pivot["x"]
    assert left["y"] + left["height"] < right["y"]
    expect(page.locator(".arrow")).to_have_count(4)
    expect(page.locator(".lanes rect")).to_have_count(7)
    expect(page.locator("#history tbody tr")).to_have_count(len(result.history))
    in_tokyo = result.start_time.astimezone(ZoneInfo("Asia/Tokyo"))
    expect(page.locator("#facts time")).to_have_text(f"{in_tokyo:%Y-%m-%d %H:%M:%S}")
    trace = page.get_by_role("link", name="Trace")
    expect(trace).to_have_attribute("href", f"http://127.0.0.1:1/trace/{TRACE_ID}")
    assert all(address.startswith(url) for address in requests)
    assert complaints == []


def test_a_page_follows_its_transaction_and_keeps_what_is_open(page, url, client, bank, id):
    start_pending(client, id)
    page.goto(url + page_of(id))
    expect(page.locator("#active")).to_contain_text("Waiting on execute bank.approve")
    page.locator("summary", has_text="bank.approve").click()
    page.get_by_role("button", name="Abort", exact=True).click()
    page.get_by_role("dialog").get_by_label("Note").fill("half a thought")

    bank.approved.add(id)
    client.wake(id)

    expect(page.locator("#history")).to_contain_text("committed")
    expect(page.locator("pre", has_text='"approved"')).to_be_visible()
    expect(page.get_by_role("dialog").get_by_label("Note")).to_have_value("half a thought")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#state")).to_have_text("committed")


def test_retry_and_abort_go_into_the_history_with_who_and_why(page, url, client, bank, id):
    start_stuck(client, id)
    page.goto(url + page_of(id))
    expect(page.locator("#active")).to_contain_text("the mail server is down")
    bank.broken = {}
    act(page, "Retry now", note="Mail is back", actor="on-call")
    expect(page.locator("#state")).to_have_text("committed")
    expect(page.locator("#history")).to_contain_text("Mail is back by on-call")

    start_pending(client, f"{id}-2")
    page.goto(url + page_of(f"{id}-2"))
    act(page, "Abort", note="The customer rang")
    expect(page.locator("#state")).to_have_text("aborted")
    # The browser remembered the name.
    expect(page.locator("#history")).to_contain_text("The customer rang by on-call")
    assert bank.journal(f"{id}-2") == ["debit", "undo debit"]


def test_a_mistake_in_resolving_is_shown_in_the_form(page, url, client, id):
    start_stuck(client, id, timeout=timedelta(seconds=3))
    page.goto(url + page_of(id))
    page.get_by_role("button", name="Resolve", exact=True).click()
    form = page.get_by_role("dialog")
    form.get_by_label("it took effect").check()
    form.get_by_label("Note").fill("Sent by hand")
    form.get_by_label("Output").fill("{'sent': True}")
    form.get_by_role("button", name="Resolve bank.notify").click()
    expect(form.get_by_role("alert")).to_contain_text("This is not JSON")

    form.get_by_label("Output").fill('{"sent": true}')
    form.get_by_role("button", name="Resolve bank.notify").click()
    expect(page.locator("#state")).to_have_text("committed")
    assert client.get(id).output("bank.notify", dict) == {"sent": True}


def test_an_open_transaction_can_be_committed(page, url, client, bank, id):
    plan = Tcc("transfer").step("bank.hold_debit", Money(1)).to_proto()
    plan.open = True
    client.start(plan, id=id)
    page.goto(url + page_of(id))
    act(page, "Commit")
    expect(page.locator("#state")).to_have_text("committed")
    assert bank.journal(id) == ["hold_debit", "confirm hold_debit"]


def test_the_overview_leads_from_a_cause_to_its_cure_and_says_when_it_is_stale(
    page, tmp_path, bank, id
):
    with dashboard_coordinator(tmp_path, bank) as node, Client(node.address) as client:
        page.goto(announced(node, "Dashboard"))
        expect(page.locator("#latest")).to_contain_text("The log has no transactions")
        for number, amount in enumerate([1, 1, 1, 500]):
            client.run(Saga("pay").step("bank.debit", Money(amount)), id=f"{id}-{number}")
        for number in range(25):
            client.start(Saga("notice").retriable("bank.notify", Money(1)), id=f"{id}-n{number}")

        tiles = ["29", "75.0%", re.compile(r"\d m?s"), "25", "25"]
        expect(page.locator(".tiles strong")).to_have_text(tiles)
        expect(page.locator("#plans tr", has_text="pay")).to_contain_text(re.compile(r"4\s+3\s+1"))
        expect(page.locator(".chart rect[data-tone=committed]").first).to_be_attached()

        act(page, "Pause", note="Deploying", actor="on-call")
        expect(page.locator("#participants")).to_contain_text("paused by on-call: Deploying")
        act(page, "Resume")
        expect(page.get_by_role("button", name="Pause", exact=True)).to_be_visible()

        page.get_by_role("link", name="execute bank.notify").click()
        expect(page.locator("#results h2").first).to_have_text("25 stuck")
        bank.broken = {}
        act(page, "Retry all", note="Rolled back")
        expect(page.locator("#bulk")).to_contain_text("Retried 25 of 25")
        expect(page.locator("#results")).to_contain_text("Nothing matches.")
        wait_until(lambda: bank.counts(f"{id}-n") == {"notify": 25})

        assert node.stop() == 0
        expect(page.locator("#offline")).to_contain_text("This page is out of date")
        assert "Traceback" not in node.log


def test_users_text_stays_text(page, url, client, bank, id):
    markup = "\"'><img src=x class=injected></pre></title></text>{{7*7}}"
    hostile_id = f"../{id}?a=b&c=%41#{markup}"
    bank.broken = {"notify": markup}
    plan = (
        Saga(markup)
        .step("bank.rate", markup, name=markup)
        .step("bank.echo", {"text": markup}, name="\u202eesrever")
        .retriable("bank.notify", Money(1), name=f"stuck {markup}")
    )
    client.start(plan, id=hostile_id)
    wait_until(lambda: client.get(hostile_id).stuck)

    def assert_only_text():
        expect(page.locator("main")).to_contain_text(markup)
        assert page.locator(".injected").count() == 0

    page.goto(url)
    assert_only_text()
    page.goto(f"{url}/search")
    page.get_by_label("Plan").fill(markup)
    page.get_by_role("button", name="Search").click()
    expect(page).to_have_url(re.compile("name="))
    expect(page.get_by_label("Plan")).to_have_value(markup)
    assert_only_text()
    page.get_by_role("link", name=hostile_id).click()
    expect(page.locator("h1")).to_have_text(hostile_id)
    expect(page.locator("#data")).to_contain_text("\\u202eesrever")
    bank.broken = {}
    act(page, "Retry now", note=markup, actor=markup)
    expect(page.locator("#history")).to_contain_text(f"{markup} by {markup}")
    assert_only_text()
    page.goto(url + page_of(markup.replace("'", "")))
    assert page.locator(".injected").count() == 0
    expect(page.locator("#problem")).to_contain_text("<img src=x class=injected>")


def test_signing_in_returns_to_the_page_and_shows_what_the_token_allows(
    page, guarded, guarded_client, id
):
    start_pending(guarded_client, id)

    def sign_in(token):
        page.get_by_label("Token").fill(token)
        page.get_by_role("button", name="Sign in").click()

    address = announced(guarded, "Dashboard") + page_of(id)
    page.goto(address)
    sign_in("a guess")
    expect(page.locator("#problem")).to_contain_text("not one of the coordinator's tokens")
    sign_in(CALLER)
    expect(page.locator("h1")).to_have_text(id)
    expect(page.get_by_role("button", name="Wake")).to_be_visible()
    assert page.get_by_role("button", name=re.compile("Retry|Resolve")).count() == 0
    assert "a private request" not in page.content()

    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("h1")).to_have_text("Sign in")
    page.goto(address)
    sign_in(OPERATOR)
    expect(page.locator("#data")).to_contain_text("a private request")


@contextmanager
def another_site(html):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(html.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.mark.parametrize("host", ["elsewhere.test", "127.0.0.1"])
def test_another_page_can_link_to_it_but_not_post_to_it_or_frame_it(page, url, client, id, host):
    start_pending(client, id)
    abort = f"{url}/transaction/abort?id={id}"
    html = f"""<a href="{url}{page_of(id)}">look</a> <iframe src="{url}{page_of(id)}"></iframe>
        <form method="post" action="{abort}"><button>win</button></form>"""
    with another_site(html) as port:
        page.goto(f"http://{host}:{port}")
        [frame] = page.main_frame.child_frames
        assert id not in frame.content()
        page.evaluate("u => fetch(u, {method: 'POST', mode: 'no-cors'}).catch(() => {})", abort)
        with page.expect_response(abort) as answer:
            page.get_by_role("button").click()
        assert answer.value.status == 403

        page.goto(f"http://{host}:{port}")
        page.get_by_role("link").click()
        expect(page.locator("#state")).to_have_text("running")
    assert client.get(id).decision == "undecided"


def test_a_name_that_was_pointed_at_this_machine_gets_nothing(page, url):
    response = page.goto(url.replace("127.0.0.1", "elsewhere.test"))
    assert response.status == 421
    assert "http_hosts" in response.text()
