"""A cancel that arrives before what it cancels, and the other ways for events to swap places."""

from datetime import timedelta

import pytest
from sqlalchemy import column

from amends.events import Inbox, Relay
from tests.events.helpers import (
    Detour,
    dead_letters,
    let_time_pass,
    new_outbox,
    note,
    noted,
    notes,
    noting_inbox,
    publish,
    rows_in,
    wait_for_notes,
    wait_until_empty,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.nats


def wait_until_held(engine):
    is_held = column("waits_for").is_not(None)
    wait_until(lambda: rows_in(engine, "amends_inbox", is_held), "an event to be held")


def wait_until_applied(engine, count):
    is_applied = column("lane") == "applied"
    wait_until(lambda: rows_in(engine, "amends_inbox", is_applied) == count, "events to apply")


def kitchen(engine):
    """It keeps a ticket for each order that is placed and not cancelled."""
    inbox = Inbox(new_outbox("kitchen", engine))

    @inbox.on("order.placed")
    def make_ticket(ctx, order: str):
        note(ctx.session, order)

    @inbox.on("order.cancelled")
    def drop_ticket(ctx, order: str):
        ctx.session.execute(notes.delete().filter_by(text=order))

    return inbox


def test_without_a_saga_an_early_cancel_is_lost(engine, broker):
    orders, detour = new_outbox("orders", engine), Detour(broker, "order.placed")
    publish(engine, orders, "order.placed", "order-1")
    publish(engine, orders, "order.cancelled", "order-1")
    with Relay(orders, broker=detour), Relay(kitchen(engine), broker=broker):
        wait_until_applied(engine, 1)
        detour.open.set()
        wait_until_applied(engine, 2)
    assert noted(engine) == ["order-1"]


def test_the_version_file_holds_an_early_cancel_until_what_it_cancels(engine, broker):
    orders, detour = new_outbox("orders", engine), Detour(broker, "order.placed")
    publish(engine, orders, "order.placed", "order-1", saga="order-1")
    publish(engine, orders, "order.cancelled", "order-1", saga="order-1")
    with Relay(orders, broker=detour):
        with Relay(kitchen(engine), broker=broker):
            wait_until_held(engine)
        detour.open.set()
        # Another process: what is held is in the database.
        with Relay(kitchen(engine), broker=broker):
            wait_until_applied(engine, 2)
    assert noted(engine) == []


def test_order_holds_across_publishers_and_skips_types_that_are_not_handled(sqlite, broker):
    orders = new_outbox("orders", sqlite)
    payments = Inbox(new_outbox("payments", sqlite))
    payments.on("order.priced")(lambda ctx, _: ctx.publish("order.paid", "paid"))
    audit = noting_inbox(new_outbox("audit", sqlite), "order.placed", "order.paid")
    detour = Detour(broker, "order.placed")
    publish(sqlite, orders, "order.placed", "placed", saga="s")
    publish(sqlite, orders, "order.priced", saga="s")
    with (
        Relay(orders, broker=detour),
        Relay(payments, broker=broker),
        Relay(audit, broker=broker),
    ):
        wait_until_held(sqlite)
        assert noted(sqlite) == []
        detour.open.set()
        assert wait_for_notes(sqlite, 2) == ["placed", "paid"]


def test_order_does_not_depend_on_the_publishers_clock(sqlite, broker, monkeypatch):
    outbox = new_outbox("orders", sqlite)
    publish(sqlite, outbox, "said", "first", saga="s")
    let_time_pass(monkeypatch, -timedelta(hours=1))
    publish(sqlite, outbox, "said", "second", saga="s")
    publish(sqlite, outbox, "said", "third", saga="s")
    with Relay(noting_inbox(outbox, "said"), broker=broker):
        assert wait_for_notes(sqlite, 3) == ["first", "second", "third"]


def test_an_event_whose_forerunner_never_comes_is_a_dead_letter(sqlite, broker, nats_server):
    outbox = new_outbox("orders", sqlite)
    inbox = noting_inbox(outbox, "placed", "cancelled", max_wait=timedelta(milliseconds=200))
    lost = publish(sqlite, outbox, "placed", "placed", saga="s")
    publish(sqlite, outbox, "cancelled", "cancelled", saga="s")
    with Relay(inbox, broker=Detour(broker, "placed")):
        [letter] = dead_letters(nats_server, broker, 1)
    assert f"orders/placed {lost} was not applied" in letter.headers["Amends-Error"]
    assert noted(sqlite) == []


def test_a_saga_may_outlive_the_records_of_its_first_events(sqlite, broker, monkeypatch):
    outbox = new_outbox("orders", sqlite, retention=timedelta(days=3))
    inbox = noting_inbox(outbox, "opened", "renewed")
    publish(sqlite, outbox, "opened", "day 0", saga="s")
    for number, day in enumerate((0, 2, 4, 6), 1):
        let_time_pass(monkeypatch, timedelta(days=day))
        if day:
            publish(sqlite, outbox, "renewed", f"day {day}", saga="s")
        with Relay(inbox, broker=broker):
            wait_for_notes(sqlite, number)
            wait_until_empty(outbox)
    assert noted(sqlite) == ["day 0", "day 2", "day 4", "day 6"]
    assert rows_in(sqlite, "amends_inbox") == 2
