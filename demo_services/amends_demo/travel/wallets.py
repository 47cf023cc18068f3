"""The agency's payment service. Held money can be spent by nobody until the decision."""

from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from amends import Context, Participant, Refuse, add_tables
from amends_demo.travel.messages import Payment


class Base(DeclarativeBase):
    pass


class Wallet(Base):
    __tablename__ = "wallets"

    owner: Mapped[str] = mapped_column(String(64), primary_key=True)
    available_cents: Mapped[int]
    held_cents: Mapped[int] = mapped_column(default=0)


class Fare(Base):
    """Money that the agency has been paid."""

    __tablename__ = "fares"

    key: Mapped[str] = mapped_column(String(64), primary_key=True)
    trip_id: Mapped[str] = mapped_column(String(64))
    traveller: Mapped[str] = mapped_column(String(64))
    cents: Mapped[int]


add_tables(Base.metadata)
wallets = Participant("wallets")


@wallets.transactional("hold")
def hold(ctx: Context, payment: Payment) -> None:
    wallet = ctx.session.get(Wallet, payment.traveller, with_for_update=True)
    if wallet is None or wallet.available_cents < payment.cents:
        raise Refuse("not enough money", code="insufficient_funds")
    wallet.available_cents -= payment.cents
    wallet.held_cents += payment.cents


@hold.confirm
def capture(ctx: Context, payment: Payment, _output: None) -> None:
    wallet = ctx.session.get_one(Wallet, payment.traveller, with_for_update=True)
    wallet.held_cents -= payment.cents
    ctx.session.add(Fare(key=ctx.key, **payment.model_dump()))


@hold.compensate
def release(ctx: Context, payment: Payment, _output: None) -> None:
    wallet = ctx.session.get_one(Wallet, payment.traveller, with_for_update=True)
    wallet.held_cents -= payment.cents
    wallet.available_cents += payment.cents
