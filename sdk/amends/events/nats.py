"""The NATS JetStream adapter. It needs the `nats` extra."""

import asyncio
import hashlib
import re
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

from amends.events._broker import BrokerLink, Message
from amends.events._event import check_service, own_headers

try:
    from nats.aio.client import Client
    from nats.aio.msg import Msg
    from nats.errors import Error as NatsError
    from nats.errors import NoServersError
    from nats.js import JetStreamContext, api
    from nats.js.errors import NoStreamResponseError, NotFoundError
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "The NATS adapter needs nats-py. Install it with: pip install 'amends[nats]'", name="nats"
    ) from error

__all__ = ["Nats"]

_TIMEOUT_SECONDS = 3
_PULL_SECONDS = 1
# An event is acknowledged once it is stored, before any handler runs, so this can be short.
_ACK_WAIT_SECONDS = 5
_BATCH_EVENTS = 64
_LOST = "The connection to NATS was lost."


class Nats:
    """Where the broker is. Further options, such as `token` or `tls`, go to `nats.connect`.

    Missing streams are created, with `max_age` and `replicas`. One that exists is left as it is.
    """

    def __init__(
        self,
        servers: str | Sequence[str],
        *,
        prefix: str = "amends",
        max_age: timedelta = timedelta(days=7),
        replicas: int = 1,
        **options: Any,
    ) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", prefix):
            raise ValueError(
                f"The prefix {prefix!r:.80} cannot name a stream. "
                "Use 1 to 64 ASCII letters, digits, '_' and '-'."
            )
        if max_age <= timedelta(0):
            raise ValueError("max_age must be positive, or the streams would grow for ever.")
        self.prefix = prefix
        self.max_age = max_age
        self.replicas = replicas
        self._options = {
            "servers": servers if isinstance(servers, str) else list(servers),
            **options,
        }

    def link(self) -> BrokerLink:
        return _Link(self)

    async def replay_dead_letters(self, inbox: str) -> int:
        """Publish an inbox's dead letters again, delete them, and return how many there were.

        Inboxes that have applied one of these events know it, and do not apply it again.
        """
        check_service(inbox)
        link = _Link(self)
        try:
            return await link.replay(inbox)
        finally:
            await link.close()


class _Link:
    def __init__(self, settings: Nats) -> None:
        self._settings = settings
        self._connecting: asyncio.Task[Client] | None = None
        self._client: Client | None = None
        self._last_error: Exception | None = None

    async def publish(self, message: Message, id: str) -> None:
        await self._publish("events", message, id)

    async def publish_dead_letter(self, inbox: str, message: Message, id: str) -> None:
        await self._publish(f"dead.{inbox}", message, id)

    async def receive(self, inbox: str, topic: str) -> AsyncGenerator[list[Message], None]:
        client = await self._connected()
        await self._create_streams(client)
        prefix = self._settings.prefix
        # A consumer for each type: servers before 2.10 filter on one subject only. A consumer's
        # name cannot hold a dot, and the digest keeps "a.b" apart from "a_b".
        digest = hashlib.sha256(f"{inbox} {topic}".encode()).hexdigest()[:8]
        subscription = await client.jetstream(timeout=_TIMEOUT_SECONDS).pull_subscribe(
            f"{prefix}.events.{topic}",
            durable=f"{inbox}_{topic.replace('.', '_')}"[:200] + f"_{digest}",
            stream=f"{prefix}_events",
            config=api.ConsumerConfig(ack_wait=_ACK_WAIT_SECONDS),
        )
        try:
            backlog = 0
            while not client.is_closed:
                batch = await _pull(subscription, backlog)
                backlog = batch[-1].metadata.num_pending if batch else 0
                if batch:
                    yield [Message(topic, one.headers or {}, one.data) for one in batch]
                for one in batch:
                    await one.ack()
                yield []
        except asyncio.CancelledError:
            # nats-py cancels a waiting pull when its connection closes.
            if _is_cancelled():
                raise
        finally:
            with suppress(Exception):
                await subscription.unsubscribe()
        raise ConnectionError(_LOST)

    async def replay(self, inbox: str) -> int:
        jetstream = (await self._connected()).jetstream(timeout=_TIMEOUT_SECONDS)
        stream, subjects = f"{self._settings.prefix}_dead", f"{self._settings.prefix}.dead.{inbox}."
        # Only as far as the present end: an event that fails again comes back behind it.
        last = (await jetstream.stream_info(stream)).state.last_seq
        replayed = number = 0
        while True:
            try:
                letter = await jetstream.get_msg(
                    stream, seq=number + 1, subject=f"{subjects}>", next=True
                )
            except NotFoundError:
                return replayed
            number = letter.seq or 0
            if number > last:
                return replayed
            topic = (letter.subject or "").removeprefix(subjects)
            message = Message(topic, letter.headers or {}, letter.data or b"")
            # Under a new id, or the server would drop it as a repeat of the first.
            await self.publish(replace(message, headers=own_headers(message)), uuid.uuid4().hex)
            await jetstream.delete_msg(stream, number)
            replayed += 1

    async def close(self) -> None:
        if self._connecting is not None:
            self._connecting.cancel()
            await asyncio.gather(self._connecting, return_exceptions=True)
        if self._client is not None:
            with suppress(OSError):
                await self._client.close()

    async def _publish(self, place: str, message: Message, id: str) -> None:
        client = await self._connected()
        headers = {**message.headers, "Nats-Msg-Id": id}
        # nats-py counts only the body. The server counts the headers too, and answers an excess
        # by closing the connection, which would fail every other event on it.
        size = len(message.body) + 12
        size += sum(len(f"{name}: {value}\r\n".encode()) for name, value in headers.items())
        if size > client.max_payload:
            raise ValueError(
                f"The event takes {size:,} bytes, and the NATS server accepts "
                f"{client.max_payload:,}. Raise its max_payload."
            )
        subject = f"{self._settings.prefix}.{place}.{message.topic}"
        try:
            await client.jetstream().publish(
                subject, message.body, timeout=_TIMEOUT_SECONDS, headers=headers
            )
        except NoStreamResponseError:
            await self._create_streams(client)  # For the next attempt.
            raise ConnectionError("NATS has no stream for the event yet.") from None
        except (NatsError, asyncio.CancelledError):
            if client.is_closed and not _is_cancelled():
                raise ConnectionError(_LOST) from None
            raise

    async def _connected(self) -> Client:
        """All who ask at one time share one attempt to connect, and its error."""
        attempt = self._connecting
        if attempt is None or (attempt.done() and not _is_open(attempt)):
            attempt = self._connecting = asyncio.create_task(self._connect())
        return await asyncio.shield(attempt)

    async def _connect(self) -> Client:
        # nats-py's own reconnecting hides an outage: it buffers, and a lost stream stays lost.
        options = {
            "error_cb": self._note_error,
            "ping_interval": 5,
            **self._settings._options,
            "allow_reconnect": False,
            "max_reconnect_attempts": 1,
            "reconnect_time_wait": 0,
        }
        client = self._client = Client()
        try:
            await client.connect(**options)
            await self._create_streams(client)
        except Exception as error:
            with suppress(Exception):
                await client.close()
            self._client = None
            if isinstance(error, NoServersError):
                raise ConnectionError(f"Cannot reach NATS: {self._last_error or error}") from None
            # Such as a wrong token, which is no fault of any one event.
            raise ConnectionError(f"Cannot use NATS: {error}") from None
        return client

    async def _create_streams(self, client: Client) -> None:
        settings = self._settings
        jetstream = client.jetstream(timeout=_TIMEOUT_SECONDS)
        for stream in ("events", "dead"):
            name = f"{settings.prefix}_{stream}"
            try:
                await jetstream.stream_info(name)
            except NotFoundError:
                await jetstream.add_stream(
                    name=name,
                    subjects=[f"{settings.prefix}.{stream}.>"],
                    storage=api.StorageType.FILE,
                    max_age=settings.max_age.total_seconds(),
                    num_replicas=settings.replicas,
                )

    async def _note_error(self, error: Exception) -> None:
        self._last_error = error


def _is_cancelled() -> bool:
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0


def _is_open(attempt: asyncio.Task[Client]) -> bool:
    return not attempt.cancelled() and not attempt.exception() and not attempt.result().is_closed


async def _pull(subscription: JetStreamContext.PullSubscription, backlog: int) -> list[Msg]:
    # A pull for more than there is holds back what it has until its timeout.
    try:
        return await subscription.fetch(min(max(backlog, 1), _BATCH_EVENTS), _PULL_SECONDS)
    except TimeoutError:
        return []
