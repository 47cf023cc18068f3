"""Saves an order and starts its saga in one transaction: `python orders.py DATABASE COORDINATOR`.

The coordinator must know a participant "payments" with an action "charge".
"""

import sys
import time

from sqlalchemy import Engine, create_engine
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from amends import Saga
from amends.events import Outbox, Relay

outbox = Outbox("orders")


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    cents: Mapped[int]


def place_order(engine: Engine, cents: int) -> None:
    with Session(engine) as session, session.begin():
        order = Order(cents=cents)
        session.add(order)
        session.flush()  # Gives the order its id.
        plan = Saga("place-order").step("payments.charge", {"order": order.id, "cents": cents})
        outbox.start(plan, id=f"order-{order.id}", session=session)


def main(database: str, coordinator: str) -> None:
    engine = create_engine(database)
    Base.metadata.create_all(engine)
    outbox.bind(engine).create_tables()

    with Relay(outbox, coordinator=coordinator):
        place_order(engine, 1999)
        while outbox.backlog().waiting:  # A service would serve its requests here.
            time.sleep(0.05)
    engine.dispose()


async def place_order_async(engine: AsyncEngine, plan: Saga, id: str) -> None:
    async with AsyncSession(engine) as session, session.begin():
        await outbox.start_async(plan, id=id, session=session)


if __name__ == "__main__":
    main(*sys.argv[1:])
