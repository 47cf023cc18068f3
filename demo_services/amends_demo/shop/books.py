"""The shop as a whole: its opening data, and the audit of its four databases."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from amends_demo.books import Check, Databases, dollars, refill
from amends_demo.shop import card_provider, inventory, mail, orders, payments

PARTICIPANTS = {
    "orders": orders.orders,
    "payments": payments.payments,
    "inventory": inventory.inventory,
    "mail": mail.mail,
}
OPENING_CENTS = {"customer-1": 500_00, "customer-2": 20_00}
OPENING_STOCK = {"kettle": 10, "teapot": 0}


def bind(databases: Databases) -> None:
    for name, participant in PARTICIPANTS.items():
        participant.bind(databases[name])


def reset(databases: Databases) -> None:
    """Create the tables and put the opening data in them. The card provider's is optional."""
    accounts = [payments.Account(owner=owner, cents=n) for owner, n in OPENING_CENTS.items()]
    stock = [inventory.Stock(product=product, on_hand=n) for product, n in OPENING_STOCK.items()]
    refill(databases["orders"], orders.Base.metadata)
    refill(databases["payments"], payments.Base.metadata, accounts)
    refill(databases["inventory"], inventory.Base.metadata, stock)
    refill(databases["mail"], mail.Base.metadata)
    if card_provider.NAME in databases:
        refill(databases[card_provider.NAME], card_provider.Base.metadata)


def audit(databases: Databases) -> list[Check]:
    """What must hold across the services whenever no saga is under way."""
    with Session(databases["orders"]) as session:
        placed = list(session.scalars(select(orders.OrderRow).order_by(orders.OrderRow.id)))
    approved = [order for order in placed if order.status == "approved"]
    pending = [order.id for order in placed if order.status == "pending"]
    return [
        Check("orders left pending", 0, len(pending)),
        *_money(databases, approved),
        *_stock(databases, approved),
        _letters(databases, placed),
    ]


def _money(databases: Databases, approved: list[orders.OrderRow]) -> list[Check]:
    with Session(databases["payments"]) as session:
        balances = {row.owner: row.cents for row in session.scalars(select(payments.Account))}
        takings = sum(session.scalars(select(payments.Sale.cents)))
    checks = [Check("takings", dollars(sum(o.cents for o in approved)), dollars(takings))]
    for owner, opening in OPENING_CENTS.items():
        spent = sum(o.cents for o in approved if o.customer == owner and not o.card)
        checks.append(Check(f"{owner} account", dollars(opening - spent), dollars(balances[owner])))
    if provider := databases.get(card_provider.NAME):
        owed = sum(order.cents for order in approved if order.card)
        taken = card_provider.cents_in_status(provider, "succeeded")
        processing = card_provider.cents_in_status(provider, "processing")
        checks.append(Check("taken from cards", dollars(owed), dollars(taken)))
        checks.append(Check("card charges left processing", dollars(0), dollars(processing)))
    return checks


def _stock(databases: Databases, approved: list[orders.OrderRow]) -> list[Check]:
    with Session(databases["inventory"]) as session:
        on_hand = {row.product: row.on_hand for row in session.scalars(select(inventory.Stock))}
    return [
        Check(
            f"{product} stock",
            opening - sum(order.quantity for order in approved if order.product == product),
            on_hand[product],
        )
        for product, opening in OPENING_STOCK.items()
    ]


def _letters(databases: Databases, placed: list[orders.OrderRow]) -> Check:
    kinds: dict[str, list[str]] = {}
    with Session(databases["mail"]) as session:
        for letter in session.scalars(select(mail.Letter)):
            kinds.setdefault(letter.order_id, []).append(letter.kind)
    approved = {order.id for order in placed if order.status == "approved"}
    # A saga that aborts before it creates its order still apologises.
    everyone = {order.id for order in placed} | kinds.keys()
    right = [
        id for id in everyone if kinds.get(id) == ["confirmation" if id in approved else "apology"]
    ]
    return Check("orders with exactly the right letter", len(everyone), len(right))
