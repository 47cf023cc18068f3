"""Signing in with one of the API's tokens."""

import secrets
import time
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from amends._shared.text import UNPRINTABLE
from amends_coordinator.api.access import Access
from amends_coordinator.core.errors import Rejected
from amends_coordinator.dashboard.forms import read_form
from amends_coordinator.dashboard.rendering import render
from amends_coordinator.monitoring.web import bearer_token

_LIFE_SECONDS = 12 * 3600
_MAX_SESSIONS = 1000
_MAX_FORM_BYTES = 32 * 1024


class _Session(NamedTuple):
    token: str
    expiry: float


class Sessions:
    """The cookie holds no token, since a browser sends it to every port of the host.

    A session's token is checked at each request, so it ends when the token is withdrawn.
    """

    def __init__(self, access: Access, port: int) -> None:
        self._access = access
        self._cookie = f"amends-{port}"
        self._by_key: dict[str, _Session] = {}

    def identify(self, request: Request) -> None:
        """Put the Principal in `request.state.who`, or raise Rejected."""
        session = self._by_key.get(request.cookies.get(self._cookie, ""))
        kept = session.token if session and session.expiry > time.monotonic() else ""
        token = bearer_token(request.headers.get("authorization", "")) or kept
        request.state.who = self._access.identify(token, request.state.certificate_name)
        request.state.is_signed_in = bool(kept)

    async def sign_in(self, request: Request) -> Response:
        token = (await read_form(request, _MAX_FORM_BYTES)).get("token", "").strip()
        try:
            self._access.identify(token)
        except Rejected:
            return sign_in_page(request, "That is not one of the coordinator's tokens.")
        if len(self._by_key) >= _MAX_SESSIONS:
            del self._by_key[next(iter(self._by_key))]
        key = secrets.token_urlsafe(32)
        self._by_key[key] = _Session(token, time.monotonic() + _LIFE_SECONDS)
        response = RedirectResponse(_own_path(request.query_params.get("next", "")), 303)
        # "Lax", so that a link in an alert opens its page. Reading a page changes nothing.
        is_tls = request.scope["scheme"] == "https"
        response.set_cookie(self._cookie, key, secure=is_tls, httponly=True, samesite="lax")
        return response

    async def sign_out(self, request: Request) -> Response:
        self._by_key.pop(request.cookies.get(self._cookie, ""), None)
        response = RedirectResponse("/", 303)
        response.delete_cookie(self._cookie)
        return response


def sign_in_page(request: Request, problem: str = "") -> Response:
    if request.method == "GET":
        after = f"{request.scope['path']}?{request.query_params}".removesuffix("?")
    else:
        after = request.query_params.get("next", "/")
        problem = problem or "Your session has ended. Reload the page and sign in."
    response = render(request, "sign_in.html", 401, after=_own_path(after), problem=problem)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _own_path(path: str) -> str:
    """Browsers read "//host" and "/\\host" as another site, and drop tabs and line breaks."""
    is_own = path.startswith("/") and path[1:2] not in ("/", "\\") and not UNPRINTABLE.search(path)
    return path if is_own else "/"
