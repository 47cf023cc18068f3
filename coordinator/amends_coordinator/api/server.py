"""Serves the service over gRPC, with health and reflection."""

import re
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from grpc_status import rpc_status

from amends._shared.channels import SERVER
from amends._shared.limits import MAX_REQUEST_BYTES
from amends._shared.security import presented_token
from amends.v1 import coordinator_pb2 as api
from amends_coordinator.api.access import ANYONE, Access, Principal
from amends_coordinator.api.service import Service
from amends_coordinator.api.statuses import rich_status
from amends_coordinator.core.errors import Reason, Rejected
from amends_coordinator.runtime.node import Node
from amends_coordinator.settings import SettingsError

_SERVICE = api.DESCRIPTOR.services_by_name["CoordinatorService"]
_STOP_GRACE_SECONDS = 0.2
_HEALTH_SECONDS = 0.25

Context = grpc.aio.ServicerContext[Any, Any]


class Server:
    """Making one claims the port; `address` has the real one where the settings said 0."""

    def __init__(self, node: Node) -> None:
        self.service = Service(node)
        self.access = Access(node.settings)
        self._node = node
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(
            options=[*SERVER, ("grpc.max_receive_message_length", MAX_REQUEST_BYTES)]
        )
        handlers = {method.name: self._handler(method) for method in _SERVICE.methods}
        generic = grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)
        self._server.add_generic_rpc_handlers([generic])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [_SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)
        self.address = self._bind()

    async def start(self) -> None:
        await self._report_health()
        await self._server.start()
        self._node.tasks.repeat(_HEALTH_SECONDS, self._report_health)

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(_STOP_GRACE_SECONDS)

    def _bind(self) -> str:
        listen, tls = self._node.settings.listen, self._node.settings.tls
        try:
            if tls:
                port = self._server.add_secure_port(listen, tls.credentials())
            else:
                port = self._server.add_insecure_port(listen)
        except RuntimeError:
            files = ", or the TLS certificate and key do not match" if tls else ""
            raise SettingsError(
                f"Cannot listen on {listen}: the port is in use, perhaps by another coordinator, "
                f"or the address is not this machine's{files}. Choose another with --listen."
            ) from None
        return listen if listen.startswith("unix:") else f"{listen.rpartition(':')[0]}:{port}"

    async def _report_health(self) -> None:
        answers = health_pb2.HealthCheckResponse
        for name in ("", _SERVICE.full_name):
            await self._health.set(
                name, answers.SERVING if self._node.is_healthy else answers.NOT_SERVING
            )

    def _handler(self, method: MethodDescriptor) -> "grpc.RpcMethodHandler[Any, Any]":
        call = getattr(self.service, re.sub(r"(?<=.)([A-Z])", r"_\1", method.name).lower())
        request_type = getattr(api, method.input_type.name)
        serialize = getattr(api, method.output_type.name).SerializeToString

        def admit(data: bytes, context: Context) -> tuple[Any, Principal]:
            # Strangers are turned away before their message is parsed.
            who = self._identify(context)
            try:
                request = request_type.FromString(data)
            except DecodeError:
                problem = f"The request is not a valid {method.input_type.full_name}."
                raise Rejected(Reason.INVALID_REQUEST, problem) from None
            if request_type is api.StartRequest and not request.traceparent:
                _take_trace_context(request, context)
            return request, who

        async def unary(data: bytes, context: Context) -> Any:
            try:
                return await call(*admit(data, context))
            except Rejected as rejection:
                status = rpc_status.to_status(rich_status(rejection))
            # A plain return would send a message first, and gRPC's retry policies stop at one.
            return await context.abort(status.code, status.details, status.trailing_metadata)

        async def streaming(data: bytes, context: Context) -> None:
            try:
                async with aclosing(call(*admit(data, context))) as responses:
                    async for response in responses:
                        await context.write(response)
            except Rejected as rejection:
                _turn_down(context, rejection)

        async def batches(messages: AsyncIterator[bytes], context: Context) -> None:
            try:
                self._identify(context)
                count = 0
                async for data in messages:
                    before = count
                    async with aclosing(call(*admit(data, context), count)) as responses:
                        async for response in responses:
                            count += len(response.replies)
                            await context.write(response)
                    if count == before:
                        await context.write(api.ExchangeResponse())
            except Rejected as rejection:
                _turn_down(context, rejection)

        if method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(batches, None, serialize)
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(streaming, None, serialize)
        return grpc.unary_unary_rpc_method_handler(unary, None, serialize)

    def _identify(self, context: Context) -> Principal:
        if self.access.is_open:
            return ANYONE
        peer, name = context.auth_context(), None
        if peer.get("x509_pem_cert"):
            name = next(iter(peer.get("x509_common_name", ())), b"").decode(errors="replace")
        return self.access.identify(presented_token(context.invocation_metadata()), name)


def _take_trace_context(request: api.StartRequest, context: Context) -> None:
    for key, value in context.invocation_metadata() or ():
        if key in ("traceparent", "tracestate") and isinstance(value, str):
            setattr(request, key, value)


def _turn_down(context: Context, rejection: Rejected) -> None:
    """Not by `abort`, whose exception keeps the request alive until the collector next runs."""
    status = rpc_status.to_status(rich_status(rejection))
    context.set_code(status.code)
    context.set_details(status.details)
    context.set_trailing_metadata(status.trailing_metadata)
