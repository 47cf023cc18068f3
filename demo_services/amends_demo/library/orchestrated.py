"""The loan as a plan. The coordinator knows the order, and no service knows another."""

from collections.abc import Callable

from sqlalchemy import Engine
from sqlalchemy.orm import Session

from amends import Context, Participant, Saga
from amends.events import Outbox
from amends_demo.books import Databases
from amends_demo.library import work
from amends_demo.library.work import Loan

Work = Callable[[Session, Loan], None]


def loan_plan(loan: Loan) -> Saga:
    """The notice cannot be undone, so it comes last, as the pivot."""
    return (
        Saga("lend-book")
        .step("catalog.check_out", loan)
        .step("billing.charge", loan)
        .step("members.add_loan", loan)
        .pivot("notices.send", loan)
        .retriable("desk.approve", loan)
        .on_abort("desk.reject", loan)
    )


def request_loan(desk: Engine, outbox: Outbox, loan: Loan) -> None:
    with Session(desk) as session, session.begin():
        work.take_request(session, loan)
        outbox.start(loan_plan(loan), id=loan.id, session=session)


def participants(databases: Databases) -> dict[str, Participant]:
    services = {name: Participant(name, database) for name, database in databases.items()}
    _offer(services["catalog"], "check_out", work.check_out, work.put_back)
    _offer(services["billing"], "charge", work.charge, work.refund)
    _offer(services["members"], "add_loan", work.add_loan, work.remove_loan)
    _offer(services["notices"], "send", work.send_notice)
    # For a plan that must send its notice early.
    _offer(services["notices"], "send_early", work.send_notice, work.send_correction)
    _offer(services["desk"], "approve", work.approve)
    _offer(services["desk"], "reject", work.reject)
    return services


def _offer(service: Participant, name: str, do: Work, undo: Work | None = None) -> None:
    @service.transactional(name)
    def action(ctx: Context, loan: Loan) -> None:
        do(ctx.session, loan)

    if undo is not None:

        @action.compensate
        def compensate(ctx: Context, loan: Loan, output: None) -> None:
            undo(ctx.session, loan)
