"""Where blocking code runs: on threads, or on an event loop inside SQLAlchemy's greenlet bridge."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future
from queue import SimpleQueue
from typing import Any, TypeVar

from sqlalchemy.util import await_only, greenlet_spawn

T = TypeVar("T")


class Threads(Executor):
    """Made on demand. Daemons, so that a handler that hangs cannot keep its process from ending."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        # Last in, first out: a light load keeps to one warm thread.
        self._idle: list[SimpleQueue[Any]] = []
        self._is_shut_down = False

    def submit(self, function: Callable[..., T], /, *args: Any, **options: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            inbox = self._idle.pop() if self._idle else None
        if inbox is None:
            inbox = SimpleQueue()
            threading.Thread(target=self._work, args=(inbox,), name=self._name, daemon=True).start()
        inbox.put((future, function, args, options))
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut_down = True
            idle, self._idle = self._idle, []
        for inbox in idle:
            inbox.put(None)

    def _work(self, inbox: SimpleQueue[Any]) -> None:
        while (task := inbox.get()) is not None:
            _fulfil(*task)
            del task
            with self._lock:
                if self._is_shut_down:
                    return
                self._idle.append(inbox)


def _fulfil(future: Future[T], function: Callable[..., T], args: Any, options: Any) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*args, **options))
        except BaseException as error:
            future.set_exception(error)


class Scheduler:
    """Runs the participant's logic, which is written once, as blocking code.

    With a sync engine that code runs on threads. With an async engine it runs on one event loop:
    the application's, where a call arrived on one, and otherwise a loop of our own.
    """

    def __init__(self, *, is_async: bool) -> None:
        self.is_async = is_async
        self.closing = threading.Event()
        self._threads = Threads("amends-worker")
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._own_loop: tuple[threading.Thread, asyncio.Event] | None = None
        # A loop holds only weak references to its tasks.
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def has_own_loop(self) -> bool:
        return self._own_loop is not None

    def adopt_running_loop(self) -> None:
        with self._lock:
            if self._loop is None or not self._loop.is_running():
                self._loop = asyncio.get_running_loop()

    def is_on_loop(self) -> bool:
        return self._loop is not None and asyncio._get_running_loop() is self._loop

    def start(self, function: Callable[[], T]) -> Future[T]:
        """Run code that uses the database. Nothing cancels it once it has begun."""
        if not self.is_async:
            return self._threads.submit(function)
        future: Future[T] = Future()
        loop = self._event_loop()

        def create_task() -> None:
            task = loop.create_task(greenlet_spawn(_fulfil, future, function, (), {}))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        loop.call_soon_threadsafe(create_task, context=contextvars.Context())
        return future

    def sleep(self, seconds: float) -> None:
        if self.is_async:
            await_only(asyncio.sleep(seconds))
        else:
            time.sleep(seconds)

    def call_blocking(self, function: Callable[..., object], *args: Any) -> object:
        """Call a function that may block for long, and keep the event loop free."""
        if not self.is_async:
            return function(*args)
        future = self._threads.submit(contextvars.copy_context().run, _caught, function, *args)
        return _unwrap(await_only(asyncio.wrap_future(future)))

    def call_async(self, function: Callable[..., Awaitable[object]], *args: Any) -> object:
        """Await a function in a task of its own, so that cancelling it cancels nothing of ours."""

        async def caught() -> tuple[Any, BaseException | None]:
            try:
                return await function(*args), None
            except BaseException as error:
                return None, error

        if self.is_async:
            return _unwrap(await_only(asyncio.ensure_future(caught())))
        return _unwrap(asyncio.run_coroutine_threadsafe(caught(), self._event_loop()).result())

    def close(self) -> None:
        self._threads.shutdown()
        if self._own_loop is not None:
            thread, stop = self._own_loop
            self._event_loop().call_soon_threadsafe(stop.set)
            # A handler that blocks the loop must not block the caller too.
            thread.join(5)

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None or not self._loop.is_running():
                started: Future[asyncio.AbstractEventLoop] = Future()
                stop = asyncio.Event()

                async def run() -> None:
                    started.set_result(asyncio.get_running_loop())
                    await stop.wait()

                thread = threading.Thread(target=_run, args=(run(),), name="amends", daemon=True)
                thread.start()
                self._loop, self._own_loop = started.result(), (thread, stop)
            return self._loop


def _run(main: Any) -> None:
    try:
        from uvloop import new_event_loop
    except ImportError:
        # Windows, where psycopg cannot use the default loop.
        new_event_loop = asyncio.SelectorEventLoop  # type: ignore[assignment]
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(main)


def _caught(function: Callable[..., Any], *args: Any) -> tuple[Any, BaseException | None]:
    """An exception as a value, since futures treat some kinds, such as StopIteration, specially."""
    try:
        return function(*args), None
    except BaseException as error:
        return None, error


def _unwrap(outcome: tuple[object, BaseException | None]) -> object:
    result, error = outcome
    if error is not None:
        raise error
    return result
