import itertools
from datetime import timedelta

import pytest
from sqlalchemy import make_url, text

from amends import Participant, Retry, Saga, Tcc
from amends_coordinator.testing import SweepFailed, sweep
from tests.kit.bank import OPENING, Bank, Debit, purchase, reservation


def sweep_bank(bank, plan, check=lambda: None, **options):
    return sweep(plan, participants=[bank.participant], reset=bank.reset, check=check, **options)


def sweep_purchase(bank, **options):
    def check(*results):
        bought = sum(result.committed for result in results)
        assert bank.account == (OPENING - 11 * bought, 0)
        assert bank.cards.taken == 5 * bought

    return sweep_bank(bank, purchase(), check, **options)


def sweep_two_purchases(bank, **options):
    return sweep_purchase(bank, alongside=purchase(), **options)


def sweep_two_reservations(bank, **options):
    def check(*results):
        assert bank.account == (OPENING - 60 * sum(result.committed for result in results), 0)

    return sweep_bank(bank, reservation(60), check, alongside=reservation(60), **options)


def failure_of(run, *arguments, **options):
    with pytest.raises(SweepFailed) as caught:
        run(*arguments, **options)
    return caught.value


@pytest.mark.parametrize("run", [sweep_two_purchases, sweep_two_reservations])
def test_a_right_service_passes(bank, run):
    report = run(bank)
    assert report.committed and report.aborted


PLANTED = {
    "wrong amount": (
        sweep_purchase,
        [
            "bank.debit runs.",
            "no answer comes before the deadline.",
            "the coordinator decides to abort, for the deadline.",
            "the undo of bank.debit runs.",
        ],
        "the check fails: assert (99, 0) == (100, 0)",
    ),
    "ignores key": (
        sweep_purchase,
        [
            "bank.debit runs.",
            "bank.card runs, and bank crashes before it has recorded that.",
            "bank.card runs.",
            "bank.look runs.",
            "the coordinator decides to commit.",
        ],
        "the check fails: assert 10 == (5 * 1)",
    ),
    "needs output": (sweep_purchase, None, "the undo of bank.card keeps failing, so the trans"),
    "needs effect": (sweep_purchase, None, "the undo of bank.card keeps failing, so the trans"),
    "confirm can fail": (sweep_two_reservations, None, "the confirm of bank.hold keeps failing"),
    "overwrites": (sweep_two_purchases, None, "the check fails: assert (100, 0) == (89, 0)"),
}


@pytest.mark.parametrize("mistake", PLANTED)
def test_a_planted_mistake_is_told_and_replays_until_it_is_mended(bank, mistake):
    run, story, problem = PLANTED[mistake]
    bank.mistake = mistake
    failure = failure_of(run, bank)
    assert failure.problem.startswith(problem)
    assert story in (None, failure.story)
    assert f"replay={failure.replay}" in str(failure)

    assert failure_of(run, bank, replay=failure.replay).story == failure.story
    for needless in range(len(failure.replay)):
        fewer = failure.replay[:needless] + failure.replay[needless + 1 :]
        try:
            assert run(bank, replay=fewer).runs == 1
        except ValueError as error:
            assert "never came to" in str(error)

    bank.mistake = None
    assert run(bank, replay=failure.replay).runs == 1


def test_the_cause_is_the_handlers_own_exception(bank):
    bank.mistake = "needs output"
    failure = failure_of(sweep_purchase, bank)
    assert isinstance(failure.__cause__, AttributeError)
    assert "'NoneType' object has no attribute 'reference' (in void, bank.py:" in str(failure)


def test_an_undo_that_overwrites_shows_only_beside_another_saga(bank):
    bank.mistake = "overwrites"
    assert sweep_purchase(bank).aborted
    labels = [line.partition(":")[0] for line in failure_of(sweep_two_purchases, bank).story]
    assert [label for label, _ in itertools.groupby(labels)] == ["first", "second", "first"]


def test_an_outside_effect_in_a_transactional_action_is_caught(sqlite):
    mail, sent = Participant("mail", sqlite("mail")), []
    mail.transactional("send")(lambda ctx: sent.append(ctx.key))
    failure = failure_of(
        sweep,
        Saga("notify").pivot("mail.send"),
        participants=mail,
        reset=sent.clear,
        check=lambda result: len(sent) == result.committed,
    )
    assert failure.replay == ["participant-crash execute mail.send"]
    assert failure.problem == "the check returns False."


def test_parallel_steps_that_depend_on_their_order_are_caught(bank):
    plan = Saga("both").step("bank.debit", Debit(10)).step("bank.look", after=[])

    def check(result):
        assert result.aborted or result.output("bank.look") == 89

    failure = failure_of(sweep_bank, bank, plan, check, crashes=0)
    assert failure.replay == ["overtaken execute bank.debit"]


def test_a_fault_of_the_network_is_narrowed_to_the_command_that_matters(bank):
    plan = purchase().retriable("bank.look", name="last")
    failure = failure_of(
        sweep_bank,
        bank,
        plan,
        lambda result: (
            not any(
                event.step == "last"
                and event.failed_attempts
                and "No answer" in str(result.history)
                for event in result.history
            )
        ),
    )
    assert failure.replay == ["reply-lost execute last"]


def test_every_failure_point_meets_every_crash_point(bank):
    plan = Saga("two").step("bank.debit", Debit(1), name="a").step("bank.debit", Debit(1), name="b")
    # For each ending: the run, three with network trouble, a coordinator crash for each command
    # that is answered, and a participant crash for each handler of the service that runs.
    endings = {
        "none": (2, 2),
        "a refused": (2, 0),
        "a arrives too late": (1, 0),
        "a never answered": (1, 1),
        "b refused": (4, 2),
        "b arrives too late": (3, 2),
        "b never answered": (3, 3),
    }
    once = sweep_bank(bank, plan).runs
    assert once == sum(4 + sum(crashes) for crashes in endings.values())
    assert sweep_bank(bank, plan, crashes=0).runs == 4 * len(endings)
    assert sweep_bank(bank, plan, crashes=2).runs > once


def test_late_repeated_and_overtaken_commands_meet_the_guard(bank):
    replay = [
        "refused execute bank.hold",
        "overtaken execute bank.look",
        "repeated compensate bank.look",
        "repeated-late execute bank.hold",
        "coordinator-crash compensate bank.hold",
    ]
    story = sweep_bank(bank, reservation(5), replay=replay).story
    assert story[0] == "bank.hold is made to refuse."
    assert "bank.look is turned away, since the abort got there first." in story
    assert "the cancel of bank.look arrives a second time and finds nothing to undo." in story
    assert "the coordinator crashes before it hears, and restarts." in story
    assert story[-1] == "bank.hold arrives late and refuses: The test made this step refuse."


def test_a_pivot_whose_answer_is_lost_commits_at_the_deadline(bank):
    report = sweep_purchase(bank, replay=["never-answered execute bank.look"])
    assert report.story[-2:] == [
        "the question whether bank.look happened is answered with yes.",
        "the coordinator decides to commit.",
    ]


def test_a_semantic_lock_mends_the_overwrite_and_a_failed_run_leaves_none_behind(bank):
    def plan(last):
        return Saga("locked").step("bank.lock").step("bank.debit", Debit(10)).pivot(last)

    def check(*results):
        assert bank.account == (OPENING - 11 * sum(result.committed for result in results), 0)

    bank.mistake = "overwrites"
    failure_of(sweep_bank, bank, plan("bank.broken"))
    assert sweep_bank(bank, plan("bank.look"), check, alongside=plan("bank.look")).committed


def test_a_long_wait_ends_by_on_wait_or_by_the_deadline(bank):
    plan = Saga("slow", deadline=timedelta(days=365)).step("bank.approval")
    failure = failure_of(sweep_bank, bank, plan)
    assert failure.story[1] == "the coordinator decides to abort, for the deadline."
    assert "must_commit=False" in failure.problem
    assert sweep_bank(bank, plan, must_commit=False).committed == 0
    assert sweep_bank(bank, plan, on_wait=lambda: setattr(bank, "is_approved", True)).committed


@pytest.mark.parametrize("kind", ["pivot", "retriable"])
def test_a_wait_that_no_deadline_can_end_is_stuck(bank, kind):
    plan = getattr(Saga("slow"), kind)("bank.approval")
    assert "never ends" in failure_of(sweep_bank, bank, plan).problem


@pytest.mark.parametrize("retry", [None, Retry(max_attempts=1)])
def test_a_step_that_always_raises_does_not_pass_as_an_abort(bank, retry):
    plan = Saga("s").step("bank.broken", retry=retry)
    failure = failure_of(sweep_bank, bank, plan, must_commit=False)
    assert (failure.problem, failure.replay) == ("bank.broken keeps failing.", [])


def test_a_plan_with_one_attempt_a_step_passes(bank):
    once = Retry(max_attempts=1)
    plan = Tcc("once").step("bank.hold", 5, retry=once).pivot("bank.card", 5, retry=once)

    def check(result):
        paid = 5 * result.committed
        assert (bank.account, bank.cards.taken) == ((OPENING - paid, 0), paid)

    assert sweep_bank(bank, plan, check).aborted


def test_a_reset_may_bind_a_new_database(sqlite):
    bank, numbers = Bank(sqlite("first")), itertools.count()
    reset = bank.reset

    def move():
        bank.engine = sqlite(next(numbers))
        bank.participant.bind(bank.engine)
        reset()

    bank.reset = move
    assert sweep_purchase(bank, crashes=0).committed


@pytest.mark.postgres
def test_it_runs_async_handlers_on_postgresql(postgres):
    url = make_url(postgres.create_database()).set(drivername="postgresql+psycopg_async")
    sums = Participant("sums", url)

    @sums.transactional("add")
    async def add(ctx):
        return await ctx.session.scalar(text("SELECT 1 + 2"))

    def check(result):
        assert result.aborted or result.output("sums.add") == 3

    plan = Saga("s").pivot("sums.add")
    assert sweep(plan, participants=[sums], reset=lambda: None, check=check).committed


async def awaited():
    pass


@pytest.mark.parametrize(
    ("plan", "options", "message"),
    [
        (Saga("s").step("bnk.debit"), {}, "needs the participant 'bnk'.*bank"),
        (Saga("s").step("bank.debt"), {}, "no action 'debt'.*debit"),
        (Saga("s").pivot("bank.look").step("bank.lock"), {}, "Move it before"),
        ("purchase", {}, "A plan is a Saga"),
        (purchase(), {"check": lambda: ["a broken rule"]}, "neither pass nor fail"),
        (purchase(), {"check": awaited}, "not an `async def`"),
        (purchase(), {"check": lambda: awaited()}, "returned a coroutine"),
        (purchase(), {"check": lambda first, second: None}, "one result for each plan"),
        (purchase(), {"crashes": -1}, "0 or more"),
        (purchase(), {"replay": ["explode"]}, "TROUBLE PHASE STEP"),
        (purchase(), {"replay": "refused execute nobody"}, "no step 'nobody'"),
        (purchase(), {"replay": ["other refused execute bank.look"]}, "alongside="),
        (purchase(), {"replay": ["refused confirm bank.look"]}, "only an execute"),
        (purchase(), {"replay": ["repeated compensate bank.debit"]}, "never came to"),
    ],
)
def test_mistakes_in_the_test_are_named(bank, plan, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep_bank(bank, plan, **options)
