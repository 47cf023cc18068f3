"""What stands outside a coordinator and listens to it: a webhook, and a scraper."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from prometheus_client.parser import text_string_to_metric_families

# The first error makes a transaction stuck, and only an operator's retry moves it again.
STICKY = {"retry_max_attempts": 1, "stuck_probe": "1h", "clock_skew": "100ms"}


def announced(coordinator, what):
    """The URL that it last logged for "Metrics" or "Dashboard"."""
    return re.findall(rf'{what}: (http[^\s"]+)', coordinator.log)[-1]


def get(url, **options):
    return httpx.get(url, trust_env=False, timeout=60, **options)


class Scrape:
    def __init__(self, coordinator, **options):
        response = get(announced(coordinator, "Metrics"), **options)
        assert response.status_code == 200, response.text
        self.text = response.text
        self.families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def total(self, name, **labels):
        """The sum of the samples that match. Labels are given without their "amends_"."""
        wanted = {(key if key == "le" else f"amends_{key}", value) for key, value in labels.items()}
        return sum(s.value for s in self.samples if s.name == name and wanted <= s.labels.items())


class Hook:
    """Keeps every request. It answers with `status`, once `gate` is open."""

    def __init__(self, port=0):
        self.requests, self.accepted, self.status = [], [], 204
        self.gate = threading.Event()
        self.gate.set()
        hook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status = hook.status
                hook.requests.append(self)
                if status < 300:
                    hook.accepted.append(self.body)
                hook.gate.wait()
                self.send_response_only(status)
                self.send_header("Location", "/moved")
                self.send_header("Content-Length", "0")
                self.end_headers()

            do_GET = do_POST

        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        # A coordinator that stops hangs up on it.
        self._server.handle_error = lambda *_: None
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.address}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02]).start()
        return self

    def __exit__(self, *_):
        self.gate.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def messages(self):
        return [json.loads(body) for body in list(self.accepted)]

    @property
    def ids(self):
        return [id for message in self.messages for id in message["transaction_ids"]]
