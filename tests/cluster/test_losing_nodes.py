"""Nodes that die, freeze or are replaced."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from amends import Client, Tcc
from tests.cluster.nodes import PATIENCE, plan_of, traffic, wait_for_more
from tests.support.freezing import frozen
from tests.support.ports import held_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.postgres


def test_a_client_rides_out_the_death_of_its_node(nodes, connect, ledger, id):
    first, second = nodes.start(), nodes.start()
    client, opened = connect(first, second), f"{id}-open"
    replied = ledger.hold_reply(id, "execute", "b")
    with ThreadPoolExecutor() as threads, client.open(Tcc("plan"), id=opened) as tx:
        running = threads.submit(client.run, plan_of("a", "b", "c"), id=id, timeout=PATIENCE)
        ledger.wait_for_effect(id, "do b")
        watch = client.watch(id, timeout=PATIENCE)
        seen = [next(watch)]
        tx.step("ledger.hold", name="a")
        with traffic(client, callers=4) as committed:
            wait_for_more(committed)
            first.kill()
            replied.set()
            wait_for_more(committed)
        tx.step("ledger.hold", name="b")
        assert tx.commit().committed
        assert running.result().committed
        seen += watch

    versions = [transaction.version for transaction in seen]
    assert versions == sorted(set(versions))
    assert (seen[-1].committed, seen[-1].uid) == (True, seen[0].uid)
    assert ledger.effects(id) == ["do a", "do b", "do c"]
    assert sorted(ledger.effects(opened)) == ["confirm a", "confirm b", "do a", "do b"]
    assert all(ledger.effects(each) == ["do a", "do b"] for each in committed)


def test_a_node_that_thaws_after_its_work_was_aborted_changes_nothing(nodes, connect, ledger, id):
    # So much skew is allowed for that it still thinks that it may send.
    sleeper = nodes.start(clock_skew="10m")
    replied = ledger.hold_reply(id, "execute", "a")
    connect(sleeper).start(plan_of("a", "b"), id=id)
    ledger.wait_for_effect(id, "do a")
    with frozen(sleeper.process):
        replied_again = ledger.hold_reply(id, "execute", "a")
        replied.set()
        other = connect(nodes.start())
        wait_until(lambda: ledger.received(id) == ["execute a"] * 2, "the takeover")
        assert other.abort(id, wait=PATIENCE).state == "aborted"
        replied_again.set()
        final = nodes.row(id)

    wait_until(lambda: "execute b" in ledger.received(id), "the thawed node's call")
    assert connect(sleeper).wait(id).failure.kind == "requested"
    assert connect(sleeper).run(plan_of("a")).committed
    # Stopping makes it try every save that it still has.
    assert sleeper.stop() == 0
    assert nodes.row(id) == final
    assert ledger.received(id)[2:5] == ["compensate b", "compensate a", "execute b"]
    assert ledger.effects(id) == ["do a", "undo a"]


def test_a_client_leaves_a_node_that_freezes(nodes, connect, ledger, id):
    first, second = nodes.start(), nodes.start()
    replied = ledger.hold_reply(id, "execute", "a")
    with ThreadPoolExecutor() as threads:
        client = connect(first, second)
        running = threads.submit(client.run, plan_of("a", "b"), id=id, timeout=PATIENCE)
        ledger.wait_for_effect(id, "do a")
        with frozen(first.process):
            replied.set()
            assert running.result().committed
    assert ledger.effects(id) == ["do a", "do b"]


def test_replacing_every_node_under_load_fails_no_call_and_orphans_nothing(nodes, ledger, id):
    with ExitStack() as stack:
        addresses = [f"127.0.0.1:{stack.enter_context(held_port())}" for _ in range(4)]
        # No lease runs out, so only a hand-over can move a transaction.
        old = [nodes.start(listen=address, lease="1h") for address in addresses[:2]]
        client = stack.enter_context(Client(addresses))
        replied = ledger.hold_reply(id, "execute", "a")
        client.start(plan_of("a", "b"), id=id)
        with traffic(client, callers=8) as committed:
            for node, address in zip(old, addresses[2:], strict=True):
                nodes.start(listen=address, lease="1h")
                wait_for_more(committed)
                assert node.stop() == 0
                wait_for_more(committed)
    replied.set()
    nodes.wait_until_all_finish()
    assert all(ledger.effects(each) == ["do a", "do b"] for each in [id, *committed])
    assert len(nodes.query("SELECT id FROM amends_nodes")) == 2
