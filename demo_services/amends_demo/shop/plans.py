"""The caller's side of the shop."""

from datetime import timedelta

from amends import Saga
from amends_demo.shop.messages import Order


def place_order(order: Order, deadline: timedelta = timedelta(minutes=5)) -> Saga:
    pay = "payments.charge_card" if order.card else "payments.charge"
    return (
        Saga("place-order", deadline=deadline)
        .step("orders.create", order)
        .step(pay, order)
        .pivot("inventory.reserve", order)
        .retriable("orders.approve", order, uses={"receipt": pay})
        .retriable("mail.confirm", order)
        .on_abort("mail.apologise", order)
    )
