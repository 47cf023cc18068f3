"""The three ways to serve a rig's participant."""

import asyncio
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import grpc

from tests.participant.rig import LONG

SHELLS = ["start", "sync", "aio"]


def own_server(rig, shell, tls=None, **options):
    """The address of a server on loopback that stops with the rig."""
    if shell == "start":
        return rig.enter_context(rig.running.start("127.0.0.1:0", tls=tls, **options)).address

    def prepare(server):
        rig.running.add_to_server(server, **options)
        if tls is None:
            return f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        return f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', tls.credentials())}"

    if shell == "sync":
        server = grpc.server(rig.enter_context(ThreadPoolExecutor(4)))
        address = prepare(server)
        server.start()
        rig.callback(lambda: server.stop(LONG).wait())
        return address

    started, stopping = Future(), Future()

    async def serve():
        server = grpc.aio.server()
        address = prepare(server)
        await server.start()
        started.set_result(address)
        await asyncio.wrap_future(stopping)
        await server.stop(None)
        await asyncio.to_thread(rig.running.close)

    thread = threading.Thread(target=lambda: asyncio.run(serve()), name="application")
    thread.start()
    rig.callback(thread.join)
    rig.callback(stopping.set_result, None)
    return started.result(LONG)
