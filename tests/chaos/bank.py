"""One replica of a bank: `python -m tests.chaos.bank NAME ADDRESS DATABASE [careless]`."""

import sys
from dataclasses import dataclass
from datetime import timedelta

import sqlalchemy as sa

from amends import Context, Participant, Refuse

ACCOUNTS = 2000
OPENING_BALANCE = 1000

# `entries` has no unique key, so an effect that happened twice shows.
TABLES = f"""
    CREATE TABLE accounts (id int PRIMARY KEY, balance bigint NOT NULL, held bigint NOT NULL);
    INSERT INTO accounts SELECT n, {OPENING_BALANCE}, 0 FROM generate_series(1, {ACCOUNTS}) AS n;
    CREATE TABLE entries (
        number bigserial, transfer text, step text, verb text, account int, change bigint
    )"""

_BOOK = sa.text("""
    WITH changed AS (
        UPDATE accounts SET balance = balance + :change, held = held + :held
        WHERE id = :account AND (balance + :change >= 0 OR NOT :must_cover)
        RETURNING id
    )
    INSERT INTO entries (transfer, step, verb, account, change)
    SELECT :transfer, :step, :verb, id, :change FROM changed
    RETURNING account""")


@dataclass
class Move:
    account: int
    amount: int


def make_bank(name, url, *, careless=False):
    """A careless bank commits its bookings apart from the SDK's record, which breaks P1."""
    bank = Participant(name, url, workers=4, lease=timedelta(seconds=2), reveal_errors=True)

    def book(ctx, move, verb, change=0, held=0, session=None):
        values = {
            "transfer": ctx.transaction_id,
            "step": ctx.step,
            "verb": verb,
            "account": move.account,
            "change": change * move.amount,
            "held": held * move.amount,
            "must_cover": verb == "do" and change < 0,
        }
        if careless:
            with own_engine.begin() as connection:
                booked = connection.scalar(_BOOK, values)
        else:
            booked = (session or ctx.session).scalar(_BOOK, values)
        if not booked:
            raise Refuse("No such account, or not enough money in it.", code="declined")

    own_engine = sa.create_engine(url)

    @bank.transactional("withdraw")
    def withdraw(ctx: Context, move: Move) -> Move:
        book(ctx, move, "do", -1)
        return move

    @withdraw.compensate
    def pay_back(ctx: Context, move: Move, output: object) -> None:
        book(ctx, move, "undo", +1)

    @bank.transactional("deposit")
    def deposit(ctx: Context, move: Move) -> None:
        book(ctx, move, "do", +1)

    @deposit.compensate
    def take_back(ctx: Context, move: Move, output: object) -> None:
        book(ctx, move, "undo", -1)

    @bank.external("wire")
    def wire(ctx: Context, move: Move) -> None:
        if move.account > ACCOUNTS:
            raise Refuse("No such account.", code="declined")
        ctx.on_done(lambda session: book(ctx, move, "do", +1, session=session))

    @wire.compensate
    def recall(ctx: Context, move: Move, output: object) -> None:
        if ctx.was_done:
            ctx.on_done(lambda session: book(ctx, move, "undo", -1, session=session))

    @bank.transactional("reserve")
    def reserve(ctx: Context, move: Move) -> Move:
        book(ctx, move, "do", -1, held=+1)
        return move

    @reserve.confirm
    def pay_out(ctx: Context, move: Move, output: object) -> None:
        book(ctx, move, "confirm", held=-1)

    @reserve.compensate
    def release(ctx: Context, move: Move, output: object) -> None:
        book(ctx, move, "undo", +1, held=-1)

    @bank.transactional("expect")
    def expect(ctx: Context, move: Move) -> None:
        book(ctx, move, "do", held=+1)

    @expect.confirm
    def pay_in(ctx: Context, move: Move, output: object) -> None:
        book(ctx, move, "confirm", +1, held=-1)

    @expect.compensate
    def give_up(ctx: Context, move: Move, output: object) -> None:
        book(ctx, move, "undo", held=-1)

    return bank


if __name__ == "__main__":
    name, address, url, *flags = sys.argv[1:]
    bank = make_bank(name, url, careless="careless" in flags)
    bank.create_tables()
    bank.serve(address, grace=timedelta(seconds=2))
