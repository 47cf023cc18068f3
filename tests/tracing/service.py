"""A traced participant, as a process: `python -m tests.tracing.service PORT DATABASE_URL`."""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import grpc
from opentelemetry import trace

from amends import Context, Participant, Pending, Refuse, configure_tracing

work = Participant("work")
tracer = trace.get_tracer(__name__)
runs = Counter()


def own_span(ctx):
    tracer.start_span("own call", attributes={"for": ctx.transaction_id}).end()


@work.transactional("echo")
def echo(ctx: Context, text: str) -> str:
    own_span(ctx)
    return text


@echo.compensate
def unecho(ctx: Context, _text: str, _output: str | None) -> None:
    own_span(ctx)


@work.transactional("refuse", read_only=True)
def refuse(ctx: Context, _text: str) -> None:
    raise Refuse("no", code="declined")


@work.transactional("fail_twice", read_only=True)
def fail_twice(ctx: Context, text: str) -> None:
    runs[ctx.key] += 1
    if runs[ctx.key] <= 2:
        raise ValueError(f"cannot handle {text}")


@work.transactional("count", read_only=True)
def count(ctx: Context, _number: int) -> None:
    """For a payload that does not fit."""


@work.transactional("wait", read_only=True)
def wait(ctx: Context, text: str) -> Pending | None:
    """Pending until it is woken."""
    return None if ctx.progress else Pending(text, check_after=timedelta(days=3))


@work.transactional("fail")
def fail(ctx: Context, _text: str) -> None:
    raise RuntimeError("broken")


class SpanAroundBatches(grpc.ServerInterceptor):
    """As a service's own gRPC instrumentation would: a current span that is no step's parent."""

    def intercept_service(self, continuation, details):
        handler = continuation(details)
        if not details.method.endswith("/Batch"):
            return handler

        def traced(request, context):
            with tracer.start_as_current_span("batch"):
                yield from handler.unary_stream(request, context)

        return handler._replace(unary_stream=traced)


if __name__ == "__main__":
    configure_tracing("work")
    work.bind(sys.argv[2])
    work.create_tables()
    server = grpc.server(ThreadPoolExecutor(16), interceptors=[SpanAroundBatches()])
    work.add_to_server(server)
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    server.start()
    server.wait_for_termination()
