"""What these tests need beside the examples: a gate, careless handlers and a watched cloud."""

from datetime import timedelta

from amends import Context, Participant, Pending, Refuse
from amends.client import WaitReason
from docs.examples.isolation import hotel, ledger
from docs.examples.provisioning.cloud import Cloud
from tests.support.waiting import wait_until

PATIENCE = timedelta(seconds=90)
# On a busy machine a deadline can pass before its test is set up, which then tries the next.
SHORT_DEADLINES = [timedelta(seconds=seconds) for seconds in (1, 5, 25)]


def wait_for_step(client, id, step, reason=WaitReason.PENDING):
    def waiting():
        transaction = client.get(id)
        activity = transaction.steps[step].activity
        return transaction if activity and activity.wait_reason is reason else None

    return wait_until(waiting, f"{step} to be {reason}")


def events(transaction, kind):
    return [event.step for event in transaction.history if event.kind == kind]


fraud = Participant("fraud")
verdicts = {}


@fraud.transactional("review", read_only=True)
def review(ctx: Context, _payload: None) -> Pending | None:
    """Holds its saga in mid-run, until `Paused.finish`."""
    if ctx.transaction_id not in verdicts:
        return Pending(check_after=timedelta(hours=1))
    if not verdicts[ctx.transaction_id]:
        raise Refuse("it looks suspicious", code="fraud")
    return None


class Paused:
    """A transaction that has run as far as its `fraud.review` step."""

    def __init__(self, client, plan):
        self._client = client
        self.id = client.start(plan).id
        wait_for_step(client, self.id, "fraud.review")

    def release(self, *, approve):
        verdicts[self.id] = approve
        self._client.wake(self.id)

    def finish(self, *, approve):
        self.release(approve=approve)
        return self._client.wait(self.id, timeout=PATIENCE)


# These take no countermeasure. They share the examples' databases.
careless_hotel = Participant("careless-hotel")
careless_ledger = Participant("careless-ledger")


@careless_hotel.transactional("book")
def book(ctx: Context, booking_id: str) -> None:
    ctx.session.add(hotel.Booking(id=booking_id))


book.compensate(hotel.unbook)


@careless_hotel.transactional("reprice")
def reprice(ctx: Context, price: hotel.Price) -> int:
    room = ctx.session.get_one(hotel.Room, price.room)
    old_cents, room.cents = room.cents, price.cents
    return old_cents


@reprice.compensate
def restore_price(ctx: Context, price: hotel.Price, old_cents: int) -> None:
    ctx.session.get_one(hotel.Room, price.room).cents = old_cents


@careless_ledger.transactional("add")
def add(ctx: Context, entry: ledger.Entry) -> int:
    account = ctx.session.get_one(ledger.Account, entry.owner)
    old_cents, account.cents = account.cents, account.cents + entry.cents
    return old_cents


@add.compensate
def restore_balance(ctx: Context, entry: ledger.Entry, old_cents: int) -> None:
    ctx.session.get_one(ledger.Account, entry.owner).cents = old_cents


class WatchedCloud(Cloud):
    """Calls about a subnet or a firewall wait at `meeting`, where there is one."""

    def __init__(self):
        super().__init__()
        self.meeting = None
        self.calls = []

    def reset(self):
        self.__init__()

    def create(self, key, kind, *parents):
        self._note("create", kind)
        return super().create(key, kind, *parents)

    def delete(self, key):
        if key in self.resources:
            self._note("delete", self.resources[key].kind)
        super().delete(key)

    def _note(self, verb, kind):
        self.calls.append(f"{verb} {kind}")
        if self.meeting and kind in ("subnet", "firewall"):
            self.meeting.wait()
