import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from amends_demo.runner.processes import reserved_port
from tests.support.programs import require_program
from tests.support.waiting import is_listening, wait_until


@dataclass(frozen=True)
class Span:
    """A root's `parent_id` is empty."""

    name: str
    service: str
    span_id: str
    parent_id: str
    attributes: dict


class Jaeger:
    """A throwaway Jaeger, in memory, on free loopback ports. Give `env` to what it should trace."""

    def __init__(self, folder):
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self._program = require_program("jaeger", str(cache / "amends" / "jaeger"))
        self._folder = folder
        self._ports = [reserved_port() for _ in range(3)]
        self._otlp_port, self._http_port, self._grpc_port = self._ports
        self.url = f"http://127.0.0.1:{self._http_port}"
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._otlp_port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }

    def __enter__(self):
        # JSON is YAML too.
        (self._folder / "jaeger.yaml").write_text(json.dumps(self._configuration()))
        with open(self._folder / "jaeger.log", "wb") as log:
            self.process = subprocess.Popen(
                [self._program, "--config", "jaeger.yaml"],
                cwd=self._folder,
                # Or Jaeger would trace its own queries, to the default OTLP port.
                env={**os.environ, "OTEL_TRACES_SAMPLER": "always_off"},
                stdout=log,
                stderr=log,
            )
        try:
            wait_until(self._is_ready, "Jaeger to start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def services(self):
        return set(self._get("services"))

    def trace(self, trace_id):
        (trace,) = self._get(f"traces/{trace_id}")
        return [_span(span, trace["processes"]) for span in trace["spans"]]

    def search(self, service, tags):
        """The ids of the traces in which a span of the service has all these attributes."""
        query = urlencode({"service": service, "tags": json.dumps(tags), "limit": 100})
        return {trace["traceID"].zfill(32) for trace in self._get(f"traces?{query}")}

    def _get(self, path):
        with build_opener(ProxyHandler({})).open(f"{self.url}/api/{path}", timeout=60) as response:
            return json.load(response)["data"] or []

    def _is_ready(self):
        if self.process.poll() is not None:
            raise RuntimeError((self._folder / "jaeger.log").read_text()[-2000:])
        return all(map(is_listening, self._ports))

    def _configuration(self):
        def endpoint(port):
            return {"endpoint": f"127.0.0.1:{port}"}

        return {
            "receivers": {"otlp": {"protocols": {"grpc": endpoint(self._otlp_port)}}},
            "exporters": {"jaeger_storage_exporter": {"trace_storage": "spans"}},
            "extensions": {
                "jaeger_storage": {"backends": {"spans": {"memory": {"max_traces": 10_000}}}},
                "jaeger_query": {
                    "storage": {"traces": "spans"},
                    "http": endpoint(self._http_port),
                    "grpc": endpoint(self._grpc_port),
                },
            },
            "service": {
                "extensions": ["jaeger_storage", "jaeger_query"],
                "pipelines": {
                    "traces": {"receivers": ["otlp"], "exporters": ["jaeger_storage_exporter"]}
                },
                "telemetry": {"metrics": {"level": "none"}},
            },
        }


def _span(span, processes):
    parents = [link["spanID"] for link in span["references"] if link["refType"] == "CHILD_OF"]
    return Span(
        name=span["operationName"],
        service=processes[span["processID"]]["serviceName"],
        span_id=span["spanID"],
        parent_id=parents[0] if parents else "",
        attributes={tag["key"]: tag["value"] for tag in span["tags"]},
    )
