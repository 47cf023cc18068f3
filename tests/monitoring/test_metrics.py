import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as otlp
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as otlp_grpc

from amends import Client, Saga
from amends_coordinator.monitoring import tally
from amends_coordinator.monitoring.histogram import Histogram, quantile_ms
from tests.client.bank import Money
from tests.monitoring.outside import STICKY, Hook, Scrape
from tests.support.collector import Collector
from tests.support.coordinator import Coordinator
from tests.support.postgres import Postgres
from tests.support.waiting import wait_until

DOCS = Path(__file__).parents[2] / "docs"
TRACE_ID = "4c1f9a7be2d04e58a3b6f0c97d21e845"
ODD_NAME = 'say "hi" \\ {é}'


def monitored(folder, bank, **settings):
    return Coordinator(folder, {"bank": bank.address}, dashboard_listen="off", **STICKY, **settings)


def tell_a_story(coordinator, id):
    """Two commit, one is refused and undone, and one becomes stuck and is retried in vain."""
    with Client(coordinator.address) as client:
        paid = Saga("order").step("bank.debit", Money(1)).step("bank.echo", "secret-payload")
        client.run(paid, id=f"{id}-paid")
        client.run(paid, id=f"{id}-paid")
        client.run(Saga(ODD_NAME).step("bank.echo", 1), id=f"{id}-odd")
        refused = Saga("order").step("bank.debit", Money(1)).pivot("bank.refuse", "secret-reason")
        client.run(refused, id=f"{id}-refused")
        notice = Saga("notice").retriable("bank.notify", Money(1))
        client.start(notice, id=id, traceparent=f"00-{TRACE_ID}-00f067aa0ba902b7-01")
        wait_until(lambda: client.get(id).stuck)
        client.retry(id)
        wait_until(lambda: client.get(id).steps["bank.notify"].activity.failed_attempts == 2)


class Receiver(otlp_grpc.MetricsServiceServicer):
    def __init__(self):
        self.requests = []

    def Export(self, request, context):
        self.requests.append(request)
        return otlp.ExportMetricsServiceResponse()


def by_name(request):
    return {each.name: each for each in request.resource_metrics[0].scope_metrics[0].metrics}


@pytest.fixture(scope="module")
def story(tmp_path_factory, bank):
    """Its scrape, its log at the debug level, and what was pushed by OTLP as it stopped."""
    receiver = Receiver()
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads)
        otlp_grpc.add_MetricsServiceServicer_to_server(receiver, server)
        port = server.add_insecure_port("127.0.0.1:0")
        env = {
            "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_METRIC_EXPORT_INTERVAL": "300",
        }
        server.start()
        folder = tmp_path_factory.mktemp("story")
        try:
            with monitored(folder, bank, env=env, log_level="DEBUG", log_format="json") as node:
                tell_a_story(node, "story")
                scrape, pushes = Scrape(node), len(receiver.requests)
                wait_until(lambda: len(receiver.requests) > pushes + 1)
        finally:
            server.stop(None).wait()
    return SimpleNamespace(scrape=scrape, log=node.log, pushed=receiver.requests[-1])


def test_the_endpoint_counts_what_happened(story):
    total = story.scrape.total
    assert total("amends_transactions_started_total") == 4
    assert total("amends_transactions_started_total", plan_name=ODD_NAME) == 1
    for outcome, count in (("committed", 2), ("aborted", 1)):
        assert total("amends_transactions_finished_total", outcome=outcome) == count
        buckets = "amends_transaction_duration_seconds_bucket"
        assert total(buckets, outcome=outcome, le="86400.0") == count
    assert 0 < total("amends_transaction_duration_seconds_sum") < 600
    assert total("amends_transactions_aborted_total", failure_kind="refused") == 1
    assert total("amends_commands_total", action="debit", phase="execute", outcome="done") == 2
    assert total("amends_commands_total", outcome="refused") == 1
    assert total("amends_commands_total", action="notify", outcome="error") == 2
    assert total("amends_command_duration_seconds_count") == total("amends_commands_total") == 8
    assert total("amends_command_retries_total") == 1
    assert total("amends_compensations_total", action="debit") == 1
    assert total("amends_transactions_became_stuck_total", plan_name="notice") == 1
    assert total("amends_transactions_stuck") == 1
    assert total("amends_transactions_unfinished", state="committing") == 1
    assert 0 < total("amends_oldest_unfinished_age_seconds") < 600
    assert total("amends_saves_total") >= total("amends_save_duration_seconds_count") >= 8
    assert total("amends_participant_reachable", participant="bank") == 1
    assert total("amends_node_healthy") == 1
    assert "story" not in story.scrape.text


def test_otlp_carries_the_same_metrics(story):
    resource = story.pushed.resource_metrics[0].resource
    attributes = {each.key: each.value.string_value for each in resource.attributes}
    assert attributes["service.name"] == "amends-coordinator"
    assert attributes["service.instance.id"]
    metrics = by_name(story.pushed)
    assert {name.replace(".", "_") for name in metrics} == {
        family.name.removesuffix("_seconds") for family in story.scrape.families
    }
    started = metrics["amends.transactions.started"].sum
    assert started.is_monotonic
    assert sum(point.as_int for point in started.data_points) == 4
    assert metrics["amends.transactions.stuck"].gauge.data_points[0].as_int == 1
    durations = metrics["amends.transaction.duration"]
    assert durations.unit == "s"
    assert sum(sum(point.bucket_counts) for point in durations.histogram.data_points) == 3
    assert not durations.histogram.data_points[0].HasField("min")


def test_log_lines_are_json_with_ids_and_without_payloads(story):
    lines = [json.loads(line) for line in story.log.splitlines()]
    [stuck] = [line for line in lines if line["level"] == "warning"]
    assert stuck["message"] == "A transaction is stuck."
    assert (stuck["transaction_id"], stuck["trace_id"]) == ("story", TRACE_ID)
    assert (stuck["step"], stuck["phase"]) == ("bank.notify", "execute")
    refused = [line for line in lines if line.get("transaction_id") == "story-refused"]
    assert [line.get("outcome") for line in refused] == [None, "done", "refused", "undone", None]
    assert (refused[-1]["failure"], refused[-1]["code"]) == ("refused", "no")
    assert "secret" not in story.log


def test_the_example_rules_and_the_docs_name_real_metrics_and_labels(story):
    labels = {}
    for sample in story.scrape.samples:
        labels.setdefault(sample.name, set()).update(sample.labels)
    runbook = (DOCS / "runbook.md").read_text()
    _, *rules = (DOCS / "examples/monitoring/alerts.yml").read_text().split("- alert: ")
    assert rules
    for rule in rules:
        assert f"\n## {rule.split()[0]}\n" in runbook
        words = set(re.findall(r"amends_\w+", rule))
        metrics = words & labels.keys()
        assert words - metrics <= {label for name in metrics for label in labels[name]}, rule
    reference = (DOCS / "monitoring.md").read_text()
    documented = set(re.findall(r"^\| `(amends_\w+)`", reference, re.MULTILINE))
    suffixes = {"counter": "_total"}
    assert documented == {f.name + suffixes.get(f.type, "") for f in story.scrape.families}


def test_by_default_only_trouble_is_logged_and_a_collector_without_metrics_once(tmp_path, bank, id):
    with Collector() as traces_only:
        env = {**traces_only.env, "OTEL_METRIC_EXPORT_INTERVAL": "50"}
        with monitored(tmp_path, bank, env=env) as coordinator:
            wait_until(lambda: "OTEL_METRICS_EXPORTER=none" in coordinator.log)
            before = coordinator.log
            tell_a_story(coordinator, id)
            [line] = coordinator.log.removeprefix(before).splitlines()
    assert f'is stuck. transaction_id="{id}" trace_id="{TRACE_ID}" plan="notice"' in line
    assert "UNIMPLEMENTED" in before


def test_otlp_over_http_and_the_backlog_after_a_restart(tmp_path, bank, id, new_database):
    with Hook() as collector:
        collector.status = 200
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_TRACES_EXPORTER": "none",
            "OTEL_METRIC_EXPORT_INTERVAL": "300",
        }
        with monitored(tmp_path, bank, env=env, database=new_database()) as coordinator:
            tell_a_story(coordinator, id)
            coordinator.kill()
            coordinator.start()
            pushes = len(collector.accepted)
            wait_until(lambda: len(collector.accepted) > pushes)
            total = Scrape(coordinator).total
    assert total("amends_transactions_stuck") == total("amends_transactions_unfinished") == 1
    assert total("amends_transactions_started_total") == 0
    assert collector.requests[pushes].path == "/v1/metrics"
    pushed = otlp.ExportMetricsServiceRequest.FromString(collector.accepted[pushes])
    assert by_name(pushed)["amends.transactions.stuck"].gauge.data_points[0].as_int == 1


@pytest.mark.postgres
def test_without_its_database_it_says_so_and_claims_no_backlog(tmp_path, bank):
    with (
        Postgres(fsync="off") as postgres,
        monitored(tmp_path, bank, database=postgres.create_database()) as coordinator,
    ):
        assert "amends_transactions_stuck 0" in Scrape(coordinator).text
        postgres.stop()
        wait_until(lambda: "amends_node_healthy 0" in Scrape(coordinator).text)
        assert "amends_transactions_stuck" not in Scrape(coordinator).text
        postgres.start()
        wait_until(lambda: "amends_transactions_stuck 0" in Scrape(coordinator).text)


def test_a_mistyped_variable_is_named(tmp_path):
    with pytest.raises(RuntimeError, match="OTEL_METRICS_EXPORTER names 'otpl'"):
        Coordinator(tmp_path, env={"OTEL_METRICS_EXPORTER": "otpl"}).start()


def test_names_that_hold_ids_make_a_bounded_number_of_series_and_lose_no_count():
    counts = tally.Tally()
    for number in range(5000):
        counts.started(SimpleNamespace(name=f"order-{number}"))
        step = SimpleNamespace(participant="bank", action=f"debit-{number}")
        activity = SimpleNamespace(step=step, failures=0)
        counts.attempt_ended(SimpleNamespace(activity=activity, phase=1, sent_ms=0), "done", 1)
    assert len(counts.plans) == tally.MAX_PLANS + 1
    assert len(counts.commands) == tally.MAX_COMMANDS + 1
    assert sum(plan.started for plan in counts.plans.values()) == 5000
    assert sum(command.outcomes["done"] for command in counts.commands.values()) == 5000


def test_a_bucket_includes_its_upper_bound():
    histogram = Histogram((10, 20))
    for ms in (-5, 10, 11, 20, 21):
        histogram.add(ms)
    assert (histogram.counts, histogram.sum_ms) == ([2, 2, 1], 62)
    estimates = [quantile_ms((10, 20), histogram.counts, share) for share in (0.2, 0.6, 1)]
    assert estimates == [5, 15, 20]
    assert quantile_ms((10, 20), [0, 0, 0], 0.5) is None
