"""A till and a kitchen that talk through events: `python kitchen.py nats://127.0.0.1:4222`."""

import sys
import time
import uuid
from dataclasses import dataclass

from sqlalchemy import create_engine, text

from amends.events import EventContext, Inbox, Outbox, Relay
from amends.events.nats import Nats


@dataclass
class Order:
    id: str
    dish: str


till_database = create_engine("sqlite:///till.db")
till = Outbox("till", till_database)
till.create_tables()


def order_and_cancel(order: Order) -> None:
    with till_database.begin() as connection:
        till.publish("order.placed", order, saga=order.id, session=connection)
    with till_database.begin() as connection:
        till.publish("order.cancelled", order, saga=order.id, session=connection)


kitchen_database = create_engine("sqlite:///kitchen.db")
kitchen = Inbox(Outbox("kitchen", kitchen_database))
kitchen.outbox.create_tables()


@kitchen.on("order.placed")
def make_ticket(ctx: EventContext, order: Order) -> None:
    ctx.session.execute(text("INSERT INTO tickets VALUES (:id, :dish, 'open')"), vars(order))
    ctx.publish("ticket.made", order)


@kitchen.on("order.cancelled")
def void_ticket(ctx: EventContext, order: Order) -> None:
    ctx.session.execute(text("UPDATE tickets SET state = 'void' WHERE id = :id"), vars(order))


def state_of(order: Order) -> str | None:
    with kitchen_database.connect() as connection:
        return connection.scalar(text("SELECT state FROM tickets WHERE id = :id"), vars(order))


def main(url: str) -> None:
    with kitchen_database.begin() as connection:
        connection.execute(text("CREATE TABLE IF NOT EXISTS tickets (id, dish, state)"))
    order = Order(f"order-{uuid.uuid4()}", "soup")

    broker = Nats(url)
    with Relay(till, broker=broker), Relay(kitchen, broker=broker):
        order_and_cancel(order)
        while state_of(order) != "void":
            time.sleep(0.05)
    print(f"The ticket for the {order.dish} is void.")


if __name__ == "__main__":
    main(sys.argv[1])
