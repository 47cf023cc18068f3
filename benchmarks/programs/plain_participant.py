"""A participant on plain gRPC that does nothing and stores nothing, as a peer's empty step."""

import sys
from collections.abc import AsyncIterator
from typing import Any

import grpc
import uvloop
from pydantic_core import from_json

from amends.v1 import participant_pb2 as pb
from amends.v1.participant_pb2_grpc import (
    ParticipantServiceServicer,
    add_ParticipantServiceServicer_to_server,
)

DONE = pb.ExecuteResponse(done=pb.Done())
REFUSED = pb.ExecuteResponse(refused=pb.Refused(code="told_to"))
CONFIRMED = pb.ConfirmResponse(confirmed=pb.Confirmed())
UNDONE = pb.CompensateResponse(undone=pb.Undone())


def execute(request: pb.ExecuteRequest) -> pb.ExecuteResponse:
    return REFUSED if from_json(request.command.payload.json)["refuse"] else DONE


class Unary(ParticipantServiceServicer):
    async def Execute(self, request: pb.ExecuteRequest, context: Any) -> pb.ExecuteResponse:
        return execute(request)

    async def Confirm(self, request: pb.ConfirmRequest, context: Any) -> pb.ConfirmResponse:
        return CONFIRMED

    async def Compensate(
        self, request: pb.CompensateRequest, context: Any
    ) -> pb.CompensateResponse:
        return UNDONE

    async def Forget(self, request: pb.ForgetRequest, context: Any) -> pb.ForgetResponse:
        return pb.ForgetResponse()

    async def Batch(
        self, request: pb.BatchRequest, context: Any
    ) -> AsyncIterator[pb.BatchResponse]:
        yield await context.abort(grpc.StatusCode.UNIMPLEMENTED)


class Batching(Unary):
    async def Batch(
        self, request: pb.BatchRequest, context: Any
    ) -> AsyncIterator[pb.BatchResponse]:
        response = pb.BatchResponse()
        for index, command in enumerate(request.commands):
            match command.WhichOneof("request"):
                case "execute":
                    response.replies.add(index=index, execute=execute(command.execute))
                case "confirm":
                    response.replies.add(index=index, confirm=CONFIRMED)
                case _:
                    response.replies.add(index=index, compensate=UNDONE)
        yield response


async def serve(address: str, kind: str) -> None:
    server = grpc.aio.server()
    add_ParticipantServiceServicer_to_server(Unary() if kind == "unary" else Batching(), server)
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
