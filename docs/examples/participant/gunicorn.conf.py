"""Serves the wallet from each of gunicorn's workers, beside the web application."""

import os

from wallet import create_tables, wallet

workers = 2


def on_starting(arbiter):
    create_tables()
    wallet.close()  # A connection must not cross the fork.


def post_worker_init(worker):
    worker.participant = wallet.start(os.environ["WALLET_ADDRESS"], share_port=True)
    worker.log.info("Serving the wallet")


def worker_exit(arbiter, worker):
    if hasattr(worker, "participant"):
        worker.participant.stop()
