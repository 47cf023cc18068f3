from sqlalchemy import text

from amends import Context, Participant, Refuse

bank = Participant("bank", "sqlite:///bank.db")
MOVE = text("UPDATE accounts SET cents = cents + :cents WHERE id = :id AND cents + :cents >= 0")


@bank.transactional("move")  # commits with its dedup record, so it happens exactly once
def move(ctx: Context, entry: dict) -> None:
    if not ctx.session.execute(MOVE, entry).rowcount:
        raise Refuse("no such account, or not enough money")


@move.compensate
def move_back(ctx: Context, entry: dict) -> None:
    undo = text("UPDATE accounts SET cents = cents - :cents WHERE id = :id")
    ctx.session.execute(undo, entry)


bank.create_tables()
with bank.engine.begin() as db:
    db.execute(text("CREATE TABLE IF NOT EXISTS accounts (id TEXT PRIMARY KEY, cents INT)"))
    db.execute(text("INSERT OR IGNORE INTO accounts VALUES ('checking', 1000), ('savings', 0)"))
bank.serve("127.0.0.1:50061")
