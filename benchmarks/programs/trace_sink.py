"""An OTLP receiver that only counts spans. It answers each line on stdin with the count."""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as rpc


class Sink(rpc.TraceServiceServicer):
    spans = 0

    def Export(self, request: pb.ExportTraceServiceRequest, context: Any) -> Any:
        for resource in request.resource_spans:
            self.spans += sum(len(scope.spans) for scope in resource.scope_spans)
        return pb.ExportTraceServiceResponse()


if __name__ == "__main__":
    sink = Sink()
    server = grpc.server(ThreadPoolExecutor(1))
    rpc.add_TraceServiceServicer_to_server(sink, server)  # type: ignore[no-untyped-call]
    server.add_insecure_port(sys.argv[1])
    server.start()
    for _ in sys.stdin:
        print(sink.spans, flush=True)
