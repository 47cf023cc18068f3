"""A small service that is right, unless one of its known mistakes is planted."""

from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import text

from amends import Participant, Pending, Refuse, Saga, Tcc

OPENING = 100


@dataclass
class Debit:
    cents: int
    fee: int = 1


@dataclass
class Receipt:
    reference: str
    balance_before: int = 0


class Cards:
    """The outside world: it keeps one charge for each key."""

    def __init__(self):
        self.charges = {}

    def charge(self, key, cents):
        self.charges.setdefault(key, cents)

    def void(self, key):
        self.charges[key] = 0

    @property
    def taken(self):
        return sum(self.charges.values())


class Bank:
    def __init__(self, engine, mistake=None):
        self.engine = engine
        self.mistake = mistake
        self.cards = Cards()
        self.is_approved = False
        self.participant = Participant("bank", engine)
        self._add_debit()
        self._add_card()
        self._add_hold()
        self._add_others()
        self.reset()

    def reset(self):
        self.cards.charges.clear()
        self.is_approved = False
        with self.engine.begin() as db:
            db.execute(text("CREATE TABLE IF NOT EXISTS account (balance INT, held INT)"))
            db.execute(text("DELETE FROM account"))
            db.execute(text(f"INSERT INTO account VALUES ({OPENING}, 0)"))

    @property
    def account(self):
        with self.engine.connect() as db:
            return tuple(db.execute(text("SELECT balance, held FROM account")).one())

    def _add_debit(self):
        @self.participant.transactional("debit")
        def debit(ctx, debit: Debit):
            before = _balance(ctx)
            _change(ctx, -debit.cents - debit.fee)
            if before < debit.cents + debit.fee:
                raise Refuse("not enough money", code="no_money")
            return Receipt(ctx.key, before)

        @debit.compensate
        def refund(ctx, debit: Debit, receipt: Receipt | None):
            if self.mistake == "wrong amount":
                _change(ctx, debit.cents)
            elif self.mistake == "overwrites":
                _change(ctx, receipt.balance_before - _balance(ctx))
            else:
                _change(ctx, debit.cents + debit.fee)

    def _add_card(self):
        @self.participant.external("card")
        def card(ctx, cents: int):
            key = f"charge-{len(self.cards.charges)}" if self.mistake == "ignores key" else ctx.key
            self.cards.charge(key, cents)
            return Receipt(key)

        @card.compensate
        def void(ctx, cents: int, receipt: Receipt | None):
            if self.mistake == "needs output":
                self.cards.void(receipt.reference)
            elif self.mistake == "needs effect":
                del self.cards.charges[ctx.key]
            else:
                self.cards.void(receipt.reference if receipt else ctx.key)

    def _add_hold(self):
        @self.participant.transactional("hold")
        def hold(ctx, cents: int):
            if _balance(ctx) < cents:
                raise Refuse("not enough money", code="no_money")
            if self.mistake != "confirm can fail":
                _change(ctx, -cents, held=cents)

        @hold.confirm
        def capture(ctx, cents: int):
            if self.mistake != "confirm can fail":
                _change(ctx, 0, held=-cents)
            elif _balance(ctx) < cents:
                raise Refuse("the money has gone")
            else:
                _change(ctx, -cents)

        @hold.compensate
        def release(ctx, cents: int):
            if self.mistake != "confirm can fail":
                _change(ctx, cents, held=-cents)

    def _add_others(self):
        @self.participant.transactional("look", read_only=True)
        def look(ctx):
            return _balance(ctx)

        @self.participant.transactional("lock", read_only=True)
        def lock(ctx):
            ctx.lock("account")

        @self.participant.transactional("approval", read_only=True)
        def approval(ctx):
            if not self.is_approved:
                return Pending("waiting", check_after=timedelta(minutes=10))
            return None

        @self.participant.transactional("broken", read_only=True)
        def broken(ctx):
            raise KeyError("no such thing")


def _balance(ctx):
    return ctx.session.scalar(text("SELECT balance FROM account"))


def _change(ctx, balance, held=0):
    change = text("UPDATE account SET balance = balance + :balance, held = held + :held")
    ctx.session.execute(change, {"balance": balance, "held": held})


def purchase():
    """Takes 11 from the account and 5 from a card."""
    return Saga("purchase").step("bank.debit", Debit(10)).step("bank.card", 5).pivot("bank.look")


def reservation(cents):
    return Tcc("reservation").step("bank.hold", cents).step("bank.look")
