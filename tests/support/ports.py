import socket
from contextlib import contextmanager


@contextmanager
def held_port():
    """A loopback port that a server can bind again and again, and nobody else gets meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
