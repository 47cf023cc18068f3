"""A participant with one action of each kind. Run it with `python wallet.py`."""

import os
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import select, update
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from amends import Context, Participant, Refuse, is_locked


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    name: Mapped[str] = mapped_column(primary_key=True)
    cents: Mapped[int]


class Payout(Base):
    __tablename__ = "payouts"
    reference: Mapped[str] = mapped_column(primary_key=True)


class Bank:
    """Stands in for an outside system that takes an idempotency key."""

    def __init__(self) -> None:
        self.sent: dict[str, int] = {}
        self.voided: set[str] = set()

    def send(self, cents: int, *, key: str) -> str:
        if key in self.voided:
            raise PermissionError("The key was voided.")
        self.sent.setdefault(key, cents)
        return f"payout-{key}"

    def void(self, *, key: str) -> None:
        self.voided.add(key)
        self.sent.pop(key, None)


bank = Bank()


@dataclass
class Payment:
    account: str
    cents: int


wallet = Participant("wallet", os.environ.get("WALLET_DATABASE", "sqlite:///wallet.db"))


@wallet.transactional("debit")
def debit(ctx: Context, payment: Payment) -> int:
    ctx.lock(f"account:{payment.account}", wait=timedelta(seconds=5))
    account = ctx.session.get(Account, payment.account, with_for_update=True)
    if account is None or account.cents < payment.cents:
        raise Refuse("not enough money", code="insufficient_funds")
    account.cents -= payment.cents
    return account.cents


@debit.compensate
def refund(ctx: Context, payment: Payment) -> None:
    credit = update(Account).values(cents=Account.cents + payment.cents)
    ctx.session.execute(credit.where(Account.name == payment.account))


@wallet.external("pay_out")
def pay_out(ctx: Context, payment: Payment) -> str:
    reference = bank.send(payment.cents, key=ctx.key)
    ctx.on_done(lambda session: session.add(Payout(reference=reference)))
    return reference


@pay_out.compensate
def recall(ctx: Context, payment: Payment, reference: str | None) -> None:
    bank.void(key=ctx.key)  # Whether or not the payout has arrived.
    if reference is not None:
        ctx.on_done(lambda session: session.delete(session.get_one(Payout, reference)))


def settled_accounts(session: Session) -> list[Account]:
    return list(session.scalars(select(Account).where(~is_locked("account:" + Account.name))))


def create_tables() -> None:
    wallet.create_tables()
    Base.metadata.create_all(wallet.engine)


if __name__ == "__main__":
    create_tables()
    wallet.serve(os.environ.get("WALLET_ADDRESS", "127.0.0.1:50061"))
