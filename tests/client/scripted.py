"""A gRPC server that records what a client sends, and answers as a test says."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status
from grpc_status import rpc_status

from amends.v1 import coordinator_pb2 as rpc
from amends.v1 import coordinator_pb2_grpc
from amends.v1 import transaction_pb2 as pb


class Failing(Exception):
    def __init__(self, code, reason, message="It failed."):
        self.code, self.reason, self.message = code.value[0], reason, message

    def status(self):
        status = Status(code=self.code, message=self.message)
        if self.reason:
            status.details.add().Pack(ErrorInfo(domain="amends", reason=self.reason))
        return rpc_status.to_status(status)


def committed(request):
    return pb.Transaction(id=request.id, state=pb.STATE_COMMITTED, decision=pb.DECISION_COMMIT)


class Scripted(coordinator_pb2_grpc.CoordinatorServiceServicer):
    """`answer` turns a request into a transaction, or raises `Failing`."""

    def __init__(self, answer=committed, credentials=None):
        self.answer = answer
        # The method and the requests of each call.
        self.calls = []
        self.metadata = {}
        self.listed = []
        self._threads = ThreadPoolExecutor(4)
        self._server = grpc.server(self._threads, options=[("grpc.so_reuseport", 0)])
        coordinator_pb2_grpc.add_CoordinatorServiceServicer_to_server(self, self._server)
        if credentials:
            port = self._server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = self._server.add_insecure_port("127.0.0.1:0")
        self.address = f"127.0.0.1:{port}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
        self._threads.shutdown()

    @property
    def requests(self):
        return [request for _, requests in self.calls for request in requests]

    def Start(self, request, context):
        return rpc.StartResponse(transaction=self._unary("Start", request, context))

    def Get(self, request, context):
        return rpc.GetResponse(transaction=self._unary("Get", request, context))

    def Retry(self, request, context):
        return rpc.RetryResponse(transaction=self._unary("Retry", request, context))

    def List(self, request, context):
        rows = [rpc.TransactionSummary(id=id, state=pb.STATE_ABORTING) for id in self.listed]
        return rpc.ListResponse(transactions=rows)

    def StartBatch(self, request, context):
        self._record("StartBatch", list(request.starts), context)
        for index, start in reversed(list(enumerate(request.starts))):
            try:
                result = rpc.StartResult(index=index, transaction=self.answer(start))
            except Failing as failure:
                error = rpc.StartError(
                    code=failure.code, reason=failure.reason, message=failure.message
                )
                result = rpc.StartResult(index=index, error=error)
            yield rpc.StartBatchResponse(results=[result])

    def _unary(self, method, request, context):
        self._record(method, [request], context)
        try:
            return self.answer(request)
        except Failing as failure:
            context.abort_with_status(failure.status())

    def _record(self, method, requests, context):
        self.calls.append((method, requests))
        self.metadata = dict(context.invocation_metadata())
