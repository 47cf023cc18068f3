"""Who is calling, and what they may do."""

from typing import NamedTuple

from amends._shared.security import same_token
from amends._shared.text import one_line
from amends.v1 import coordinator_pb2 as api
from amends_coordinator.core.errors import Reason, Rejected
from amends_coordinator.settings import Settings


class Principal(NamedTuple):
    is_operator: bool
    # The common name of its client certificate, if it has one.
    name: str = ""

    def require_operator(self, what: str) -> None:
        if not self.is_operator:
            raise Rejected(
                Reason.OPERATORS_ONLY,
                f"{what} needs an operator's credentials, and these are a caller's.",
            )

    def sign(self, audit: api.Audit) -> api.Audit:
        """The actor is only a claim, so the name that was verified stands beside it."""
        actor = one_line(audit.actor, 128)
        if self.name and actor != self.name:
            actor = f"{actor} ({self.name})" if actor else self.name
        return api.Audit(actor=actor, note=one_line(audit.note))


ANYONE = Principal(is_operator=True)


class Access:
    def __init__(self, settings: Settings) -> None:
        self._verifies_certificates = settings.tls_client_ca is not None
        self._take(settings)
        # With no credentials set, the settings allow only loopback, or --insecure.
        self.is_open = not (self._callers or self._operators or self._verifies_certificates)

    def reload(self, settings: Settings) -> None:
        """Tokens can change while the node runs, but no edit can open a closed node."""
        self._take(settings)
        self.is_open &= not (self._callers or self._operators)

    def identify(self, token: str, certificate_name: str | None = None) -> Principal:
        """`certificate_name` is None unless TLS has verified a client certificate."""
        if self.is_open:
            return ANYONE
        name = one_line(certificate_name or "", 128)
        if any(same_token(token, known) for known in self._operators):
            return Principal(True, name)
        if certificate_name is not None and self._verifies_certificates:
            return Principal(certificate_name in self._operator_names, name)
        if any(same_token(token, known) for known in self._callers):
            return Principal(False, name)
        problem = "The token is not one that it knows." if token else "The call had no token."
        raise Rejected(Reason.UNAUTHENTICATED, f"The coordinator needs credentials. {problem}")

    def _take(self, settings: Settings) -> None:
        self._callers = settings.read_caller_tokens()
        self._operators = settings.read_operator_tokens()
        self._operator_names = settings.operator_names
