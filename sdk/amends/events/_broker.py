"""What the relay needs of a broker: at-least-once delivery, in any order."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Message:
    """An event as it travels. The topic is the event's type."""

    topic: str
    headers: Mapping[str, str]
    body: bytes


class BrokerLink(Protocol):
    """One relay's connection. It connects on first use, and again after any failure.

    It raises `ConnectionError` or `TimeoutError` where the broker is at fault, not the message.
    """

    async def publish(self, message: Message, id: str) -> None:
        """Return once the broker has stored the event. A repeat has the same `id`."""

    async def publish_dead_letter(self, inbox: str, message: Message, id: str) -> None:
        """The same, for an event that this inbox gave up on."""

    def receive(self, inbox: str, topic: str) -> AsyncGenerator[list[Message], None]:
        """The topic's events, in batches. Asking for a batch acknowledges the one before it.

        After each acknowledgement, and now and then while idle, yield an empty batch: there the
        relay may wait for room. Links that name the same inbox share the events.
        """

    async def close(self) -> None: ...


class Broker(Protocol):
    def link(self) -> BrokerLink: ...
