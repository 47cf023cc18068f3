"""Sets up the export of traces, for a process that asks for it."""

import atexit
import os
import threading
from typing import TYPE_CHECKING

from opentelemetry import trace

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

# An exporter retries a dead collector for much longer than a process should take to stop.
_EXIT_SECONDS = 2.0


def configure_tracing(service_name: str) -> "TracerProvider | None":
    """Install a global tracer provider that exports as the `OTEL_*` variables say.

    It does nothing, and returns None, unless they name an endpoint or an exporter. Where the
    application has installed a provider already, that one is returned as it is.
    `OTEL_SERVICE_NAME` overrides `service_name`.
    """
    names = exporter_names("TRACES")
    if not names:
        return None
    from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if isinstance(installed := trace.get_tracer_provider(), TracerProvider):
        return installed
    exporters = [_exporter(name) for name in names]
    resource = Resource.create({SERVICE_NAME: service_name}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    _flush_at_exit(provider)
    return provider


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _otlp_setting(signal: str, name: str) -> str:
    return _setting(f"OTEL_EXPORTER_OTLP_{signal}_{name}") or _setting(f"OTEL_EXPORTER_OTLP_{name}")


def exporter_names(signal: str) -> list[str]:
    """Those that the variables ask for. `signal` is TRACES or METRICS."""
    if _setting("OTEL_SDK_DISABLED") == "true":
        return []
    implied = "otlp" if _otlp_setting(signal, "ENDPOINT") else ""
    asked = _setting(f"OTEL_{signal}_EXPORTER") or implied
    return [name for name in map(str.strip, asked.split(",")) if name not in ("", "none")]


def otlp_protocol(signal: str) -> str:
    protocol = _otlp_setting(signal, "PROTOCOL") or "grpc"
    if protocol not in ("grpc", "http/protobuf"):
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}. Use grpc or http/protobuf.")
    return protocol


def _exporter(name: str) -> "SpanExporter":
    if name == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter()
    if name != "otlp":
        raise ValueError(f"OTEL_TRACES_EXPORTER names {name!r}. Use otlp, console or none.")
    if otlp_protocol("TRACES") == "grpc":
        from amends._shared.span_exporter import PatternExporter

        return PatternExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def _flush_at_exit(provider: "TracerProvider") -> None:
    exiting = threading.Event()

    def shut_down() -> None:
        exiting.wait()
        provider.shutdown()

    def wait_briefly() -> None:
        exiting.set()
        thread.join(_EXIT_SECONDS)

    # Started now, because Python 3.12 cannot start a thread once it is exiting.
    thread = threading.Thread(target=shut_down, name="amends-trace-flush", daemon=True)
    thread.start()
    atexit.register(wait_briefly)
