"""The payments service's link to the card provider: calls out, and the webhook back."""

import os
from datetime import timedelta

from amends import Client, RetryLater
from amends_demo.json_http import Json, JsonServer, TooManyRequests, post
from amends_demo.shop.messages import Order

PROVIDER_URL_VARIABLE = "CARD_PROVIDER_URL"


def charge(key: str, order: Order, *, reference: str) -> str:
    return _call("charge", key=key, card=order.card, cents=order.cents, reference=reference)


def withdraw(key: str) -> str:
    """Stop the charge, unless it has already succeeded."""
    return _call("withdraw", key=key)


def void(key: str) -> str:
    """Stop the charge, or refund it."""
    return _call("void", key=key)


def _call(operation: str, **request: object) -> str:
    # A timeout or an HTTP error raises, which means "unknown": the step is tried again.
    try:
        return str(post(f"{os.environ[PROVIDER_URL_VARIABLE]}/{operation}", request)["status"])
    except TooManyRequests as error:
        raise RetryLater("the card provider is busy", delay=timedelta(seconds=1)) from error


def webhook_server(port: int, client: Client) -> JsonServer:
    def charge_settled(event: Json) -> Json:
        # Only a nudge: the step asks the provider, so a repeated or false event is harmless.
        client.wake(event["reference"])
        return {}

    return JsonServer(port, {"/charge-settled": charge_settled})
