"""Who may send commands. Decided for each call, so it holds on a server that is not ours too."""

from collections.abc import Collection
from typing import Any
from urllib.parse import unquote

from amends._shared.security import is_loopback, presented_token, same_token
from amends.participant.errors import SetupError


class Access:
    def __init__(
        self,
        *,
        token: str | Collection[str] | None,
        client_names: str | Collection[str] | None,
        insecure: bool,
    ) -> None:
        self.tokens = _texts("token", token)
        if not all(t.isascii() and t.isprintable() and t == t.strip() for t in self.tokens):
            raise SetupError(
                "A token is printable ASCII with no space or line break at its ends. "
                "If it comes from a file, strip() it."
            )
        self.client_names = frozenset(n.encode() for n in _texts("client_names", client_names))
        self._insecure = insecure

    def problem(self, context: Any) -> str | None:
        """Why the call is turned away, or None."""
        if self.tokens:
            presented = presented_token(context.invocation_metadata())
            if not any(same_token(presented, token) for token in self.tokens):
                return "The call lacks this participant's token. Set it in the coordinator."
        if self.client_names and self.client_names.isdisjoint(context.peer_identities() or ()):
            return "The call has no client certificate with a name that this participant accepts."
        if self._insecure or is_local(context.peer()):
            return None
        facts = context.auth_context()
        is_encrypted = not {b"ssl", b"tls"}.isdisjoint(facts.get("transport_security_type", ()))
        if is_encrypted and (self.tokens or facts.get("x509_pem_cert")):
            return None
        return (
            "A call from another machine needs TLS, and a token or a client certificate. "
            "Where a service mesh gives both, start the participant with insecure=True."
        )


def is_local(peer: str) -> bool:
    """For gRPC's name of a peer, such as "ipv4:127.0.0.1:50312"."""
    scheme, _, address = unquote(peer).partition(":")
    return scheme.startswith("unix") or (scheme in ("ipv4", "ipv6") and is_loopback(address))


def _texts(option: str, given: str | Collection[str] | None) -> tuple[str, ...]:
    if given is None:
        return ()
    texts = (given,) if isinstance(given, str) else tuple(given)
    # An unset variable must not turn the check off.
    if not texts or not all(isinstance(text, str) and text for text in texts):
        raise SetupError(f"{option}= takes a string that is not empty, or a list of them.")
    return texts
