import asyncio

import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from amends import Done, Participant
from amends.testing import Harness
from tests.kit.bank import OPENING, Debit, Receipt


@pytest.fixture
def harness(bank):
    with Harness(bank.participant) as harness:
        yield harness


def test_repeated_commands_run_each_handler_once(bank, harness):
    step = harness.step("debit", Debit(10))
    first, second = step.execute(), step.execute()
    assert (first.outcome, first.handler_ran, second.handler_ran) == ("done", True, False)
    assert first.output(Receipt) == second.output(Receipt) == Receipt(step.key, OPENING)
    assert bank.account == (89, 0)
    assert [step.compensate().handler_ran for _ in range(2)] == [True, False]
    assert bank.account == (OPENING, 0)


def test_a_refusal_rolls_back_and_has_no_output(bank, harness):
    answer = harness.step("bank.debit", Debit(500)).execute()
    assert (answer.outcome, answer.code) == ("refused", "no_money")
    assert bank.account == (OPENING, 0)
    with pytest.raises(AssertionError, match="refused: no_money: not enough money> has no output"):
        answer.output()


def test_a_step_that_comes_after_its_undo_is_refused(bank, harness):
    step = harness.step("debit", Debit(10))
    assert step.compensate().outcome == "nothing_to_undo"
    assert step.execute().outcome == "refused"
    assert bank.account == (OPENING, 0)


def test_a_crash_rolls_back_a_transactional_handler_in_each_phase(bank, harness):
    step = harness.step("hold", 30, kind="try")
    crashed = step.execute(crash=True)
    assert (crashed.outcome, crashed.handler_ran, bank.account) == ("crashed", True, (OPENING, 0))
    step.execute()
    assert step.compensate(crash=True).outcome == step.confirm(crash=True).outcome == "crashed"
    assert bank.account == (70, 30)
    assert step.confirm().outcome == "confirmed"
    assert bank.account == (70, 0)
    assert step.compensate().outcome == "conflict"


def test_an_external_effect_outlives_a_crash_and_its_handler_runs_again(bank, harness):
    step = harness.step("card", 5)
    assert step.execute(crash=True).outcome == "crashed"
    assert bank.cards.charges == {step.key: 5}
    assert step.execute().handler_ran
    assert bank.cards.taken == 5


def test_the_undo_after_a_crash_gets_no_output_and_its_exception_is_raised(bank, harness):
    bank.mistake = "needs output"
    step = harness.step("card", 5)
    step.execute(crash=True)
    with pytest.raises(AttributeError, match="NoneType"):
        step.compensate()


def test_a_crash_before_the_handler_leaves_an_undo_with_no_effect_to_undo(bank, harness):
    step = harness.step("card", 5)
    assert step.execute(crash="before").outcome == "crashed"
    assert bank.cards.charges == {}
    assert step.compensate().handler_ran
    assert harness.step("card", 5).execute().outcome == "done"


def test_a_pivot_is_asked_and_not_undone(bank, harness):
    step = harness.step("approval", kind="pivot")
    assert step.execute().progress() == "waiting"
    assert step.compensate().outcome == "retry_later"
    bank.is_approved = True
    step.execute()
    assert step.compensate().outcome == "too_late"


def test_a_handler_sees_what_the_test_gave(new_database):
    echo = Participant("echo")

    @echo.transactional("tell")
    def tell(ctx):
        return Done([ctx.input("quote", int), ctx.transaction_id, ctx.abort_requested], label="hi")

    with Harness(echo, new_database()) as harness:
        step = harness.step("tell", kind="pivot", inputs={"quote": 7}, transaction_id="t-1")
        answer = step.execute(abort_requested=True)
    assert (answer.output(), answer.label) == ([7, "t-1", True], "hi")


def test_a_missing_undo_is_raised_before_any_effect(sqlite):
    mail = Participant("mail", sqlite("mail"))
    sent = []
    mail.external("send")(lambda ctx: sent.append(ctx.key))
    with Harness(mail) as harness, pytest.raises(Exception, match="has no compensate handler"):
        harness.step("send").execute()
    assert sent == []


def test_async_handlers_share_the_loop_and_engine_of_the_test(tmp_path):
    notes = Participant("notes")

    @notes.transactional("write")
    async def write(ctx):
        await ctx.session.execute(text("INSERT INTO notes VALUES (1)"))

    @write.compensate
    async def erase(ctx):
        await ctx.session.execute(text("DELETE FROM notes"))

    async def main():
        engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/notes.db")

        async def run(statement):
            async with engine.begin() as db:
                return await db.execute(text(statement))

        await run("CREATE TABLE notes (n INT)")
        counts = []
        async with Harness(notes, engine) as harness:
            step = harness.step("write")
            for command in (
                step.execute_async(crash=True),
                step.execute_async(),
                step.compensate_async(),
            ):
                await command
                counts.append((await run("SELECT count(*) FROM notes")).scalar())
            assert (await step.confirm_async()).outcome == "conflict"
        await engine.dispose()
        return counts

    assert asyncio.run(main()) == [0, 1, 0]


def test_mistakes_in_the_test_are_named(harness):
    with pytest.raises(ValueError, match=r"no action 'debt'.*debit"):
        harness.step("debt")
    with pytest.raises(ValueError, match="kind= is one of"):
        harness.step("debit", kind="tcc")
    with pytest.raises(ValueError, match="crash= is True or False"):
        harness.step("debit").compensate(crash="before")
    with pytest.raises(TypeError, match="Expected a Participant"):
        Harness("bank")
