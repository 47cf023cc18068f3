"""The Python participant beside the Go one. Run as: stock.py ADDRESS DATABASE_URL"""

import sys
from dataclasses import dataclass

from sqlalchemy import create_engine, text

from amends import Context, Participant, Refuse
from amends._shared.exporting import configure_tracing

MOST_ITEMS = 5


@dataclass
class Take:
    order: str
    items: int


@dataclass
class Receipt:
    paid: int
    left: int


stock = Participant("stock")


@stock.transactional("take")
def take(ctx: Context, wish: Take) -> dict[str, int]:
    if wish.items > MOST_ITEMS:
        raise Refuse("not that many left", code="sold_out")
    ctx.session.execute(text("INSERT INTO taken VALUES (:order, :items, 0)"), vars(wish))
    return {"paid": ctx.input("receipt", Receipt).paid}


@take.confirm
def ship(ctx: Context, wish: Take, output: dict[str, int] | None) -> None:
    ctx.session.execute(text("UPDATE taken SET confirmed = 1 WHERE id = :order"), vars(wish))


@take.compensate
def put_back(ctx: Context, wish: Take, output: dict[str, int] | None) -> None:
    ctx.session.execute(text("DELETE FROM taken WHERE id = :order"), vars(wish))


if __name__ == "__main__":
    address, database = sys.argv[1:]
    configure_tracing("python-stock")
    engine = create_engine(database)
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE taken (id TEXT, items INT, confirmed INT)"))
    stock.bind(engine)
    stock.create_tables()
    stock.serve(address)
