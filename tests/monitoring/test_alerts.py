from base64 import b64encode
from datetime import timedelta

import pytest
import sqlalchemy as sa

from amends import Client, Saga
from amends_coordinator.settings import SettingsError, load_settings
from amends_coordinator.store import alerting
from amends_coordinator.store.log import Log
from amends_coordinator.store.tables import transactions
from benchmarks.filling import fill
from tests.client.bank import Money
from tests.monitoring.outside import STICKY, Hook, Scrape
from tests.support.coordinator import Coordinator
from tests.support.waiting import free_port, wait_until


def alerting_coordinator(folder, bank, url, **settings):
    settings = {**STICKY, "alert_interval": "100ms", "dashboard_listen": "off", **settings}
    return Coordinator(folder, {"bank": bank.address}, alert_webhook=url, **settings)


def get_stuck(coordinator, id):
    with Client(coordinator.address) as client:
        client.start(Saga("notice").retriable("bank.notify", Money(1)), id=id)
        wait_until(lambda: client.get(id).stuck)


def stop_once_recorded(coordinator):
    """A stop between a post and its record would rightly repeat the post."""
    engine = sa.create_engine(coordinator.database, poolclass=sa.NullPool)

    def is_recorded():
        with engine.connect() as connection:
            return None not in connection.scalars(sa.select(transactions.c.alerted_ms)).all()

    wait_until(is_recorded)
    assert coordinator.stop() == 0


def test_each_is_announced_once_through_retries_and_a_restart(tmp_path, bank, new_database):
    with (
        Hook() as hook,
        alerting_coordinator(tmp_path, bank, hook.url, database=new_database()) as coordinator,
    ):
        get_stuck(coordinator, "first")
        wait_until(lambda: hook.ids)
        with Client(coordinator.address) as client:
            client.retry("first")
            wait_until(
                lambda: client.get("first").steps["bank.notify"].activity.failed_attempts > 1
            )
        get_stuck(coordinator, "second")
        wait_until(lambda: "second" in hook.ids)
        stop_once_recorded(coordinator)
        coordinator.start()
        get_stuck(coordinator, "third")
        wait_until(lambda: "third" in hook.ids)

    assert hook.ids == ["first", "second", "third"]
    last = hook.messages[-1]
    assert (last["event"], last["count"], last["total_stuck"]) == ("transactions_stuck", 1, 3)
    [group] = last["groups"]
    assert (group["participant"], group["action"], group["phase"]) == ("bank", "notify", "execute")
    assert "<b>mail</b>" in group["last_error"]
    assert "&lt;b&gt;mail" in last["text"]
    assert "third" in last["text"]


def test_four_thousand_at_once_make_one_message(tmp_path, bank, new_database):
    url, port = new_database(), free_port()
    hook_url = f"http://127.0.0.1:{port}"
    with alerting_coordinator(tmp_path, bank, hook_url, database=url) as coordinator:
        get_stuck(coordinator, "original")
        wait_until(lambda: "The alert webhook failed: Connection refused" in coordinator.log)
        assert coordinator.stop() == 0
        engine = sa.create_engine(url)
        fill(engine, ["original"], 3999, age=timedelta(0))
        engine.dispose()
        with Hook(port) as hook:
            coordinator.start()
            wait_until(lambda: hook.ids)
            get_stuck(coordinator, "later")
            wait_until(lambda: "later" in hook.ids)

    flood, later = hook.messages
    assert len(set(flood["transaction_ids"])) == flood["count"] == 4000
    assert [group["count"] for group in flood["groups"]] == [4000]
    assert len(flood["text"]) < 300
    assert (later["count"], later["total_stuck"]) == (1, 4001)


def test_those_that_follow_a_message_wait_for_the_interval(tmp_path, bank):
    with (
        Hook() as hook,
        alerting_coordinator(tmp_path, bank, hook.url, alert_interval="1h") as coordinator,
    ):
        get_stuck(coordinator, "first")
        wait_until(lambda: hook.ids)
        for number in range(10):
            get_stuck(coordinator, f"later-{number}")
        assert coordinator.stop() == 0
        assert hook.ids == ["first"]
        coordinator.start()
        wait_until(lambda: len(hook.messages) > 1)
    assert [message["count"] for message in hook.messages] == [1, 10]


def test_a_failing_webhook_is_retried_and_its_url_is_never_logged(tmp_path, bank):
    with Hook() as hook:
        url = f"http://robot:hush%40word@{hook.address}/hush-path?key=hush-query"
        hook.status = 302
        with alerting_coordinator(tmp_path, bank, url, log_level="debug") as coordinator:
            get_stuck(coordinator, "order")
            wait_until(lambda: len(hook.requests) >= 2)
            hook.status = 503
            wait_until(lambda: len(hook.requests) >= 4)
            hook.status = 200
            wait_until(lambda: "works again" in coordinator.log)
            scrape = Scrape(coordinator)

    assert hook.ids == ["order"]
    assert {(each.command, each.path) for each in hook.requests} == {
        ("POST", "/hush-path?key=hush-query")
    }
    basic = b64encode(b"robot:hush@word").decode()
    assert hook.requests[-1].headers["Authorization"] == f"Basic {basic}"
    assert coordinator.log.count("The alert webhook failed") == 1
    assert "hush" not in coordinator.log + scrape.text
    assert scrape.total("amends_alerts_total", outcome="failed") == len(hook.requests) - 1
    assert scrape.total("amends_alerts_total", outcome="delivered") == 1


def test_a_webhook_that_hangs_holds_up_neither_work_nor_a_stop(tmp_path, bank, id):
    with Hook() as hook, alerting_coordinator(tmp_path, bank, hook.url) as coordinator:
        hook.gate.clear()
        get_stuck(coordinator, "order")
        wait_until(lambda: hook.requests)
        with Client(coordinator.address) as client:
            assert client.run(Saga("pay").step("bank.debit", Money(1)), id=id).committed
        assert coordinator.stop() == 0


@pytest.mark.postgres
def test_one_node_of_several_alerts_and_another_takes_over(tmp_path, bank, postgres):
    shared = {"database": postgres.create_database(), "lease": "10s"}
    with (
        Hook() as hook,
        alerting_coordinator(tmp_path, bank, f"{hook.url}/old", **shared) as old,
        alerting_coordinator(tmp_path, bank, f"{hook.url}/new", **shared) as new,
    ):
        get_stuck(new, "first")
        wait_until(lambda: hook.ids)
        stop_once_recorded(old)
        get_stuck(new, "second")
        wait_until(lambda: "second" in hook.ids)
    assert hook.ids == ["first", "second"]
    assert [request.path for request in hook.requests] == ["/old", "/new"]


def test_one_that_becomes_stuck_anew_during_a_post_is_announced_again(tmp_path, bank, new_database):
    url = new_database()
    with Coordinator(tmp_path, {"bank": bank.address}, url, **STICKY) as coordinator:
        get_stuck(coordinator, "order")
    with Log(url) as log:
        [read] = alerting.unannounced(log, 10)
        log.change(sa.update(transactions).values(stuck_ms=read.stuck_ms + 1))
        alerting.mark_announced(log, [read])
        [again] = alerting.unannounced(log, 10)
        alerting.mark_announced(log, [again])
        assert alerting.unannounced(log, 10) == []


@pytest.mark.parametrize(
    "url",
    ["hush.example/x", "file:///hush", "http://h:hush/", "http://h/hush word", "http://[hush"],
)
def test_a_bad_url_is_turned_down_without_being_quoted(url):
    with pytest.raises(SettingsError, match=r"alert_webhook: It must be an http") as caught:
        load_settings(None, {"alert_webhook": url})
    assert "hush" not in str(caught.value)
