"""What each service does for a loan, and how it undoes that. None of it knows who calls it."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Update
from sqlalchemy.orm import Session

from amends import Refuse
from amends_demo.library.tables import accounts, books, journal, mailboxes, members, requests

FEE_CENTS = 150


@dataclass(frozen=True)
class Loan:
    id: str
    title: str
    member: str


def loan_failing_at(step: int | None, id: str) -> Loan:
    """A loan that step 1, 2, 3 or 4 refuses, or that none does."""
    member = {2: "broke", 3: "at-limit", 4: "no-address"}.get(step or 0, "regular")
    return Loan(id, "Rare Folio" if step == 1 else "Atlas", member)


def take_request(session: Session, loan: Loan) -> None:
    session.execute(requests.insert().values(loan=loan.id, status="requested"))


def approve(session: Session, loan: Loan) -> None:
    session.execute(requests.update().filter_by(loan=loan.id).values(status="approved"))


def reject(session: Session, loan: Loan) -> None:
    session.execute(requests.update().filter_by(loan=loan.id).values(status="rejected"))


def check_out(session: Session, loan: Loan) -> None:
    _apply(session, loan, "checked out", _add_copies(loan, -1).where(books.c.copies > 0), "no_copy")


def put_back(session: Session, loan: Loan) -> None:
    _apply(session, loan, "put back", _add_copies(loan, 1))


def charge(session: Session, loan: Loan) -> None:
    debit = _add_cents(loan, -FEE_CENTS).where(accounts.c.cents >= FEE_CENTS)
    _apply(session, loan, "charged", debit, "no_money")


def refund(session: Session, loan: Loan) -> None:
    _apply(session, loan, "refunded", _add_cents(loan, FEE_CENTS))


def add_loan(session: Session, loan: Loan) -> None:
    one_more = _add_loans(loan, 1).where(members.c.loans < members.c.most_loans)
    _apply(session, loan, "added", one_more, "too_many_loans")


def remove_loan(session: Session, loan: Loan) -> None:
    _apply(session, loan, "removed", _add_loans(loan, -1))


def send_notice(session: Session, loan: Loan) -> None:
    _apply(session, loan, "notified", _add_notice(loan), "no_address")


def send_correction(session: Session, loan: Loan) -> None:
    """A notice cannot be taken back. The most that an undo can do is to send another."""
    _apply(session, loan, "corrected", _add_notice(loan))


def _apply(session: Session, loan: Loan, entry: str, change: Update, refusal: str = "") -> None:
    result: Any = session.execute(change)
    if refusal and not result.rowcount:
        raise Refuse(refusal.replace("_", " "), code=refusal)
    session.execute(journal.insert().values(loan=loan.id, entry=entry))


def _add_copies(loan: Loan, copies: int) -> Update:
    return books.update().filter_by(title=loan.title).values(copies=books.c.copies + copies)


def _add_cents(loan: Loan, cents: int) -> Update:
    return accounts.update().filter_by(member=loan.member).values(cents=accounts.c.cents + cents)


def _add_loans(loan: Loan, loans: int) -> Update:
    return members.update().filter_by(member=loan.member).values(loans=members.c.loans + loans)


def _add_notice(loan: Loan) -> Update:
    return mailboxes.update().filter_by(member=loan.member).values(notices=mailboxes.c.notices + 1)
