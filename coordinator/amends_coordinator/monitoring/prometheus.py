"""GET /metrics, with the standard library's server, so that it needs no extra."""

import logging
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from itertools import accumulate
from typing import Any

from prometheus_client import core, generate_latest
from prometheus_client.registry import Collector, CollectorRegistry

from amends_coordinator.api.access import Access
from amends_coordinator.core.errors import Rejected
from amends_coordinator.monitoring import web
from amends_coordinator.monitoring.histogram import Histogram
from amends_coordinator.monitoring.metrics import Family, Metrics
from amends_coordinator.settings import Settings

logger = logging.getLogger("amends")

_PATH = "/metrics"
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MAX_CONNECTIONS = 32
_TIMEOUT_SECONDS = 5


class Endpoint:
    """Making one claims the port. Its threads answer even while the event loop is busy."""

    def __init__(self, metrics: Metrics, access: Access, settings: Settings) -> None:
        self._access = access
        self._settings = settings
        self._registry = CollectorRegistry()
        self._registry.register(_Collector(metrics))
        self._tls = web.tls_context(settings)
        self._listener, url = web.claim_port(settings, "metrics_listen")
        self.url = url + _PATH
        self._room = threading.Semaphore(_MAX_CONNECTIONS)
        self._stopping = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._accept, name="amends-metrics", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()
        # Closing alone would not wake the thread that waits to accept.
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def answer(self, request: BaseHTTPRequestHandler) -> tuple[HTTPStatus, bytes]:
        headers, connection = request.headers, request.connection
        if problem := web.host_problem(headers.get("Host", ""), self._access, self._settings):
            return HTTPStatus.MISDIRECTED_REQUEST, problem.encode()
        certificate = connection.getpeercert() if isinstance(connection, ssl.SSLSocket) else None
        token = web.bearer_token(headers.get("Authorization", ""))
        try:
            self._access.identify(token, web.certificate_name(certificate))
        except Rejected as rejection:
            return HTTPStatus.UNAUTHORIZED, str(rejection).encode()
        if request.path.partition("?")[0] != _PATH:
            return HTTPStatus.NOT_FOUND, f"The metrics are at {_PATH}.".encode()
        return HTTPStatus.OK, generate_latest(self._registry)

    def _accept(self) -> None:
        while self._room.acquire() and not self._stopping.is_set():
            try:
                connection, _ = self._listener.accept()
            except OSError:
                # Stopped, or out of file descriptors.
                self._room.release()
                self._stopping.wait(0.1)
                continue
            threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(_TIMEOUT_SECONDS)
            if self._tls:
                connection = self._tls.wrap_socket(connection, server_side=True)
            _Request(connection, self)
        except OSError as error:
            logger.debug("A request for metrics failed: %s", error)
        finally:
            connection.close()
            self._room.release()


class _Request(BaseHTTPRequestHandler):
    def __init__(self, connection: socket.socket, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        super().__init__(connection, ("", 0), None)  # type: ignore[arg-type]

    def do_GET(self) -> None:
        status, body = self._endpoint.answer(self)
        self.send_response_only(status)
        self.send_header("Content-Type", _CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        if status is HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each scrape would drown the log."""


class _Collector(Collector):
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics

    def collect(self) -> Iterator[core.Metric]:
        return map(_translate, self._metrics.read())


def _translate(family: Family) -> core.Metric:
    """The names are those that an OpenTelemetry Collector would give the OTLP form."""
    name = family.name.replace(".", "_") + ("_seconds" if family.unit else "")
    keys = [attribute.replace(".", "_") for attribute in family.attributes]
    metric = core.Metric(name, family.description, family.kind)
    for values, point in family.points.items():
        labels = dict(zip(keys, values, strict=True))
        if isinstance(point, Histogram):
            totals = list(accumulate(point.counts))
            bounds = [*(str(ms / 1000) for ms in point.bounds_ms), "+Inf"]
            for bound, total in zip(bounds, totals, strict=True):
                metric.add_sample(f"{name}_bucket", {**labels, "le": bound}, total)
            metric.add_sample(f"{name}_count", labels, totals[-1])
            metric.add_sample(f"{name}_sum", labels, point.sum_ms / 1000)
        else:
            metric.add_sample(f"{name}_total" if family.kind == "counter" else name, labels, point)
    return metric
