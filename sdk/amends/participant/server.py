"""A gRPC server of the participant's own, with health and reflection."""

import logging
import signal
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from amends._shared.channels import SERVER
from amends._shared.security import Tls, is_exposed
from amends.participant.access import Access
from amends.participant.errors import SetupError
from amends.participant.service import SyncService
from amends.participant.threads import Threads
from amends.v1.participant_pb2_grpc import add_ParticipantServiceServicer_to_server

SERVICE_NAME = "amends.v1.ParticipantService"
GRACE = timedelta(seconds=20)
# Each call takes a thread. Past this, gRPC answers RESOURCE_EXHAUSTED.
_MAX_CALLS = 1024


def check_address(address: object, tls: Tls | None, access: Access, *, insecure: bool) -> None:
    port = address.rpartition(":")[2] if isinstance(address, str) else ""
    has_port = port.isdecimal() and int(port) < 65536 and ":" in str(address)
    if (
        not isinstance(address, str)
        or "://" in address.removeprefix("unix://")
        or not (has_port or address.startswith("unix:"))
    ):
        raise SetupError(f'Cannot listen on {address!r}. Write it like "127.0.0.1:50061".')
    if access.client_names and not (tls and tls.client_ca):
        raise SetupError("client_names= needs client certificates: pass tls=Tls(..., client_ca=).")
    if not insecure and is_exposed(address, tls=tls, has_token=bool(access.tokens)):
        raise SetupError(
            f"Listening on {address} would let anyone who reaches it run and undo steps. Pass "
            "tls=Tls(...) with token= or a client_ca; or insecure=True, where a service mesh "
            "encrypts and authenticates the calls."
        )


class Server:
    """A running server. As a context manager, it stops on the way out."""

    def __init__(
        self,
        service: SyncService,
        address: str,
        *,
        tls: Tls | None,
        share_port: bool,
        on_stop: Callable[[float], None],
    ) -> None:
        self._on_stop: Callable[[float], None] | None = on_stop
        # gRPC asks for a ThreadPoolExecutor, and calls only `submit`.
        threads: Any = Threads("amends-call")
        self._threads: Threads = threads
        options = {**dict(SERVER), "grpc.so_reuseport": int(share_port)}
        self._server = grpc.server(
            threads, options=list(options.items()), maximum_concurrent_rpcs=_MAX_CALLS
        )
        add_ParticipantServiceServicer_to_server(service, self._server)  # type: ignore[arg-type]
        self._health = health.HealthServicer()
        self._health.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)

        self.port = self._listen(address, tls)
        is_socket_file = address.startswith("unix:")
        self.address = address if is_socket_file else f"{address.rpartition(':')[0]}:{self.port}"
        self._server.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self, grace: timedelta = GRACE) -> None:
        """Take no new calls, and give those that are running `grace` to finish."""
        on_stop, self._on_stop = self._on_stop, None
        if on_stop is None:
            return
        deadline = time.monotonic() + grace.total_seconds()
        self._health.enter_graceful_shutdown()
        self._server.stop(grace.total_seconds()).wait(grace.total_seconds() + 1)
        self._threads.shutdown()
        on_stop(max(deadline - time.monotonic(), 0))

    def _listen(self, address: str, tls: Tls | None) -> int:
        try:
            if tls is None:
                return self._server.add_insecure_port(address)
            return self._server.add_secure_port(address, tls.credentials())
        except OSError as error:
            raise SetupError(f"Cannot read {error.filename}: {error.strerror}.") from None
        except RuntimeError:
            also = ", or the TLS key and certificate are not a PEM pair" if tls else ""
            raise SetupError(
                f"Cannot listen on {address}: another process has the port, or the host is not "
                f"this machine{also}."
            ) from None


def serve_until_signalled(start: Callable[[], Server], grace: timedelta) -> None:
    if threading.current_thread() is not threading.main_thread():
        raise SetupError(
            "serve() waits for a signal, which only the main thread can. "
            "Use start(), which returns at once."
        )
    # Installed first, so that a signal never finds a server that it cannot stop gracefully.
    stops = (signal.SIGTERM, signal.SIGINT)
    before = [signal.signal(number, signal.default_int_handler) for number in stops]
    server = None
    try:
        server = start()
        if not logging.getLogger("amends.participant").hasHandlers():
            print(f"Listening on {server.address}. Press Ctrl-C to stop.", file=sys.stderr)
        while True:
            # Not for ever, since a signal that lands on another thread does not end a sleep.
            time.sleep(0.2)
    except KeyboardInterrupt:
        pass
    finally:
        # A second signal then ends the process without waiting.
        for number, handler in zip(stops, before, strict=True):
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if server is not None:
            server.stop(grace)
