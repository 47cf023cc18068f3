"""One trace runs from the request, through the outbox, to the last undo, in either style."""

import pytest
from opentelemetry import trace

from amends.events import Inbox, Relay
from tests.events.helpers import new_outbox, publish, run_module
from tests.support.collector import Collector
from tests.support.waiting import wait_until

pytestmark = pytest.mark.nats


@pytest.fixture(scope="module")
def demo(nats_server):
    """What the library demo printed, and the spans that it sent."""
    with Collector() as collector:
        printed = run_module("amends_demo.library", env=collector.env)
    return printed, collector


def trace_of(collector, style, loan):
    wanted = {"library.style": style, "library.loan": loan}
    [root] = [span for span in collector.spans() if span.attributes == wanted]
    return collector.spans(root.trace_id)


def path_to(name, spans):
    """The names from the root down to that span. Every parent must have arrived."""
    by_id = {span.span_id: span for span in spans}
    path = [next(span for span in spans if span.name == name)]
    while path[0].parent_id:
        path.insert(0, by_id[path[0].parent_id])
    return [span.name for span in path]


def test_the_demo_runs_both_styles_and_compares_them(demo):
    printed, _ = demo
    assert printed.count("approved: checked out, charged, added, notified") == 2
    assert printed.count("rejected") == 8
    assert printed.endswith("Both styles left the same data in all five databases.\n")


def test_a_saga_from_the_outbox_is_in_the_trace_of_its_writer(demo):
    spans = trace_of(demo[1], "orchestrated", "loan-4")
    for name in ("execute notices.send", "compensate catalog.check_out"):
        assert path_to(name, spans)[0] == "request loan"
    assert len({span.service for span in spans}) == 2
    assert {span.attributes.get("amends.transaction.id") for span in spans} == {None, "loan-4"}


def test_each_event_is_the_child_of_what_caused_it(demo):
    spans = trace_of(demo[1], "choreographed", "loan-4")
    forward = ("loan.requested", "book.checked_out", "fee.charged", "loan.added")
    back = ("notice.refused", "loan.removed", "fee.refunded", "book.put_back")
    chain = [f"{verb} {type}" for type in (*forward, *back) for verb in ("create", "process")]
    assert path_to("process book.put_back", spans) == ["request loan", *chain]
    assert len(spans) == 1 + len(chain)
    assert not any(span.is_error for span in spans)
    assert {span.attributes.get("amends.transaction.id") for span in spans} == {None, "loan-4"}
    assert not any(b"no-address" in span.raw.SerializeToString() for span in spans)


def test_a_service_that_records_no_spans_hands_the_trace_on(sqlite, broker):
    inbox, seen = Inbox(new_outbox("shop", sqlite)), {}
    inbox.on("asked")(lambda ctx, text: ctx.publish("answered", text))

    @inbox.on("answered")
    def hear(ctx, text):
        seen[text] = trace.get_current_span().get_span_context().trace_id

    caller = trace.NonRecordingSpan(trace.SpanContext(17, 4, True, trace.TraceFlags(1)))
    publish(sqlite, inbox.outbox, "asked", "outside")
    with trace.use_span(caller), Relay(inbox, broker=broker):
        publish(sqlite, inbox.outbox, "asked", "inside")
        wait_until(lambda: len(seen) == 2)
    assert seen["inside"] == 17
    assert seen["outside"] != 17
