"""A shop whose orders are sagas: each step takes effect at once, and is undone on abort."""

from amends_demo.shop.books import PARTICIPANTS, audit, bind, reset
from amends_demo.shop.messages import Order, Receipt
from amends_demo.shop.plans import place_order

__all__ = ["PARTICIPANTS", "Order", "Receipt", "audit", "bind", "place_order", "reset"]
