"""`Participant`: a service's actions, its database, and the ways to serve them."""

import asyncio
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from types import MappingProxyType
from typing import Any, ParamSpec, Self, TypeVar, overload

import grpc
from opentelemetry.trace import TracerProvider
from sqlalchemy import Engine
from sqlalchemy.ext.asyncio import AsyncEngine

from amends._shared.limits import MAX_NAME_CHARS
from amends._shared.security import Tls
from amends.participant.access import Access
from amends.participant.actions import Action, is_name
from amends.participant.database import Database, DatabaseLike
from amends.participant.dispatcher import Dispatcher
from amends.participant.errors import SetupError
from amends.participant.handling import Handling
from amends.participant.record import Phase, Record
from amends.participant.replies import Request, Response
from amends.participant.server import GRACE, Server, check_address, serve_until_signalled
from amends.participant.service import AsyncService, OwnService, SyncService
from amends.participant.settings import Settings
from amends.participant.tables import SCHEMA
from amends.v1 import participant_pb2 as pb
from amends.v1.participant_pb2_grpc import add_ParticipantServiceServicer_to_server

P = ParamSpec("P")
R = TypeVar("R")
Texts = str | Collection[str] | None

_log = logging.getLogger("amends.participant")
_ADDRESS = "127.0.0.1:50061"


class Participant:
    """One service's part in sagas and TCC transactions.

    `database` is a URL, an Engine, an AsyncEngine or a sessionmaker; or `bind()` it later.
    `workers` is how many transactional steps run at once. `lease` is how long an external attempt
    of a dead process counts as running. With `reveal_errors`, the text of a handler's exception,
    which may quote a payload, goes into the log and to the coordinator.
    """

    def __init__(
        self,
        name: str,
        database: DatabaseLike | None = None,
        *,
        workers: int = 16,
        lease: timedelta = timedelta(seconds=15),
        reveal_errors: bool = False,
        tracer_provider: TracerProvider | None = None,
    ) -> None:
        if not is_name(name) or "." in name or "://" in name:
            raise SetupError(
                f"A participant's name comes first, and is 1 to {MAX_NAME_CHARS} printable "
                'characters with no ".", as in Participant("payments", database).'
            )
        self._settings = Settings(name, workers, lease, reveal_errors, tracer_provider)
        self._actions: dict[str, Action[..., Any]] = {}
        self._database: Database | None = None
        self._running: Dispatcher | None = None
        self._servers = 0
        self._lock = threading.Lock()
        if database is not None:
            self.bind(database)

    @property
    def name(self) -> str:
        return self._settings.name

    @property
    def actions(self) -> Mapping[str, Action[..., Any]]:
        return MappingProxyType(self._actions)

    @property
    def engine(self) -> Engine | AsyncEngine:
        """The engine of the participant's database, for the service's own queries."""
        return self._bound().engine

    @property
    def needs_async_engine(self) -> bool:
        return self._async_transactional() is not None

    def transactional(
        self, name: str, *, read_only: bool = False
    ) -> Callable[[Callable[P, R]], Action[P, R]]:
        """Register an action whose effects are all in `ctx.session`. They happen exactly once."""
        return self._registrar("transactional", name, read_only)

    def external(
        self, name: str, *, read_only: bool = False
    ) -> Callable[[Callable[P, R]], Action[P, R]]:
        """Register an action that calls the outside world, at least once. Pass `ctx.key` on."""
        return self._registrar("external", name, read_only)

    def bind(self, database: DatabaseLike) -> Self:
        """Set the database, or replace it while no command is running."""
        bound = Database(database, pool_size=self._settings.workers)
        self.close()
        self._database = bound
        return self

    def create_tables(self) -> None:
        """Create or upgrade the SDK's tables. Safe at every start, on many replicas at once."""
        SCHEMA.upgrade(self._bound())

    def serve(
        self,
        address: str = _ADDRESS,
        *,
        tls: Tls | None = None,
        token: Texts = None,
        client_names: Texts = None,
        insecure: bool = False,
        share_port: bool = False,
        grace: timedelta = GRACE,
    ) -> None:
        """Serve until SIGTERM or Ctrl-C, then give running commands `grace` to finish."""
        serve_until_signalled(
            lambda: self.start(
                address,
                tls=tls,
                token=token,
                client_names=client_names,
                insecure=insecure,
                share_port=share_port,
            ),
            grace,
        )

    def start(
        self,
        address: str = _ADDRESS,
        *,
        tls: Tls | None = None,
        token: Texts = None,
        client_names: Texts = None,
        insecure: bool = False,
        share_port: bool = False,
    ) -> Server:
        """Serve in the background. With port 0, the result's `address` has the port it got."""
        access = Access(token=token, client_names=client_names, insecure=insecure)
        check_address(address, tls, access, insecure=insecure)
        self._dispatcher()
        service = OwnService(self._dispatcher, access)
        server = Server(service, address, tls=tls, share_port=share_port, on_stop=self._stopped)
        with self._lock:
            self._servers += 1
        _log.info("The participant %s is listening on %s.", self.name, server.address)
        return server

    def add_to_server(
        self,
        server: grpc.Server | grpc.aio.Server,
        *,
        token: Texts = None,
        client_names: Texts = None,
        insecure: bool = False,
    ) -> None:
        """Serve on your own gRPC server, sync or aio, before you start it.

        A call from another machine needs TLS, and the token or a client certificate.
        """
        if not isinstance(server, grpc.Server | grpc.aio.Server):
            raise SetupError(
                "add_to_server takes a grpc.server() or a grpc.aio.server(), "
                f"not a {type(server).__name__}."
            )
        if other := getattr(server, "_amends_participant", None):
            raise SetupError(
                f"This server already serves the participant {other!r}, and has room for one. "
                "Give each participant a server, or put all the actions in one participant."
            )
        access = Access(token=token, client_names=client_names, insecure=insecure)
        self._dispatcher()
        shell: Any = AsyncService if isinstance(server, grpc.aio.Server) else SyncService
        add_ParticipantServiceServicer_to_server(shell(self._dispatcher, access), server)
        vars(server)["_amends_participant"] = self.name

    def close(self, grace: timedelta = GRACE) -> None:
        """Wait for running commands, then free threads and connections. It can be used again."""
        if (running := self._running) is not None:
            running.close(grace.total_seconds())
            self._running = None
        elif (database := self._database) and database.owns_engine and not database.is_async:
            database.sync_engine.dispose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def copy(
        self,
        database: DatabaseLike | None = None,
        *,
        clock: Callable[[], float] = time.time,
        after_handler: Callable[[Phase, pb.Command], object] | None = None,
        on_error: Callable[[BaseException], object] | None = None,
        reveal_errors: bool | None = None,
    ) -> "Participant":
        """The same actions as another replica, for tests; by default on the same database.

        `clock` gives seconds since 1970, for leases and expiry. `after_handler` is called between
        a handler and its record; if it raises `Crash`, the command ends as if its process had
        died. `on_error` gets each exception that is answered with an error, and must not raise.
        """
        twin = Participant(self.name)
        twin._settings = dataclasses.replace(
            self._settings,
            clock=clock,
            after_handler=after_handler,
            on_error=on_error,
            reveal_errors=self._settings.reveal_errors if reveal_errors is None else reveal_errors,
        )
        twin._actions = self._actions
        if database is None and self._database is not None:
            database = self._database.source
        return twin if database is None else twin.bind(database)

    @overload
    def handle(self, request: pb.ExecuteRequest) -> pb.ExecuteResponse: ...
    @overload
    def handle(self, request: pb.ConfirmRequest) -> pb.ConfirmResponse: ...
    @overload
    def handle(self, request: pb.CompensateRequest) -> pb.CompensateResponse: ...
    def handle(self, request: Request) -> Response:
        """Run one command as the server would, with no network."""
        return self._dispatcher().handle(request)

    async def handle_async(self, request: Request) -> Response:
        """`handle`, awaited. Async handlers and engines then use the caller's event loop."""
        return await self._dispatcher().handle_async(request)

    def forget(self, keys: Sequence[str]) -> None:
        """What the `Forget` call does. Only the coordinator knows when that is safe."""
        self._dispatcher().forget(keys).result()

    def record(self, key: str) -> Record | None:
        """What is stored for a key."""
        return self._dispatcher().record(key)

    def _registrar(
        self, kind: str, name: str, read_only: bool
    ) -> Callable[[Callable[P, R]], Action[P, R]]:
        if not is_name(name):
            example = getattr(name, "__name__", "charge")
            raise SetupError(
                f"An action needs a name of 1 to {MAX_NAME_CHARS} printable characters, "
                f'as in @{self.name}.{kind}("{example}").'
            )

        def register(function: Callable[P, R]) -> Action[P, R]:
            if name in self._actions:
                raise SetupError(f"The participant {self.name!r} already has an action {name!r}.")
            action = Action(name, function, is_external=kind == "external", read_only=read_only)
            self._actions[name] = action
            return action

        return register

    def _bound(self) -> Database:
        if self._database is None:
            raise SetupError(
                f"The participant {self.name!r} has no database for its records. Pass one to "
                'Participant() or bind(), such as "sqlite:///service.db".'
            )
        return self._database

    def _dispatcher(self) -> Dispatcher:
        if (running := self._running) is not None:
            return running
        with self._lock:
            if self._running is None:
                database = self._bound()
                self._check_handlers(database)
                SCHEMA.check(database)
                self._running = Dispatcher(Handling(self._settings, self._actions, database))
            return self._running

    def _check_handlers(self, database: Database) -> None:
        if not database.is_async and (name := self._async_transactional()):
            raise SetupError(f"The `async def` handler {name} {database.async_advice()}")
        for action in self._actions.values():
            for handler in action.handlers.values():
                handler.decoders  # noqa: B018

    def _async_transactional(self) -> str | None:
        actions = (action for action in self._actions.values() if not action.is_external)
        return next((h.name for a in actions for h in a.handlers.values() if h.is_async), None)

    def _stopped(self, grace_seconds: float) -> None:
        with self._lock:
            self._servers -= 1
            was_last = not self._servers
        if was_last:
            self.close(timedelta(seconds=grace_seconds))
