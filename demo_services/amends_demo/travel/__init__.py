"""A travel agency whose trips are TCC: everything is held first, then confirmed or cancelled."""

from amends_demo.travel.books import PARTICIPANTS, audit, bind, reset
from amends_demo.travel.messages import Trip
from amends_demo.travel.plans import book_trip

__all__ = ["PARTICIPANTS", "Trip", "audit", "bind", "book_trip", "reset"]
