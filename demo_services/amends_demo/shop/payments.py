"""The payments service: from a customer's account, or by card through an outside provider."""

from datetime import timedelta

from sqlalchemy import String, delete, update
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from amends import Context, Participant, Pending, Refuse, add_tables
from amends_demo.shop import card_gateway
from amends_demo.shop.messages import Order, Receipt

CHECK_AFTER = timedelta(minutes=1)


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"

    owner: Mapped[str] = mapped_column(String(64), primary_key=True)
    cents: Mapped[int]


class Sale(Base):
    """Money that the shop has taken and not given back."""

    __tablename__ = "sales"

    key: Mapped[str] = mapped_column(String(64), primary_key=True)
    order_id: Mapped[str] = mapped_column(String(64))
    cents: Mapped[int]


add_tables(Base.metadata)
payments = Participant("payments")


@payments.transactional("charge")
def charge(ctx: Context, order: Order) -> Receipt:
    account = ctx.session.get(Account, order.customer, with_for_update=True)
    if account is None or account.cents < order.cents:
        raise Refuse("not enough money", code="insufficient_funds")
    account.cents -= order.cents
    ctx.session.add(Sale(key=ctx.key, order_id=order.id, cents=order.cents))
    return Receipt(number=ctx.key, cents=order.cents)


@charge.compensate
def refund(ctx: Context, order: Order, _receipt: Receipt | None) -> None:
    # Add the amount back. Restoring the old balance would erase what other sagas did since.
    ctx.session.execute(
        update(Account)
        .where(Account.owner == order.customer)
        .values(cents=Account.cents + order.cents)
    )
    remove_sale(ctx.session, ctx.key)


@payments.external("charge_card")
def charge_card(ctx: Context, order: Order) -> Receipt | Pending:
    # The provider keeps one charge per key, so every run after the first only reads its status.
    if ctx.abort_requested:
        status = card_gateway.withdraw(ctx.key)
    else:
        status = card_gateway.charge(ctx.key, order, reference=ctx.transaction_id)

    if status == "processing":
        # The webhook wakes this step sooner. The check is for a webhook that gets lost.
        return Pending({"status": status}, check_after=CHECK_AFTER)
    if status != "succeeded":
        raise Refuse(f"the card payment was {status}", code=f"card_{status}", no_effect=True)

    sale = Sale(key=ctx.key, order_id=order.id, cents=order.cents)
    ctx.on_done(lambda session: session.add(sale))
    return Receipt(number=ctx.key, cents=order.cents)


@charge_card.compensate
def void_card(ctx: Context, _order: Order, _receipt: Receipt | None) -> None:
    # There may be no receipt, and the charge may still be on its way. Voiding the key refunds
    # a charge that has happened, and makes the provider turn down one that has yet to arrive.
    card_gateway.void(ctx.key)
    ctx.on_done(lambda session: remove_sale(session, ctx.key))


def remove_sale(session: Session, key: str) -> None:
    session.execute(delete(Sale).where(Sale.key == key))
