"""Stands before every page: turns away other sites and strangers, and says who is asking."""

from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from amends_coordinator.api.access import Access
from amends_coordinator.core.errors import Rejected
from amends_coordinator.dashboard.sessions import Sessions, sign_in_page
from amends_coordinator.monitoring.web import host_problem
from amends_coordinator.settings import Settings

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    # Under "no-referrer" a browser would also hide the Origin of our own forms.
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
}


class Guard:
    def __init__(
        self, app: ASGIApp, access: Access, settings: Settings, sessions: Sessions
    ) -> None:
        self._app = app
        self._access = access
        self._settings = settings
        self._sessions = sessions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_static = scope["path"].startswith("/static/")

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                caching = "no-cache" if is_static else "no-store"
                MutableHeaders(scope=message).update({**_HEADERS, "Cache-Control": caching})
            await send(message)

        refusal = self._refuse(Request(scope), is_public=is_static or scope["path"] == "/sign-in")
        await (refusal or self._app)(scope, receive, send_with_headers)

    def _refuse(self, request: Request, *, is_public: bool) -> Response | None:
        if problem := host_problem(request.headers.get("host", ""), self._access, self._settings):
            return PlainTextResponse(problem, 421)
        if not _may_come_from_there(request):
            return PlainTextResponse("This request does not come from the dashboard's pages.", 403)
        if not is_public:
            try:
                self._sessions.identify(request)
            except Rejected:
                return sign_in_page(request)
        return None


def _may_come_from_there(request: Request) -> bool:
    """Other sites may link to a page, and no more. No page can forge the headers read here."""
    headers = request.headers
    site = headers.get("sec-fetch-site")
    if request.method in ("GET", "HEAD"):
        return site in (None, "none", "same-origin") or headers.get("sec-fetch-dest") == "document"
    if site is not None:
        # Not "same-site", which every other port of this host is.
        return site == "same-origin"
    # Browsers send that header only over HTTPS and to loopback.
    try:
        origin = urlsplit(headers.get("origin", "")).netloc
    except ValueError:
        return False
    return bool(origin) and origin == headers.get("host")
