"""The orders service. An order is pending until its saga approves or rejects it."""

from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from amends import Context, Participant, Refuse, add_tables
from amends_demo.shop.messages import Order, Receipt


class Base(DeclarativeBase):
    pass


class OrderRow(Base):
    __tablename__ = "orders"

    id: Mapped[str] = mapped_column(String(64), primary_key=True)
    customer: Mapped[str] = mapped_column(String(64))
    product: Mapped[str] = mapped_column(String(64))
    quantity: Mapped[int]
    cents: Mapped[int]
    card: Mapped[str | None] = mapped_column(String(16))
    status: Mapped[str] = mapped_column(String(16))
    receipt: Mapped[str | None] = mapped_column(String(64))


add_tables(Base.metadata)
orders = Participant("orders")


@orders.transactional("create")
def create(ctx: Context, order: Order) -> None:
    if ctx.session.get(OrderRow, order.id):
        raise Refuse(f"order {order.id} already exists", code="duplicate_order")
    ctx.session.add(OrderRow(**order.model_dump(), status="pending"))


@create.compensate
def reject(ctx: Context, order: Order, _output: None) -> None:
    # An undo is a new fact, not an erasure: the customer may have seen this order.
    ctx.session.get_one(OrderRow, order.id).status = "rejected"


@orders.transactional("approve")
def approve(ctx: Context, order: Order) -> None:
    row = ctx.session.get_one(OrderRow, order.id)
    row.status = "approved"
    row.receipt = ctx.input("receipt", Receipt).number
