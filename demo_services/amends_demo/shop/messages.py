"""The payloads that the shop's services agree on."""

from typing import Literal

from pydantic import BaseModel, PositiveInt

# The mock provider's test cards. Each is named for what becomes of a charge on it.
Card = Literal["instant", "slow", "declined", "silent"]


class Order(BaseModel):
    id: str
    customer: str
    product: str
    quantity: PositiveInt
    cents: PositiveInt
    # With no card, the order is paid from the customer's account.
    card: Card | None = None


class Receipt(BaseModel):
    number: str
    cents: int
