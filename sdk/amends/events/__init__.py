"""Start sagas and publish events from a local transaction, and handle events exactly once."""

from amends.events._broker import Broker, BrokerLink, Message
from amends.events._inbox import EventContext, Inbox
from amends.events._outbox import Backlog, Outbox, Parked
from amends.events._relay import Relay
from amends.events._tables import add_tables

__all__ = [
    "Backlog",
    "Broker",
    "BrokerLink",
    "EventContext",
    "Inbox",
    "Message",
    "Outbox",
    "Parked",
    "Relay",
    "add_tables",
]
