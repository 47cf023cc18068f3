"""The payloads that the travel services agree on."""

from pydantic import BaseModel, PositiveInt


class Trip(BaseModel):
    id: str
    traveller: str
    flight: str
    hotel: str
    car: str
    cents: PositiveInt


class Booking(BaseModel):
    """One seat, room or car."""

    trip_id: str
    item: str


class Payment(BaseModel):
    trip_id: str
    traveller: str
    cents: PositiveInt
