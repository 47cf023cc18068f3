"""Who may see and do what, on the dashboard and on the metrics endpoint."""

import socket
import ssl
import subprocess
import sys

import httpx
import pytest

from amends import Client
from amends_coordinator.monitoring import web as ports
from amends_coordinator.settings import SettingsError, load_settings
from tests.dashboard.site import (
    CALLER,
    OPERATOR,
    dashboard_coordinator,
    page_of,
    start_pending,
    start_stuck,
)
from tests.monitoring.outside import announced, get
from tests.support.certificates import Authority
from tests.support.coordinator import Coordinator
from tests.support.waiting import free_port, wait_until


@pytest.fixture
def visitor(guarded):
    url = announced(guarded, "Dashboard")
    with httpx.Client(base_url=url, headers={"Origin": url}, trust_env=False, timeout=60) as web:
        yield web


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_a_stranger_sees_and_changes_nothing(visitor, guarded, guarded_client, id):
    start_pending(guarded_client, id)
    for headers in ({}, bearer("a guess")):
        for path in ("/", "/search", f"/find?q={id}", page_of(id), "/static/%2e%2e/pages.py"):
            response = visitor.get(path, headers=headers)
            assert response.status_code == (404 if "static" in path else 401)
            assert "loan" not in response.text
        assert visitor.post(f"/transaction/abort?id={id}", headers=headers).status_code == 401
        assert get(announced(guarded, "Metrics"), headers=headers).status_code == 401
    assert guarded_client.get(id).decision == "undecided"
    assert get(announced(guarded, "Metrics"), headers=bearer(CALLER)).status_code == 200


def test_payloads_outputs_and_progress_are_for_operators(visitor, guarded_client, id):
    start_pending(guarded_client, id)
    as_caller, as_operator = (
        visitor.get(page_of(id), headers=bearer(token)).text for token in (CALLER, OPERATOR)
    )
    assert "bank.approve" in as_caller
    for private in ("a private request", "amount", "&#34;net&#34;", "queue"):
        assert private in as_operator
        assert private not in as_caller


def test_a_caller_cannot_do_what_only_operators_may(visitor, guarded_client, id):
    start_stuck(guarded_client, id)
    history = guarded_client.get(id).history
    form = {"outcome": "done", "note": "why not", "override_restored": "on"}
    for path in (
        f"/transaction/retry?id={id}",
        f"/transaction/resolve?id={id}&step=bank.notify",
        f"/transaction/abort?id={id}",
        "/participant/pause?name=bank",
        "/participant/resume?name=bank",
        "/stuck/retry",
        "/stuck/stop",
    ):
        assert visitor.post(path, data=form, headers=bearer(CALLER)).status_code == 403, path
    assert guarded_client.get(id).history == history


def test_a_session_holds_no_token_and_ends_with_its_token_or_a_sign_out(visitor, guarded):
    file = guarded.folder / "operators"
    file.write_text(f"{OPERATOR}\nshort-lived")
    wait_until(lambda: visitor.post("/sign-in", data={"token": "short-lived"}).is_redirect)
    assert visitor.get("/").status_code == 200
    file.write_text(OPERATOR)
    wait_until(lambda: visitor.get("/").status_code == 401)

    cookie = visitor.post("/sign-in", data={"token": OPERATOR}).headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert OPERATOR not in cookie
    copied = {"Cookie": cookie.partition(";")[0]}
    assert visitor.get("/", headers=copied).status_code == 200
    visitor.post("/sign-out")
    assert visitor.get("/", headers=copied).status_code == 401


@pytest.mark.parametrize("target", ["//elsewhere.test", "/\\elsewhere.test", "/\t/a", "http://a"])
def test_signing_in_never_leads_to_another_site(visitor, target):
    response = visitor.post("/sign-in", params={"next": target}, data={"token": CALLER})
    assert response.headers["location"] == "/"


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Origin": "null"},
        {"Origin": "http://["},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_a_post_must_show_that_it_comes_from_the_dashboard(web, headers):
    del web.headers["Origin"]
    assert web.post("/participant/pause?name=bank", headers=headers).status_code == 403


def test_no_get_changes_anything(web, client, id):
    start_pending(client, id)
    assert web.get(f"/transaction/abort?id={id}").status_code == 405
    assert client.get(id).decision == "undecided"


def test_only_known_host_names_are_answered(tmp_path, bank):
    with dashboard_coordinator(tmp_path, bank, http_hosts="Amends.Internal") as node:
        for url in (announced(node, "Dashboard"), announced(node, "Metrics")):
            for host in ("localhost:1", "[::1]:1", "amends.internal", "127.0.0.1"):
                assert get(url, headers={"Host": host}).status_code == 200
            for host in ("elsewhere.test", "localhost.elsewhere.test", "127.0.0.1.test", "[", ""):
                assert get(url, headers={"Host": host}).status_code == 421


def test_client_certificates_name_the_operator(tmp_path, bank, id):
    authority = Authority(tmp_path)
    server = authority.issue("server")
    tls = {
        "tls_certificate": server.certificate,
        "tls_key": server.key,
        "tls_client_ca": authority.certificate,
        "operator_names": "on-call",
    }

    def showing(name):
        context = ssl.create_default_context(cafile=authority.certificate)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if name:
            identity = authority.issue(name)
            context.load_cert_chain(identity.certificate, identity.key)
        return context

    credentials = authority.channel_credentials(authority.issue("orders"))
    with (
        dashboard_coordinator(tmp_path, bank, **tls) as node,
        Client(node.address, credentials=credentials) as client,
    ):
        url, metrics = announced(node, "Dashboard"), announced(node, "Metrics")
        start_stuck(client, id)
        for address in (url, metrics):
            assert address.startswith("https://")
            assert get(address, verify=showing("orders")).status_code == 200
            with pytest.raises(httpx.TransportError):
                get(address, verify=showing(None))
        for name, status in (("orders", 403), ("on-call", 303)):
            with httpx.Client(verify=showing(name), trust_env=False, timeout=60) as web:
                response = web.post(f"{url}/transaction/retry?id={id}", headers={"Origin": url})
            assert response.status_code == status
        assert [e.actor for e in client.get(id).history if e.actor] == ["dashboard (on-call)"]


@pytest.mark.parametrize("setting", ["dashboard_listen", "metrics_listen"])
def test_an_address_beyond_loopback_needs_what_the_api_needs(setting):
    with pytest.raises(SettingsError, match="can be reached from other machines"):
        load_settings(None, {setting: "0.0.0.0:7480", "operator_token": "in-the-clear"})
    assert load_settings(None, {setting: "0.0.0.0:7480", "insecure": True})
    assert getattr(load_settings(None, {setting: False}), setting) == "off"
    with pytest.raises(SettingsError, match='Write HOST:PORT, "auto" or "off"'):
        load_settings(None, {setting: "7480"})


def test_the_usual_port_goes_with_the_usual_api_port_and_is_never_fought_over(monkeypatch):
    usual = free_port()
    monkeypatch.setitem(ports.USUAL_PORTS, "dashboard_listen", usual)
    elsewhere, default = load_settings(None, {"listen": "127.0.0.1:0"}), load_settings(None, {})
    claims = [ports.claim_port(each, "dashboard_listen") for each in (elsewhere, default, default)]
    for claim in claims:
        claim.listener.close()
    assert [claim.url == f"http://127.0.0.1:{usual}" for claim in claims] == [False, True, False]


def test_a_port_that_was_asked_for_and_is_taken_is_an_error(tmp_path, coordinator, url):
    taken = url.removeprefix("http://")
    with pytest.raises(RuntimeError, match=f"dashboard_listen: cannot listen on {taken}") as caught:
        Coordinator(tmp_path, dashboard_listen=taken).start()
    assert "Traceback" not in str(caught.value)
    with pytest.raises(RuntimeError, match="perhaps by another coordinator"):
        Coordinator(tmp_path, dashboard_listen=taken, listen=coordinator.address).start()


def test_without_the_extra_there_are_metrics_and_a_hint(tmp_path):
    program = (
        "import sys; sys.modules.update(starlette=None, uvicorn=None, jinja2=None);"
        "from amends_coordinator.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "serve", "--listen", "127.0.0.1:0"]
    env = Coordinator(tmp_path, dashboard_listen="auto").env
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            metrics, hint = process.stderr.readline(), process.stderr.readline()
            assert "pip install 'amends[dashboard]'" in hint
            assert "amends_node_healthy" in get(metrics.split()[-1]).text
        finally:
            process.kill()


def test_what_is_not_http_harms_neither_port(coordinator, url):
    for address in (url, announced(coordinator, "Metrics")):
        with socket.create_connection(("127.0.0.1", httpx.URL(address).port), 60) as raw:
            raw.sendall(b"\x16\x03\x01 not a request at all\r\n\r\n")
            raw.recv(1000)
        assert get(address).status_code == 200
    assert "Traceback" not in coordinator.log
