import logging

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from amends import Client
from tests.client.fixtures import id, running_bank
from tests.dashboard.site import CALLER, OPERATOR, dashboard_coordinator
from tests.monitoring.outside import announced
from tests.support.programs import require_program

__all__ = ["id"]

_PATIENCE_MS = 60_000


@pytest.fixture(scope="package")
def running(tmp_path_factory):
    with running_bank(tmp_path_factory.mktemp("bank")) as bank:
        yield bank


@pytest.fixture
def bank(running, caplog):
    # The participant logs each failure.
    caplog.set_level(logging.CRITICAL, logger="amends")
    running.broken = {"notify": "the mail server is down"}
    return running


@pytest.fixture(scope="package")
def coordinator(tmp_path_factory, running):
    """With no credentials, as on a developer's machine."""
    folder = tmp_path_factory.mktemp("open")
    trace_url = "http://127.0.0.1:1/trace/{trace_id}"
    with dashboard_coordinator(folder, running, trace_url=trace_url) as coordinator:
        yield coordinator


@pytest.fixture(scope="package")
def guarded(tmp_path_factory, running):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "operators").write_text(OPERATOR)
    tokens = {"caller_token": CALLER, "operator_token_file": folder / "operators"}
    with dashboard_coordinator(folder, running, **tokens) as coordinator:
        yield coordinator


@pytest.fixture
def client(coordinator, bank):
    with Client(coordinator.address) as client:
        yield client


@pytest.fixture
def guarded_client(guarded, bank):
    with Client(guarded.address, token=OPERATOR) as client:
        yield client


@pytest.fixture
def url(coordinator):
    return announced(coordinator, "Dashboard")


@pytest.fixture
def web(url):
    """It asks as the dashboard's own pages do."""
    with httpx.Client(base_url=url, headers={"Origin": url}, trust_env=False, timeout=60) as web:
        yield web


# Playwright keeps an event loop running in this thread, which other modules' tests cannot share.
@pytest.fixture(scope="module")
def browser():
    chromium = require_program("chromium")
    expect.set_options(timeout=_PATIENCE_MS)
    options = [
        "--no-sandbox",
        "--no-proxy-server",
        "--disable-background-networking",
        # No name resolves, but for one that plays another site's.
        "--host-resolver-rules=MAP elsewhere.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=options)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A script's error fails the test."""
    with browser.new_context(timezone_id="Asia/Tokyo") as context:
        context.set_default_timeout(_PATIENCE_MS)
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []
