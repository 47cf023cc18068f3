"""Hands the metrics to OpenTelemetry's exporters, as the `OTEL_*` variables say."""

import logging
import os
import threading
import time
from typing import Any

from opentelemetry.sdk.metrics import export as otel
from opentelemetry.sdk.resources import (
    SERVICE_INSTANCE_ID,
    SERVICE_NAME,
    OTELResourceDetector,
    Resource,
)
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from amends._shared.exporting import otlp_protocol
from amends._shared.telemetry import TRACER_NAME
from amends_coordinator.monitoring.histogram import Histogram
from amends_coordinator.monitoring.metrics import Family, Metrics

logger = logging.getLogger("amends")

_DEFAULT_INTERVAL_MS = "60000"
# An exporter retries a dead collector for much longer than a process should take to stop.
_STOP_SECONDS = 1.0
_CUMULATIVE = otel.AggregationTemporality.CUMULATIVE


class Pusher:
    """The SDK's reader takes histograms one measurement at a time, so this stands in its place."""

    def __init__(self, metrics: Metrics, names: list[str], service: str, instance: str) -> None:
        self._metrics = metrics
        self._exporters = [_exporter(name) for name in names]
        self._interval_seconds = _interval_ms() / 1000
        # Without the instance, the series of several nodes would overwrite each other.
        ours = Resource.create({SERVICE_NAME: service, SERVICE_INSTANCE_ID: instance})
        self._resource = ours.merge(OTELResourceDetector().detect())
        self._complaint = ""
        self._is_failing = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="amends-otlp", daemon=True)

    def start(self) -> None:
        for handler in logging.getLogger().handlers:
            handler.addFilter(self._keep_quiet)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._stopping.wait(self._interval_seconds)
            try:
                self._push()
            except Exception as error:
                self._complaint = f"{type(error).__name__}: {error}"
                self._report(worked=False)

    def _push(self) -> None:
        now = time.time_ns()
        families = [family for family in self._metrics.read() if family.points]
        metrics = [_translate(family, self._metrics.start_ns, now) for family in families]
        scope = otel.ScopeMetrics(InstrumentationScope(TRACER_NAME), metrics, "")
        data = otel.MetricsData([otel.ResourceMetrics(self._resource, [scope], "")])
        results = {exporter.export(data) for exporter in self._exporters}
        self._report(worked=otel.MetricExportResult.FAILURE not in results)

    def _report(self, *, worked: bool) -> None:
        if not (worked or self._is_failing or self._stopping.is_set()):
            logger.warning(
                "Metrics cannot be exported (%s). If the collector takes only traces, as Jaeger "
                "does, set OTEL_METRICS_EXPORTER=none.",
                self._complaint,
            )
        self._is_failing = not worked

    def _keep_quiet(self, record: logging.LogRecord) -> bool:
        """An exporter logs every failure. Here an outage gets one line."""
        if record.thread == self._thread.ident and record.name.startswith("opentelemetry"):
            self._complaint = record.getMessage()
            return False
        return True


def _interval_ms() -> int:
    text = os.environ.get("OTEL_METRIC_EXPORT_INTERVAL", "").strip() or _DEFAULT_INTERVAL_MS
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise ValueError(
            f"OTEL_METRIC_EXPORT_INTERVAL is {text!r}. Give milliseconds, such as 60000."
        )
    return int(text)


def _exporter(name: str) -> otel.MetricExporter:
    if name == "console":
        return otel.ConsoleMetricExporter()
    if name != "otlp":
        raise ValueError(
            f"OTEL_METRICS_EXPORTER names {name!r}. Use otlp, console, prometheus or none."
        )
    if otlp_protocol("METRICS") == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import metric_exporter as over_grpc

        return over_grpc.OTLPMetricExporter()
    from opentelemetry.exporter.otlp.proto.http import metric_exporter as over_http

    return over_http.OTLPMetricExporter()


def _translate(family: Family, start_ns: int, now_ns: int) -> otel.Metric:
    points: list[Any] = [
        _point(dict(zip(family.attributes, values, strict=True)), start_ns, now_ns, value)
        for values, value in family.points.items()
    ]
    data: otel.DataT
    if family.kind == "histogram":
        data = otel.Histogram(points, _CUMULATIVE)
    elif family.kind == "counter":
        data = otel.Sum(points, _CUMULATIVE, is_monotonic=True)
    else:
        data = otel.Gauge(points)
    return otel.Metric(family.name, family.description, family.unit, data)


def _point(
    attributes: dict[str, str], start_ns: int, now_ns: int, value: float | Histogram
) -> otel.NumberDataPoint | otel.HistogramDataPoint:
    if not isinstance(value, Histogram):
        return otel.NumberDataPoint(attributes, start_ns, now_ns, value)
    counts = value.counts.copy()
    # Optional in OTLP, and not kept here.
    unknown: Any = None
    return otel.HistogramDataPoint(
        attributes,
        start_ns,
        now_ns,
        count=sum(counts),
        sum=value.sum_ms / 1000,
        bucket_counts=counts,
        explicit_bounds=[ms / 1000 for ms in value.bounds_ms],
        min=unknown,
        max=unknown,
    )
