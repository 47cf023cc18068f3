"""Posts JSON to a URL that may hold a secret, and so is never quoted."""

import json
import ssl
from base64 import b64encode
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

_TIMEOUT_SECONDS = 10


class Undelivered(Exception):
    """Its message says why, and is safe to log."""


class Webhook:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        credentials, _, host = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=host).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "amends"}
        if credentials:
            pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
            self._headers["Authorization"] = f"Basic {b64encode(pair.encode()).decode()}"
        self._opener = build_opener(_NoRedirects)

    def post(self, document: object) -> None:
        request = Request(self._url, json.dumps(document).encode(), self._headers)
        try:
            self._opener.open(request, timeout=_TIMEOUT_SECONDS).close()
        except HTTPError as error:
            error.close()
            raise Undelivered(f"it answered with status {error.code}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise Undelivered(_cause(error)) from None


class _NoRedirects(HTTPRedirectHandler):
    """urllib would follow with a GET and no body, and take the credentials along."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def _cause(error: object) -> str:
    cause = error.reason if isinstance(error, URLError) else error
    if isinstance(cause, OSError) and cause.strerror and not isinstance(cause, ssl.SSLError):
        return cause.strerror
    return type(cause).__name__
