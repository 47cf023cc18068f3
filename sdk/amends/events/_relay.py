"""The relay: delivers an outbox, feeds an inbox, and cleans up after both."""

import asyncio
import contextvars
import signal
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack
from datetime import timedelta
from functools import partial
from typing import Self

import grpc
from sqlalchemy.ext.asyncio import AsyncEngine

from amends.client._transports import BlockingTransport
from amends.events import _tables as tables
from amends.events._applying import Applier
from amends.events._broker import Broker, BrokerLink
from amends.events._inbox import Inbox
from amends.events._outbox import Outbox, positive_ms
from amends.events._queue import Queue
from amends.events._receiving import Receiver
from amends.events._running import Pace, Runtime
from amends.events._sending import Send, Sender, Starter, each_at_once
from amends.participant.errors import SetupError

# Beside the workers: one for each loop, and some for storing what arrives.
_OWN_THREADS = 7
_CLEAN_UP_ROWS = 500
_CLEAN_UP_EVERY_POLLS = 100


class Relay:
    """Delivers starts to the `coordinator`, and events to the `broker`. Any number may run.

    Given an inbox, it also runs the inbox's handlers, on `workers` connections. Use `with` for a
    thread of its own, `async with` for the current event loop, or `run()` as a whole process.
    """

    def __init__(
        self,
        box: Outbox | Inbox,
        *,
        coordinator: str | Sequence[str] | None = None,
        broker: Broker | None = None,
        token: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        insecure: bool = False,
        workers: int = 4,
        poll_interval: timedelta = timedelta(milliseconds=50),
        lease: timedelta = timedelta(seconds=10),
        start_within: timedelta = timedelta(days=6),
    ) -> None:
        if not isinstance(box, Outbox | Inbox):
            raise TypeError(f"A relay takes an Outbox or an Inbox, not {type(box).__name__}.")
        if broker is None and (coordinator is None or isinstance(box, Inbox)):
            raise ValueError(
                "The relay has nowhere to connect. Starts need coordinator='host:port'; "
                "events and an inbox need a broker, such as broker=Nats(url)."
            )
        if broker is not None and not hasattr(broker, "link"):
            raise TypeError(f"broker= takes one such as Nats(url), not {type(broker).__name__}.")
        if workers < 1:
            raise ValueError("workers= must be at least 1.")
        self._inbox = box if isinstance(box, Inbox) else None
        self._outbox = box.outbox if isinstance(box, Inbox) else box
        self._broker = broker
        self._new_transport = None
        if coordinator is not None:
            self._new_transport = partial(
                BlockingTransport, coordinator, token, credentials, insecure
            )
            self._new_transport()  # It checks its settings, and connects only when used.
        self._workers = workers
        self._poll_seconds = positive_ms(poll_interval, "poll_interval") / 1000
        self._lease_ms = positive_ms(lease, "lease")
        self._start_within_ms = positive_ms(start_within, "start_within")
        self._running: AsyncExitStack | None = None

    def run(self) -> None:
        """Relay until SIGINT or SIGTERM. Call it from the main thread."""

        async def until_signal() -> None:
            stop = asyncio.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            async with self:
                await stop.wait()

        asyncio.run(until_signal())

    def __enter__(self) -> Self:
        if self._outbox._database.is_async:
            raise SetupError("An async engine belongs to one event loop. Write `async with` there.")
        started: Future[Callable[[], object]] = Future()

        async def until_exit() -> None:
            stop = asyncio.Event()
            try:
                async with self:
                    loop = asyncio.get_running_loop()
                    started.set_result(partial(loop.call_soon_threadsafe, stop.set))
                    await stop.wait()
            except Exception as error:
                if started.done():
                    raise
                started.set_exception(error)

        thread = threading.Thread(
            target=lambda: asyncio.run(until_exit()), name="amends-relay", daemon=True
        )
        thread.start()
        self._ask_to_stop = started.result()
        self._thread = thread
        return self

    def __exit__(self, *_: object) -> None:
        self._ask_to_stop()
        self._thread.join()

    async def __aenter__(self) -> Self:
        if self._running is not None:
            raise SetupError("This relay is running already. Make another Relay to run two.")
        self._running = AsyncExitStack()
        try:
            await self._start(self._running)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._running is not None:
            try:
                await self._running.aclose()
            finally:
                self._running = None

    async def _start(self, stack: AsyncExitStack) -> None:
        """Start every loop. What is put on the stack ends in the reverse order."""
        outbox, database = self._outbox, self._outbox._database
        self._check_handlers()
        if database.owns_engine:
            engine = database.engine
            if isinstance(engine, AsyncEngine):
                stack.push_async_callback(engine.dispose)
            else:
                stack.callback(engine.dispose)
        runtime = Runtime(outbox.service, database, self._workers + _OWN_THREADS)
        stack.push_async_callback(runtime.close)
        await runtime.in_thread(tables.SCHEMA.check, database)

        link = None if self._broker is None else self._broker.link()
        if link is not None:
            stack.push_async_callback(link.close)
        jobs: dict[str, Callable[[], Awaitable[None]]] = {
            "clean up": partial(self._clean_up, runtime)
        }
        paces: dict[str, Pace] = {}
        for lane, (job, send) in self._lanes(runtime, link, stack).items():
            # Dead letters are rare, and are written by a relay, which nudges itself.
            paces[lane] = Pace(self._poll_seconds * (20 if lane == tables.DEAD_LETTERS else 1))
            queue = Queue(database, tables.outbox, outbox.service, lane)
            jobs[job] = Sender(runtime, queue, paces[lane], self._lease_ms, send).turn
        nudges = {lane: pace.nudge for lane, pace in paces.items()}
        outbox._nudges.append(nudges)
        stack.callback(outbox._nudges.remove, nudges)

        listeners: list[asyncio.Task[None]] = []
        if self._inbox is not None and link is not None:
            pace = paces[tables.WAITING] = Pace(self._poll_seconds)
            applier = Applier(self._inbox)
            receiver = Receiver(runtime, applier, pace, self._lease_ms, self._workers)
            self._inbox._relays.add(self)
            stack.callback(self._inbox._relays.discard, self)
            stack.push_async_callback(receiver.finish)
            jobs["read its inbox"] = receiver.turn
            for type in self._inbox._handlers:
                listeners.append(_spawn(partial(receiver.listen, link, outbox.service, type)))
        loops = [_spawn(partial(runtime.repeat, job, turn)) for job, turn in jobs.items()]

        @stack.push_async_callback
        async def stop() -> None:
            runtime.stopping.set()
            for pace in paces.values():
                pace.wake()
            for listener in listeners:
                listener.cancel()
            await asyncio.gather(*listeners, *loops, return_exceptions=True)

    def _lanes(
        self, runtime: Runtime, link: BrokerLink | None, stack: AsyncExitStack
    ) -> dict[str, tuple[str, Send]]:
        """Each has a loop of its own, so that a dead broker holds up no start, nor the reverse."""
        lanes: dict[str, tuple[str, Send]] = {}
        if self._new_transport is not None:
            starter = Starter(self._new_transport(), self._start_within_ms)
            stack.callback(starter.close)
            lanes[tables.STARTS] = "send starts", partial(runtime.in_thread, starter.send)
        if link is not None:
            service = self._outbox.service
            lanes[tables.EVENTS] = (
                "publish events",
                each_at_once(lambda row: link.publish(row.message(), row.id)),
            )
            lanes[tables.DEAD_LETTERS] = (
                "publish dead letters",
                each_at_once(lambda row: link.publish_dead_letter(service, row.message(), row.id)),
            )
        return lanes

    async def _clean_up(self, runtime: Runtime) -> None:
        database, service = self._outbox._database, self._outbox.service
        for table, lane in ((tables.inbox, tables.APPLIED), (tables.version_files, tables.FILES)):
            queue = Queue(database, table, service, lane)
            while await runtime.in_database(queue.expire, _CLEAN_UP_ROWS) == _CLEAN_UP_ROWS:
                # Leaves SQLite's one write lock free for the service's own connections.
                await runtime.sleep(self._poll_seconds)
                if runtime.stopping.is_set():
                    return
        await runtime.sleep(self._poll_seconds * _CLEAN_UP_EVERY_POLLS)

    def _check_handlers(self) -> None:
        if self._inbox is None:
            return
        if not self._inbox._handlers:
            raise SetupError("The inbox has no handler. Add one with @inbox.on(type) first.")
        for type, handler in self._inbox._handlers.items():
            if handler.is_async and not self._outbox._database.is_async:
                raise SetupError(
                    f"The handler of {type!r} is async, and the outbox's engine is not. "
                    "Give the outbox an AsyncEngine, or write the handler with plain def."
                )


def _spawn(loop: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
    async def run() -> None:
        await loop()

    # In an empty context, so that it stays out of the trace of whoever started the relay.
    return asyncio.create_task(run(), context=contextvars.Context())
