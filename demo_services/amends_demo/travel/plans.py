"""The caller's side of the travel agency."""

from datetime import timedelta

from amends import Tcc
from amends_demo.travel.messages import Booking, Payment, Trip


def book_trip(trip: Trip, deadline: timedelta = timedelta(minutes=5)) -> Tcc:
    return (
        Tcc("book-trip", deadline=deadline)
        .step("flights.hold", Booking(trip_id=trip.id, item=trip.flight))
        .step("hotels.hold", Booking(trip_id=trip.id, item=trip.hotel))
        .step("cars.hold", Booking(trip_id=trip.id, item=trip.car))
        .step("wallets.hold", Payment(trip_id=trip.id, traveller=trip.traveller, cents=trip.cents))
    )
