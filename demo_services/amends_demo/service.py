"""Runs one of the demo's services as a process: `python -m amends_demo.service --help`."""

import os
import signal
from contextlib import ExitStack
from pathlib import Path

import click

from amends import Client, configure_tracing
from amends_demo import shop, travel
from amends_demo.books import sqlite_database
from amends_demo.shop import card_gateway, card_provider

PARTICIPANTS = {**shop.PARTICIPANTS, **travel.PARTICIPANTS}


@click.command()
@click.argument("name", type=click.Choice([*PARTICIPANTS, card_provider.NAME]))
@click.option("--port", type=int, required=True)
@click.option("--folder", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--coordinator", required=True, help="Its address, for the webhook to wake steps.")
@click.option("--provider-port", type=int, required=True)
@click.option("--webhook-port", type=int, required=True)
def main(
    name: str, port: int, folder: Path, coordinator: str, provider_port: int, webhook_port: int
) -> None:
    """Serve NAME on loopback, with its SQLite database in the folder, until SIGTERM."""
    database = sqlite_database(folder, name)
    if name == card_provider.NAME:
        webhook_url = f"http://127.0.0.1:{webhook_port}/charge-settled"
        with card_provider.CardProvider(database, webhook_url).server(port):
            signal.pause()
        return

    configure_tracing(name)
    with ExitStack() as stack:
        if name == "payments":
            os.environ[card_gateway.PROVIDER_URL_VARIABLE] = f"http://127.0.0.1:{provider_port}"
            client = stack.enter_context(Client(coordinator))
            stack.enter_context(card_gateway.webhook_server(webhook_port, client))
        PARTICIPANTS[name].bind(database)
        PARTICIPANTS[name].serve(f"127.0.0.1:{port}")


if __name__ == "__main__":
    main()
