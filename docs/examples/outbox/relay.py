"""A relay as a process of its own: `python relay.py DATABASE COORDINATOR`."""

import sys

from amends.events import Outbox, Relay

database, coordinator = sys.argv[1:]
Relay(Outbox("orders", database), coordinator=coordinator).run()
