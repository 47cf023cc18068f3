import threading

import pytest

from amends import Retry
from docs.examples.provisioning.provisioning import Network, provision
from tests.patterns.services import PATIENCE, events

PUBLIC = Network("8.0.0.0/24")
PRIVATE = Network("10.0.0.0/24")


@pytest.fixture
def cloud(shared_cloud):
    shared_cloud.reset()
    return shared_cloud


def machine_parents(cloud):
    (machine,) = [resource for resource in cloud.resources.values() if resource.kind == "machine"]
    return machine.parents


def test_the_subnet_and_the_firewall_are_made_together(client, cloud):
    cloud.meeting = threading.Barrier(2, timeout=20)
    result = client.run(provision(PUBLIC), timeout=PATIENCE)

    assert result.committed and not cloud.meeting.broken
    assert result.steps["network"].label == "public"
    assert machine_parents(cloud) == (result.output("subnet"), result.output("firewall"))


def test_a_follower_of_a_skipped_step_runs_without_its_input(client, cloud):
    result = client.run(provision(PRIVATE), timeout=PATIENCE)

    assert result.committed
    assert events(result, "skipped") == ["firewall"]
    assert cloud.calls == ["create network", "create subnet", "create machine"]
    assert machine_parents(cloud) == (result.output("subnet"),)


def test_a_condition_on_a_skipped_step_never_holds(client, cloud):
    plan = provision(PRIVATE).step("cloud.network", PUBLIC, name="extra", when=("firewall", "any"))
    result = client.run(plan, timeout=PATIENCE)

    assert result.committed
    assert events(result, "skipped") == ["firewall", "extra"]


def test_reading_a_skipped_steps_input_with_no_default_is_an_error(client, cloud):
    plan = provision(PRIVATE).step(
        "cloud.subnet", name="extra", uses={"network": "firewall"}, retry=Retry(max_attempts=1)
    )
    result = client.run(plan, timeout=PATIENCE)

    assert (result.failure.kind, result.failure.step) == ("retries_spent", "extra")
    assert "network" in result.failure.reason and "default=" in result.failure.reason
    assert cloud.resources == {}


def test_the_undo_reverses_the_dependencies_in_parallel_where_they_allow(client, cloud):
    cloud.meeting = threading.Barrier(2, timeout=20)
    cloud.exhausted_kinds = {"machine"}
    result = client.run(provision(PUBLIC), timeout=PATIENCE)

    assert result.failure.code == "quota" and not cloud.meeting.broken
    first, *middle, last = events(result, "compensated")
    assert (first, sorted(middle), last) == ("machine", ["firewall", "subnet"], "network")
    assert events(result, "attempt_failed") == []
    assert cloud.resources == {}


def test_a_skipped_step_is_not_undone(client, cloud):
    cloud.exhausted_kinds = {"machine"}
    result = client.run(provision(PRIVATE), timeout=PATIENCE)

    assert events(result, "compensated") == ["machine", "subnet", "network"]
    assert cloud.resources == {}
