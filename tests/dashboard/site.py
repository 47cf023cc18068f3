import html
import re
from urllib.parse import parse_qs, urlencode

from amends import Saga
from tests.client.bank import Money
from tests.monitoring.outside import STICKY
from tests.support.coordinator import Coordinator
from tests.support.waiting import wait_until

CALLER, OPERATOR = "the-callers-token", "the-operators-token"


def dashboard_coordinator(folder, bank, **settings):
    settings = {**STICKY, "dashboard_listen": "auto", "step_timeout": "30s", **settings}
    return Coordinator(folder, {"bank": bank.address}, **settings)


def page_of(id):
    return f"/transaction?{urlencode({'id': id})}"


def listed_ids(text):
    links = re.findall(r'<td class="id"><a href="/transaction\?([^"]*)"', text)
    return [parse_qs(html.unescape(query))["id"][0] for query in links]


def start_stuck(client, id, name="notice", **options):
    """The bank's "notify" must be broken."""
    client.start(Saga(name).retriable("bank.notify", Money(1), **options), id=id)
    wait_until(lambda: client.get(id).stuck)


def start_pending(client, id):
    plan = Saga("loan").step("bank.debit", Money(7)).step("bank.approve", "a private request")
    client.start(plan, id=id)
    wait_until(lambda: "pending" in [event.kind for event in client.get(id).history])
