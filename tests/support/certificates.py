from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from amends import Tls


@dataclass(frozen=True)
class Identity:
    certificate: Path
    key: Path


class Authority:
    """A throwaway certificate authority. Its PEM files go into `folder`."""

    def __init__(self, folder, name="authority"):
        self._folder = Path(folder)
        self._name = name
        self._key = ec.generate_private_key(ec.SECP256R1())
        is_authority = x509.BasicConstraints(ca=True, path_length=None)
        self.certificate = self._sign(name, self._key, is_authority)

    def issue(self, name):
        """A certificate for that name, which is also good for a server on loopback."""
        key = ec.generate_private_key(ec.SECP256R1())
        hosts = [x509.DNSName(host) for host in dict.fromkeys([name, "localhost"])]
        names = x509.SubjectAlternativeName([*hosts, x509.IPAddress(ip_address("127.0.0.1"))])
        path = self._folder / f"{self._name}-{name}.key"
        path.write_bytes(
            key.private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.PKCS8,
                serialization.NoEncryption(),
            )
        )
        return Identity(self._sign(name, key, names), path)

    def server_tls(self, *, verify_clients=False):
        server = self.issue("server")
        return Tls(server.certificate, server.key, self.certificate if verify_clients else None)

    def channel_credentials(self, identity=None):
        """They trust this authority, and show `identity` if there is one."""
        own = (identity.key.read_bytes(), identity.certificate.read_bytes()) if identity else ()
        return grpc.ssl_channel_credentials(self.certificate.read_bytes(), *own)

    def _sign(self, name, key, extension):
        now = datetime.now(UTC)
        certificate = (
            x509.CertificateBuilder()
            .subject_name(_common_name(name))
            .issuer_name(_common_name(self._name))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(hours=1))
            .not_valid_after(now + timedelta(days=1))
            .add_extension(extension, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        path = self._folder / f"{self._name}-{name}.pem"
        path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        return path


def _common_name(name):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
