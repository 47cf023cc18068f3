"""What a step costs beyond its handler, in counts that do not depend on the machine's speed."""

import asyncio
import gc

import pytest

from amends.participant import libpq
from amends.participant.sessions import GuardedSession
from amends.participant.transaction import GuardedConnection
from tests.participant.rig import compensate, execute, only, outcome


@pytest.fixture
def sent(monkeypatch):
    """The text of each round trip that the SDK makes on psycopg."""
    texts, send = [], libpq.send

    def noting(driver, sql, *rest):
        texts.append(sql)
        return send(driver, sql, *rest)

    monkeypatch.setattr(libpq, "send", noting)
    return texts


@only("postgres")
def test_a_step_with_no_output_takes_no_more_round_trips_than_its_own_transaction(rig, sent):
    rig.add_pay()
    assert rig.says(execute("first.0")) == "done"
    sent.clear()
    assert rig.says(execute()) == "done"
    assert [text.split()[0] for text in sent] == ["BEGIN;EXECUTE", "COMMIT"]


@only("postgres")
def test_inputs_and_outputs_stay_out_of_the_text_of_statements(rig, sent):
    rig.add_pay()
    rig.send(execute(payload="hunter2", inputs={"card": "hunter2"}))
    assert rig.says(compensate()) == "undone"
    assert sent
    assert not any("hunter2" in text or b"hunter2".hex() in text for text in sent)


@only("postgres")
def test_a_step_leaves_no_session_or_connection_to_the_garbage_collector(rig):
    def alive():
        return sum(
            issubclass(type(x), GuardedSession | GuardedConnection) for x in gc.get_objects()
        )

    rig.add_pay()
    rig.send(execute("first.0"))
    gc.disable()
    try:
        before = alive()
        assert {rig.says(execute(f"a.{number}")) for number in range(5)} == {"done"}
        assert alive() <= before
    finally:
        gc.enable()


def test_an_async_caller_s_commands_run_on_its_own_loop_with_none_of_ours(async_rig):
    loops = []

    @async_rig.bank.transactional("pay", read_only=True)
    async def pay(ctx):
        loops.append(asyncio.get_running_loop())

    async def main():
        async with async_rig.running as bank:
            assert outcome(await bank.handle_async(execute())) == "done"
        assert loops == [asyncio.get_running_loop()]

    asyncio.run(main())
