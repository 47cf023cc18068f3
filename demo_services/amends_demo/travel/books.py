"""The agency as a whole: its opening data, and the audit of its four databases."""

from collections import Counter

from sqlalchemy import select
from sqlalchemy.orm import Session

from amends_demo.books import Check, Databases, dollars, refill
from amends_demo.travel import suppliers, wallets

PARTICIPANTS = {
    "flights": suppliers.flights,
    "hotels": suppliers.hotels,
    "cars": suppliers.cars,
    "wallets": wallets.wallets,
}
OPENING_CENTS = {"traveller-1": 5000_00, "traveller-2": 100_00}
OPENING_ITEMS = {
    "flights": {"to-lisbon": 5, "to-oslo": 0},
    "hotels": {"double-room": 5, "suite": 0},
    "cars": {"hatchback": 5, "convertible": 0},
}


def bind(databases: Databases) -> None:
    for name, participant in PARTICIPANTS.items():
        participant.bind(databases[name])


def reset(databases: Databases) -> None:
    """Create the tables and put the opening data in them."""
    for service, opening in OPENING_ITEMS.items():
        items = [suppliers.Item(name=name, free=free) for name, free in opening.items()]
        refill(databases[service], suppliers.Base.metadata, items)
    purses = [wallets.Wallet(owner=owner, available_cents=n) for owner, n in OPENING_CENTS.items()]
    refill(databases["wallets"], wallets.Base.metadata, purses)


def audit(databases: Databases) -> list[Check]:
    """What must hold across the services whenever no transaction is under way."""
    with Session(databases["wallets"]) as session:
        purses = list(session.scalars(select(wallets.Wallet).order_by(wallets.Wallet.owner)))
        fares = list(session.scalars(select(wallets.Fare)))

    checks = []
    for purse in purses:
        left = OPENING_CENTS[purse.owner] - sum(
            f.cents for f in fares if f.traveller == purse.owner
        )
        checks.append(Check(f"{purse.owner} wallet", dollars(left), dollars(purse.available_cents)))
    checks.append(Check("money left held", dollars(0), dollars(sum(p.held_cents for p in purses))))

    paid_trips = Counter(fare.trip_id for fare in fares)
    held = mismatched = 0
    for service, opening in OPENING_ITEMS.items():
        with Session(databases[service]) as session:
            free = {item.name: item.free for item in session.scalars(select(suppliers.Item))}
            reservations = list(session.scalars(select(suppliers.Reservation)))
        confirmed = [r for r in reservations if r.status == "confirmed"]
        sold = Counter(r.item for r in confirmed)
        checks += [Check(f"{item} free", n - sold[item], free[item]) for item, n in opening.items()]
        held += sum(r.status == "held" for r in reservations)
        booked_trips = Counter(r.trip_id for r in confirmed)
        mismatched += ((booked_trips - paid_trips) + (paid_trips - booked_trips)).total()
    return [
        *checks,
        Check("reservations left held", 0, held),
        Check("parts unpaid, or paid and missing", 0, mismatched),
    ]
