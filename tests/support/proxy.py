import socket
import threading
from contextlib import suppress


class Proxy:
    """Forwards loopback connections to a port, and cuts them when a test says so."""

    def __init__(self, target_port):
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = []
        self._threads = []
        self._trap = None
        self._lock = threading.Lock()
        self.cuts = 0

    def __enter__(self):
        self._acceptor = threading.Thread(target=self._accept)
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        _shut(self._listener)
        self._acceptor.join()
        self.cut_all()
        for thread in self._threads:
            thread.join()
        for each in (self._listener, *self._sockets):
            each.close()

    def cut_all(self):
        for each in list(self._sockets):
            _shut(each)

    def cut_at(self, marker, *, skip=0, delivered):
        """Cut the connection that next sends these bytes, before or after the server has them."""
        self._trap = [marker, skip, delivered]

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self._sockets.append(client)
                try:
                    server = socket.create_connection(self._target)
                except OSError:
                    _shut(client)
                    continue
                self._sockets.append(server)
                for source, sink in ((client, server), (server, client)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    arguments = (source, sink, source is client)
                    self._threads.append(threading.Thread(target=self._pump, args=arguments))
                    self._threads[-1].start()

    def _pump(self, source, sink, is_request):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                delivered = self._springs(data) if is_request else None
                if delivered is not None:
                    _shut(source)
                if delivered is not False:
                    sink.sendall(data)
                if delivered is not None:
                    # The server's side stays open, so it carries on with what it got.
                    return
        _shut(source)
        _shut(sink)

    def _springs(self, data):
        with self._lock:
            if not self._trap or self._trap[0] not in data:
                return None
            self._trap[1] -= 1
            if self._trap[1] >= 0:
                return None
            self.cuts += 1
            delivered, self._trap = self._trap[2], None
            return delivered


def _shut(each):
    with suppress(OSError):
        each.shutdown(socket.SHUT_RDWR)
