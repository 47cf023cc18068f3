"""The business work, which is the same statement on the same driver for every system."""

from sqlalchemy import Connection, text
from sqlalchemy.orm import Session

STEPS = 3
ACCOUNTS = 12_000

_ADD = text("UPDATE accounts SET balance = balance + :amount WHERE id = :account")
_MOVE = text(
    "UPDATE accounts SET held = held + :held * :amount, balance = balance + :paid * :amount "
    "WHERE id = :account"
)


def entry(saga: int, step: int) -> dict[str, int]:
    """The account that a step credits, and the amount.

    Amounts differ between the sagas of one account, so that a lost step cannot hide a doubled one.
    """
    return {"account": (saga * STEPS + step) % ACCOUNTS, "amount": 1 + saga % 9973}


def credit(database: Connection | Session, saga: int, step: int) -> None:
    database.execute(_ADD, entry(saga, step))


def take_back(database: Connection | Session, saga: int, step: int) -> None:
    credited = entry(saga, step)
    database.execute(_ADD, {**credited, "amount": -credited["amount"]})


def move(database: Session, saga: int, step: int, *, held: int, paid: int) -> None:
    """For TCC: add the step's amount, so many times, to what is held and to the balance."""
    database.execute(_MOVE, {**entry(saga, step), "held": held, "paid": paid})
