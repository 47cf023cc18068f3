"""A transfer between two banks, as an open TCC transaction."""

from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from amends import Client, Context, Participant, Refuse, Tcc, Transaction, add_tables

FEE_ACCOUNT = "fees"


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"

    owner: Mapped[str] = mapped_column(String(64), primary_key=True)
    cents: Mapped[int]
    # The part of `cents` that is promised to transfers under way.
    held_cents: Mapped[int] = mapped_column(default=0)


add_tables(Base.metadata)


@dataclass
class Entry:
    owner: str
    cents: int


@dataclass
class Hold:
    net_cents: int
    fee_cents: int


def bank(name: str) -> Participant:
    participant = Participant(name)

    def account_of(ctx: Context, owner: str) -> Account:
        return ctx.session.get_one(Account, owner, with_for_update=True)

    def checked_account(ctx: Context, entry: Entry) -> Account:
        account = ctx.session.get(Account, entry.owner, with_for_update=True)
        if account is None:
            raise Refuse("there is no such account", code="no_account")
        if entry.cents <= 0:
            raise Refuse("the amount must be positive", code="bad_amount")
        return account

    @participant.transactional("debit")
    def debit(ctx: Context, entry: Entry) -> Hold:
        account = checked_account(ctx, entry)
        if account.cents - account.held_cents < entry.cents:
            raise Refuse("not enough money", code="insufficient_funds")
        account.held_cents += entry.cents
        fee_cents = entry.cents // 100
        return Hold(net_cents=entry.cents - fee_cents, fee_cents=fee_cents)

    @debit.confirm
    def take(ctx: Context, entry: Entry, hold: Hold) -> None:
        account = account_of(ctx, entry.owner)
        account.held_cents -= entry.cents
        account.cents -= entry.cents
        account_of(ctx, FEE_ACCOUNT).cents += hold.fee_cents

    @debit.compensate
    def release(ctx: Context, entry: Entry, _hold: Hold | None) -> None:
        account_of(ctx, entry.owner).held_cents -= entry.cents

    @participant.transactional("credit")
    def credit(ctx: Context, entry: Entry) -> None:
        checked_account(ctx, entry)

    @credit.confirm
    def give(ctx: Context, entry: Entry, _output: None) -> None:
        account_of(ctx, entry.owner).cents += entry.cents

    @credit.compensate
    def forget(ctx: Context, _entry: Entry, _output: None) -> None:
        """The try changed nothing: money that may yet be cancelled must not be spendable."""

    return participant


north = bank("north")
south = bank("south")


def transfer(client: Client, id: str, payer: str, payee: str, cents: int) -> Transaction:
    with client.open(Tcc("transfer", deadline=timedelta(minutes=1)), id=id) as tx:
        hold = tx.step("north.debit", Entry(payer, cents), returns=Hold)
        tx.step("south.credit", Entry(payee, hold.net_cents))
        return tx.commit()
