"""The flight, hotel and car services: the same code, each on a database of its own."""

from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from amends import Context, Participant, Refuse, add_tables
from amends_demo.travel.messages import Booking


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "items"

    name: Mapped[str] = mapped_column(String(64), primary_key=True)
    free: Mapped[int]


class Reservation(Base):
    __tablename__ = "reservations"

    key: Mapped[str] = mapped_column(String(64), primary_key=True)
    trip_id: Mapped[str] = mapped_column(String(64))
    item: Mapped[str] = mapped_column(String(64))
    status: Mapped[str] = mapped_column(String(16))


add_tables(Base.metadata)


def supplier(name: str) -> Participant:
    participant = Participant(name)

    @participant.transactional("hold")
    def hold(ctx: Context, booking: Booking) -> None:
        # Everything that could go wrong goes wrong here, so that the confirm cannot.
        item = ctx.session.get(Item, booking.item, with_for_update=True)
        if item is None or item.free == 0:
            raise Refuse(f"{booking.item} is sold out", code="sold_out")
        item.free -= 1
        ctx.session.add(Reservation(key=ctx.key, **booking.model_dump(), status="held"))

    @hold.confirm
    def confirm(ctx: Context, _booking: Booking, _output: None) -> None:
        ctx.session.get_one(Reservation, ctx.key).status = "confirmed"

    @hold.compensate
    def cancel(ctx: Context, booking: Booking, _output: None) -> None:
        ctx.session.get_one(Reservation, ctx.key).status = "cancelled"
        ctx.session.get_one(Item, booking.item, with_for_update=True).free += 1

    return participant


flights = supplier("flights")
hotels = supplier("hotels")
cars = supplier("cars")
