"""The web dashboard. Only this module can be imported without the `dashboard` extra."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from amends_coordinator.api.server import Server
from amends_coordinator.monitoring.tally import Tally
from amends_coordinator.runtime.node import Node
from amends_coordinator.settings import SettingsError

logger = logging.getLogger("amends")

_HOW_TO_INSTALL = "The dashboard needs its extra: pip install 'amends[dashboard]'."


@contextmanager
def dashboard(node: Node, api: Server, tally: Tally) -> Iterator[None]:
    """Serve it on the running event loop, where the settings ask for it."""
    address = node.settings.dashboard_listen
    if address == "off":
        yield
    elif all(map(find_spec, ("jinja2", "starlette", "uvicorn"))):
        from amends_coordinator.dashboard.serving import serving

        with serving(node, api, tally) as url:
            logger.info("Dashboard: %s", url)
            yield
    elif address == "auto":
        logger.info(_HOW_TO_INSTALL)
        yield
    else:
        raise SettingsError(f"dashboard_listen is set. {_HOW_TO_INSTALL}")
