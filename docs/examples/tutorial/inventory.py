from sqlalchemy import create_engine, text

from amends import Context, Participant, Refuse, configure_tracing

inventory = Participant("inventory")


@inventory.transactional("reserve")
def reserve(ctx: Context, order: dict) -> None:
    take = text("UPDATE stock SET kettles = kettles - :kettles WHERE kettles >= :kettles")
    if not ctx.session.execute(take, order).rowcount:
        raise Refuse("not enough kettles", code="out_of_stock")


@reserve.compensate
def put_back(ctx: Context, order: dict) -> None:
    ctx.session.execute(text("UPDATE stock SET kettles = kettles + :kettles"), order)


def set_up(database):
    with database.begin() as db:
        db.execute(text("CREATE TABLE IF NOT EXISTS stock AS SELECT 3 AS kettles"))
    inventory.bind(database).create_tables()


if __name__ == "__main__":
    configure_tracing("inventory")
    set_up(create_engine("sqlite:///inventory.db"))
    inventory.serve("127.0.0.1:50062")
