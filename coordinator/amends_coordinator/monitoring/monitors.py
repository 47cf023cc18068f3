"""Starts the parts that report on a node, each where the settings ask for it."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from amends._shared.exporting import exporter_names
from amends_coordinator.api.access import Access
from amends_coordinator.monitoring.alerts import Alerter
from amends_coordinator.monitoring.metrics import Metrics
from amends_coordinator.monitoring.prometheus import Endpoint
from amends_coordinator.monitoring.tally import Tally
from amends_coordinator.monitoring.webhook import Webhook
from amends_coordinator.runtime.node import Node
from amends_coordinator.settings import SettingsError

logger = logging.getLogger("amends")

SERVICE_NAME = "amends-coordinator"


@contextmanager
def monitoring(node: Node, access: Access, tally: Tally) -> Iterator[None]:
    settings, metrics = node.settings, Metrics(node, tally)
    with ExitStack() as running:
        # "prometheus" asks for what the endpoint does anyway.
        if names := [name for name in exporter_names("METRICS") if name != "prometheus"]:
            from amends_coordinator.monitoring.otlp import Pusher

            try:
                pusher = Pusher(metrics, names, SERVICE_NAME, node.id)
            except ValueError as error:
                raise SettingsError(str(error)) from None
            pusher.start()
            running.callback(pusher.stop)
        if settings.metrics_listen != "off":
            endpoint = Endpoint(metrics, access, settings)
            endpoint.start()
            running.callback(endpoint.stop)
            logger.info("Metrics: %s", endpoint.url)
        if settings.alert_webhook:
            alerter = Alerter(node, Webhook(settings.alert_webhook.get_secret_value()), tally)
            alerter.start()
            running.callback(alerter.stop)
        yield
