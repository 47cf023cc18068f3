"""What both servers need to stay closed to strangers."""

import hmac
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import grpc

Metadata = Iterable[tuple[str, str | bytes]]
File = str | PathLike[str]


@dataclass(frozen=True)
class Tls:
    """A server's PEM files. With `client_ca`, every client must show a certificate from it."""

    certificate: File
    key: File
    client_ca: File | None = None

    def credentials(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials(
            [(Path(self.key).read_bytes(), Path(self.certificate).read_bytes())],
            root_certificates=Path(self.client_ca).read_bytes() if self.client_ca else None,
            require_client_auth=self.client_ca is not None,
        )


def is_loopback(address: str) -> bool:
    """Whether "host:port", "unix:" or an "ipv4:" list can be reached from this machine only."""
    if address.startswith("unix:"):
        return True
    targets = re.sub("^ipv[46]:", "", address).split(",")
    return all(map(_is_loopback_host, targets))


def _is_loopback_host(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_exposed(address: str, *, tls: Tls | None, has_token: bool) -> bool:
    """Whether listening there would let strangers in, or let them read the traffic."""
    protected = tls is not None and (has_token or tls.client_ca is not None)
    return not (protected or is_loopback(address))


def bearer(token: str) -> tuple[tuple[str, str]]:
    """The call metadata that presents a token."""
    if not (token.isascii() and token.isprintable()):
        # gRPC's own error would quote the token.
        raise ValueError("A token must be printable ASCII on one line.")
    return (("authorization", f"Bearer {token}"),)


def presented_token(metadata: Metadata | None) -> str:
    for key, value in metadata or ():
        if key == "authorization" and isinstance(value, str) and value[:7].lower() == "bearer ":
            return value[7:]
    return ""


def same_token(presented: str, expected: str) -> bool:
    return bool(expected) and hmac.compare_digest(presented.encode(), expected.encode())
