"""The loan as events. There is no coordinator: each service knows which events concern it."""

from collections.abc import Callable

from sqlalchemy import Engine
from sqlalchemy.orm import Session

from amends import Refuse
from amends.events import EventContext, Inbox, Outbox
from amends_demo.books import Databases
from amends_demo.library import work
from amends_demo.library.work import Loan


def request_loan(desk: Engine, outbox: Outbox, loan: Loan) -> None:
    with Session(desk) as session, session.begin():
        work.take_request(session, loan)
        outbox.publish("loan.requested", loan, saga=loan.id, session=session)


def inboxes(databases: Databases) -> dict[str, Inbox]:
    services = {name: Inbox(Outbox(name, database)) for name, database in databases.items()}
    desk, catalog, billing = services["desk"], services["catalog"], services["billing"]
    members, notices = services["members"], services["notices"]

    @catalog.on("loan.requested")
    def check_out(ctx: EventContext, loan: Loan) -> None:
        _attempt(ctx, work.check_out, loan, done="book.checked_out", refused="book.refused")

    @billing.on("book.checked_out")
    def charge(ctx: EventContext, loan: Loan) -> None:
        _attempt(ctx, work.charge, loan, done="fee.charged", refused="fee.refused")

    @members.on("fee.charged")
    def add_loan(ctx: EventContext, loan: Loan) -> None:
        _attempt(ctx, work.add_loan, loan, done="loan.added", refused="loan.refused")

    @notices.on("loan.added")
    def send_notice(ctx: EventContext, loan: Loan) -> None:
        _attempt(ctx, work.send_notice, loan, done="notice.sent", refused="notice.refused")

    @desk.on("notice.sent")
    def approve(ctx: EventContext, loan: Loan) -> None:
        work.approve(ctx.session, loan)

    # The way back. Each service undoes its work once the next one has refused, or has undone.

    @members.on("notice.refused")
    def remove_loan(ctx: EventContext, loan: Loan) -> None:
        work.remove_loan(ctx.session, loan)
        ctx.publish("loan.removed", loan)

    @billing.on("loan.refused", "loan.removed")
    def refund(ctx: EventContext, loan: Loan) -> None:
        work.refund(ctx.session, loan)
        ctx.publish("fee.refunded", loan)

    @catalog.on("fee.refused", "fee.refunded")
    def put_back(ctx: EventContext, loan: Loan) -> None:
        work.put_back(ctx.session, loan)
        ctx.publish("book.put_back", loan)

    @desk.on("book.refused", "book.put_back")
    def reject(ctx: EventContext, loan: Loan) -> None:
        work.reject(ctx.session, loan)

    return services


def _attempt(
    ctx: EventContext, do: Callable[[Session, Loan], None], loan: Loan, *, done: str, refused: str
) -> None:
    """Here a refusal is an event like any other. The savepoint takes back the work before it."""
    try:
        with ctx.session.begin_nested():
            do(ctx.session, loan)
    except Refuse:
        ctx.publish(refused, loan)
    else:
        ctx.publish(done, loan)
