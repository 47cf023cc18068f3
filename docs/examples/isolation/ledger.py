"""Commutative updates, the pessimistic view and choosing by value, on accounts."""

from dataclasses import dataclass

from sqlalchemy import String, update
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from amends import Context, Participant, Plan, Refuse, Saga, Tcc, add_tables

LARGE_CENTS = 10_000_00


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"

    owner: Mapped[str] = mapped_column(String(64), primary_key=True)
    cents: Mapped[int]
    held_cents: Mapped[int] = mapped_column(default=0)


@dataclass
class Entry:
    owner: str
    cents: int


add_tables(Base.metadata)
ledger = Participant("ledger")


def account_with_funds(ctx: Context, entry: Entry) -> Account:
    account = ctx.session.get_one(Account, entry.owner, with_for_update=True)
    if account.cents - account.held_cents < entry.cents:
        raise Refuse("not enough money", code="insufficient_funds")
    return account


@ledger.transactional("withdraw")
def withdraw(ctx: Context, entry: Entry) -> None:
    account_with_funds(ctx, entry).cents -= entry.cents


@withdraw.compensate
def put_back(ctx: Context, entry: Entry, _output: None) -> None:
    account = update(Account).where(Account.owner == entry.owner)
    ctx.session.execute(account.values(cents=Account.cents + entry.cents))


@ledger.transactional("deposit")
def deposit(ctx: Context, entry: Entry) -> None:
    ctx.session.get_one(Account, entry.owner, with_for_update=True).cents += entry.cents


@ledger.transactional("hold")
def hold(ctx: Context, entry: Entry) -> None:
    account_with_funds(ctx, entry).held_cents += entry.cents


@hold.confirm
def capture(ctx: Context, entry: Entry, _output: None) -> None:
    account = ctx.session.get_one(Account, entry.owner, with_for_update=True)
    account.held_cents -= entry.cents
    account.cents -= entry.cents


@hold.compensate
def release(ctx: Context, entry: Entry, _output: None) -> None:
    ctx.session.get_one(Account, entry.owner, with_for_update=True).held_cents -= entry.cents


def credit_last(payer: str, payee: str, cents: int) -> Saga:
    return (
        Saga("transfer")
        .step("ledger.withdraw", Entry(payer, cents))
        .pivot("fraud.review")
        .retriable("ledger.deposit", Entry(payee, cents))
    )


def by_value(payer: str, payee: str, cents: int) -> Plan:
    if cents < LARGE_CENTS:
        return credit_last(payer, payee, cents)
    return (
        Tcc("large-transfer")
        .step("ledger.hold", Entry(payer, cents))
        .pivot("fraud.review")
        .retriable("ledger.deposit", Entry(payee, cents))
    )
