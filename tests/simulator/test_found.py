"""Transcripts of bugs that the simulator found."""

from amends import Saga
from amends.v1 import coordinator_pb2 as api
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core import records, requests
from amends_coordinator.core.times import milliseconds
from tests.coordinator.script import AUDIT, POLICY, Script


def taken_over_by_a_slower_clock():
    """Also gives the expiry of the first node's command, of which no save tells."""
    script = Script(Saga("plan").pivot("p.act", name="pivot"))
    expiry_ms = milliseconds(script.request("execute pivot").command.expire_time)
    script.now -= POLICY.clock_skew_ms - 1
    script.crash()
    return script, expiry_ms


def test_clean_up_waits_for_the_commands_of_a_holder_whose_clock_was_ahead():
    script, expiry_ms = taken_over_by_a_slower_clock()
    script.finish()
    assert script.view.state == pb.STATE_COMMITTED
    assert records.leftovers(script.record.row.snapshot, script.record.journal)[1] >= expiry_ms


def test_a_resolution_waits_for_the_commands_of_a_holder_whose_clock_was_ahead():
    script, expiry_ms = taken_over_by_a_slower_clock()
    request = api.ResolveRequest(step="pivot", resolution=api.RESOLUTION_FAILED, audit=AUDIT)
    script.ask(requests.resolve, request)
    script.wait()
    assert script.view.state == pb.STATE_ABORTED
    assert script.now >= expiry_ms + POLICY.clock_skew_ms
