from sqlalchemy import create_engine, text

from amends import Context, Participant, Refuse, configure_tracing

payments = Participant("payments")


@payments.transactional("charge")
def charge(ctx: Context, order: dict) -> int:
    ctx.session.execute(text("UPDATE wallet SET cents = cents - :cents"), order)
    left = ctx.session.scalar(text("SELECT cents FROM wallet"))
    if left < 0:
        raise Refuse("not enough money")
    return left


@charge.compensate
def refund(ctx: Context, order: dict) -> None:
    ctx.session.execute(text("UPDATE wallet SET cents = cents + :cents"), order)


def set_up(database):
    with database.begin() as db:
        db.execute(text("CREATE TABLE IF NOT EXISTS wallet AS SELECT 10000 AS cents"))
    payments.bind(database).create_tables()


if __name__ == "__main__":
    configure_tracing("payments")
    set_up(create_engine("sqlite:///payments.db"))
    payments.serve("127.0.0.1:50061")
