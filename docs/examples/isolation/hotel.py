"""Semantic locks and reread values, in a hotel's bookings and prices."""

from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import String, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from amends import Context, Participant, Refuse, add_tables, is_locked

LOCK_WAIT = timedelta(seconds=2)


class Base(DeclarativeBase):
    pass


class Booking(Base):
    __tablename__ = "bookings"

    id: Mapped[str] = mapped_column(String(64), primary_key=True)


class Room(Base):
    __tablename__ = "rooms"

    name: Mapped[str] = mapped_column(String(64), primary_key=True)
    cents: Mapped[int]
    version: Mapped[int] = mapped_column()

    __mapper_args__ = {"version_id_col": version}  # noqa: RUF012


@dataclass
class Price:
    room: str
    cents: int


@dataclass
class Quote:
    cents: int
    version: int


@dataclass
class Repriced:
    old_cents: int
    new_version: int


add_tables(Base.metadata)
hotel = Participant("hotel")


@hotel.transactional("book")
def book(ctx: Context, booking_id: str) -> None:
    ctx.lock(f"booking:{booking_id}", wait=timedelta(0))
    ctx.session.add(Booking(id=booking_id))


@book.compensate
def unbook(ctx: Context, booking_id: str, _output: None) -> None:
    ctx.session.delete(ctx.session.get_one(Booking, booking_id))


def settled_bookings(session: Session) -> list[str]:
    return list(session.scalars(select(Booking.id).where(~is_locked("booking:" + Booking.id))))


@hotel.transactional("quote", read_only=True)
def quote(ctx: Context, name: str) -> Quote:
    room = ctx.session.get_one(Room, name)
    return Quote(room.cents, room.version)


@hotel.transactional("guarantee", read_only=True)
def guarantee(ctx: Context, name: str) -> int:
    ctx.lock(f"room:{name}", wait=LOCK_WAIT)
    return ctx.session.get_one(Room, name).cents


@hotel.transactional("bill", read_only=True)
def bill(ctx: Context, name: str) -> int:
    return ctx.session.get_one(Room, name).cents


@hotel.transactional("bill_as_quoted", read_only=True)
def bill_as_quoted(ctx: Context, name: str) -> int:
    room = ctx.session.get_one(Room, name)
    if room.version != ctx.input("quote", Quote).version:
        raise Refuse("the price has changed since the quote", code="stale_quote")
    return room.cents


@hotel.transactional("reprice")
def reprice(ctx: Context, price: Price) -> Repriced:
    room = ctx.session.get_one(Room, price.room)
    old_cents, room.cents = room.cents, price.cents
    ctx.session.flush()
    return Repriced(old_cents, room.version)


@reprice.compensate
def restore_price(ctx: Context, price: Price, change: Repriced) -> None:
    room = ctx.session.get_one(Room, price.room)
    if room.version == change.new_version:  # Otherwise a newer price stands.
        room.cents = change.old_cents


@hotel.transactional("reprice_locked")
def reprice_locked(ctx: Context, price: Price) -> int:
    ctx.lock(f"room:{price.room}", wait=LOCK_WAIT)
    room = ctx.session.get_one(Room, price.room)
    old_cents, room.cents = room.cents, price.cents
    return old_cents


@reprice_locked.compensate
def restore_locked_price(ctx: Context, price: Price, old_cents: int) -> None:
    ctx.session.get_one(Room, price.room).cents = old_cents
