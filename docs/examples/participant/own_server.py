"""The wallet on a gRPC server that the service already has."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
from wallet import wallet


def serve(address: str, credentials: grpc.ServerCredentials, token: str) -> grpc.Server:
    server = grpc.server(ThreadPoolExecutor(64))
    wallet.add_to_server(server, token=token)
    server.add_secure_port(address, credentials)
    server.start()
    return server


def stop(server: grpc.Server) -> None:
    server.stop(grace=20).wait()
    wallet.close()


async def serve_until(stopping: asyncio.Event, address: str) -> None:
    server = grpc.aio.server()
    wallet.add_to_server(server)
    server.add_insecure_port(address)
    await server.start()
    await stopping.wait()
    await server.stop(grace=20)
    await asyncio.to_thread(wallet.close)
