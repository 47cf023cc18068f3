"""The inventory service. Reserving is the saga's pivot, so it needs no undo."""

from opentelemetry import trace
from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from amends import Context, Participant, Refuse, add_tables
from amends_demo.shop.messages import Order


class Base(DeclarativeBase):
    pass


class Stock(Base):
    __tablename__ = "stock"

    product: Mapped[str] = mapped_column(String(64), primary_key=True)
    on_hand: Mapped[int]


add_tables(Base.metadata)
inventory = Participant("inventory")
tracer = trace.get_tracer(__name__)


@inventory.transactional("reserve")
def reserve(ctx: Context, order: Order) -> None:
    with tracer.start_as_current_span("look up stock"):
        stock = ctx.session.get(Stock, order.product, with_for_update=True)
    if stock is None or stock.on_hand < order.quantity:
        raise Refuse(f"{order.product} is out of stock", code="out_of_stock")
    stock.on_hand -= order.quantity
