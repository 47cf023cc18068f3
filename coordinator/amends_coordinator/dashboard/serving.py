"""Runs the dashboard under uvicorn, on the node's own event loop."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from uvicorn.protocols.http.h11_impl import H11Protocol

from amends_coordinator.api.server import Server
from amends_coordinator.core.errors import Rejected
from amends_coordinator.dashboard.actions import Actions
from amends_coordinator.dashboard.bulk import BulkRetry
from amends_coordinator.dashboard.guard import Guard
from amends_coordinator.dashboard.pages import Pages, show_problem
from amends_coordinator.dashboard.sessions import Sessions
from amends_coordinator.dashboard.trends import SAMPLE_SECONDS, Trends
from amends_coordinator.monitoring import web
from amends_coordinator.monitoring.tally import Tally
from amends_coordinator.runtime.node import Node

_MAX_CONNECTIONS = 256


@contextmanager
def serving(node: Node, api: Server, tally: Tally) -> Iterator[str]:
    """Give its URL."""
    listener, url = web.claim_port(node.settings, "dashboard_listen")
    config = uvicorn.Config(
        _application(node, api, tally, listener.getsockname()[1]),
        http=_Protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        # Its warnings are about strangers' malformed requests.
        log_level=logging.ERROR,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        limit_concurrency=_MAX_CONNECTIONS,
    )
    config.load()
    config.ssl = web.tls_context(node.settings)
    # The node cancels it when it stops. No request has anything to finish after that.
    node.tasks.spawn(_Uvicorn(config).serve([listener]))
    yield url


def _application(node: Node, api: Server, tally: Tally, port: int) -> Starlette:
    trends = Trends(tally, node.driver.clock)
    node.tasks.repeat(SAMPLE_SECONDS / 10, trends.sample)
    sessions = Sessions(api.access, port)
    bulk = BulkRetry(api.service, node.tasks)
    pages, actions = Pages(node, api.service, trends, bulk), Actions(api.service, bulk)
    routes = [
        Route("/", pages.overview),
        Route("/find", pages.find),
        Route("/search", pages.search),
        Route("/transaction", pages.transaction),
        Route("/transaction/{action}", actions.on_transaction, methods=["POST"]),
        Route("/participant/{action}", actions.on_participant, methods=["POST"]),
        Route("/stuck/retry", actions.retry_stuck, methods=["POST"]),
        Route("/stuck/stop", actions.stop_retrying, methods=["POST"]),
        Route("/sign-in", sessions.sign_in, methods=["POST"]),
        Route("/sign-out", sessions.sign_out, methods=["POST"]),
        Mount("/static", StaticFiles(directory=Path(__file__).parent / "static")),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(Guard, api.access, node.settings, sessions)],
        exception_handlers={Rejected: show_problem, 404: show_problem, 405: show_problem},
    )


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are the process's."""
        yield

    async def main_loop(self) -> None:
        try:
            await super().main_loop()
        finally:
            for listening in self.servers:
                listening.close()
            for connection in list(self.server_state.connections):
                connection.transport.abort()


class _Protocol(H11Protocol):
    """Tells the application whose certificate the client showed, which uvicorn does not."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        name = web.certificate_name(transport.get_extra_info("peercert"))
        self.app_state = {"certificate_name": name}
        super().connection_made(transport)
