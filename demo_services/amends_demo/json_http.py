"""Just enough JSON over HTTP, on loopback, for the mock card provider and its webhook."""

import json
import logging
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

Json = dict[str, Any]

_log = logging.getLogger(__name__)
_without_proxy = build_opener(ProxyHandler({}))


class TooManyRequests(Exception):
    """Raised by a route, it is raised again by the caller's `post`."""


def post(url: str, body: Json) -> Json:
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with _without_proxy.open(request, timeout=10) as response:
            return dict(json.load(response))
    except HTTPError as error:
        error.close()
        if error.code == HTTPStatus.TOO_MANY_REQUESTS:
            raise TooManyRequests from error
        raise


class JsonServer:
    """Serves POST routes in the background, for the length of a `with` block."""

    def __init__(self, port: int, routes: Mapping[str, Callable[[Json], Json]]) -> None:
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if self.path not in routes:
                    self.send_error(HTTPStatus.NOT_FOUND)
                    return
                try:
                    answer = json.dumps(routes[self.path](json.loads(request))).encode()
                except TooManyRequests:
                    self.send_error(HTTPStatus.TOO_MANY_REQUESTS)
                    return
                except Exception:
                    _log.exception("POST %s failed", self.path)
                    self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR)
                    return
                self.send_response(HTTPStatus.OK)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(answer)))
                self.end_headers()
                self.wfile.write(answer)

            def log_message(self, format: str, *args: object) -> None:
                _log.debug(format, *args)

        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
