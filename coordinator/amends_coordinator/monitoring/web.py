"""What the metrics endpoint and the dashboard share: their ports, and who may come in."""

import ipaddress
import logging
import socket
import ssl
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from amends._shared.security import presented_token
from amends._shared.text import one_line
from amends_coordinator.api.access import Access
from amends_coordinator.settings import Settings, SettingsError

logger = logging.getLogger("amends")

USUAL_PORTS = {"dashboard_listen": 7480, "metrics_listen": 7481}
_USUAL_API_PORT = Settings.model_fields["listen"].default.rpartition(":")[2]
_LOOPBACK = "127.0.0.1"


class Port(NamedTuple):
    listener: socket.socket
    url: str


def claim_port(settings: Settings, setting: str) -> Port:
    """On "auto", only the coordinator on the usual API port asks for the usual HTTP ports."""
    address: str = getattr(settings, setting)
    if address != "auto":
        host, _, port = address.rpartition(":")
        try:
            return _listen(settings, host, int(port))
        except OSError as error:
            raise SettingsError(
                f"{setting}: cannot listen on {address}: {error.strerror}. "
                'Choose another address, or "off".'
            ) from None
    if settings.listen.endswith(f":{_USUAL_API_PORT}"):
        try:
            return _listen(settings, _LOOPBACK, USUAL_PORTS[setting])
        except OSError:
            logger.warning("Port %d is in use, so %s takes another.", USUAL_PORTS[setting], setting)
    return _listen(settings, _LOOPBACK, 0)


def _listen(settings: Settings, host: str, port: int) -> Port:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server(
        (host.strip("[]"), port), family=family, dualstack_ipv6=host == "[::]"
    )
    scheme = "https" if settings.tls else "http"
    return Port(listener, f"{scheme}://{host}:{listener.getsockname()[1]}")


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    """The API's certificate, and its demand for the client's."""
    if not (tls := settings.tls):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tls.certificate, tls.key)
    if tls.client_ca:
        context.load_verify_locations(tls.client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def certificate_name(certificate: dict[str, Any] | None) -> str | None:
    """The common name in a verified client certificate, as `getpeercert` gives it."""
    if not certificate:
        return None
    pairs = (pair for part in certificate.get("subject", ()) for pair in part)
    return next((value for key, value in pairs if key == "commonName"), "")


def bearer_token(authorization: str) -> str:
    return presented_token([("authorization", authorization)])


def host_problem(host_header: str, access: Access, settings: Settings) -> str:
    """Why a request for that host is turned down, or nothing.

    A web page can point its own name at this machine (DNS rebinding), and the browser then lets
    it read and post. It has no credentials, so only a coordinator that asks for none must care.
    """
    if not access.is_open or _is_own_host(host_header, settings):
        return ""
    return (
        f"This coordinator has no credentials, so it answers only to localhost, IP addresses "
        f"and the names in http_hosts. Add {one_line(host_header, 100)!r} there, without its "
        "port, if that is its name."
    )


def _is_own_host(host_header: str, settings: Settings) -> bool:
    try:
        host = urlsplit(f"//{host_header}").hostname or ""
        if host not in ("localhost", *map(str.lower, settings.http_hosts)):
            ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
