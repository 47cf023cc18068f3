"""The mail service. A letter cannot be called back, so it is queued only after the decision."""

from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from amends import Context, Participant, add_tables
from amends_demo.shop.messages import Order


class Base(DeclarativeBase):
    pass


class Letter(Base):
    __tablename__ = "letters"

    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[str] = mapped_column(String(64))
    recipient: Mapped[str] = mapped_column(String(64))
    kind: Mapped[str] = mapped_column(String(16))


add_tables(Base.metadata)
mail = Participant("mail")


@mail.transactional("confirm")
def confirm(ctx: Context, order: Order) -> None:
    ctx.session.add(Letter(order_id=order.id, recipient=order.customer, kind="confirmation"))


@mail.transactional("apologise")
def apologise(ctx: Context, order: Order) -> None:
    ctx.session.add(Letter(order_id=order.id, recipient=order.customer, kind="apology"))
