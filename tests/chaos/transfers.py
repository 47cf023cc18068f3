"""The callers: what they ask for, and everything that they are told."""

import asyncio
import random
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

from amends import Aborted, AmendsError, AsyncClient, CallError, NotFound, Saga, Tcc
from tests.chaos.bank import ACCOUNTS, Move
from tests.chaos.world import BANKS

# Far longer than any fault, so an error that reaches a caller is a finding.
PATIENCE = timedelta(seconds=150)
SHAPES = ("saga", "pivot", "retriable", "external", "tcc", "open saga", "open tcc")
_TWISTS = {"": 76, "hurried": 8, "contested": 8, "left": 8}


@dataclass
class Transfer:
    id: str
    shape: str
    # "hurried" has a short deadline, "contested" is aborted through another node as it runs, and
    # "left" loses its caller.
    twist: str
    source: str
    debit: Move
    target: str
    credit: Move
    twist_seconds: float
    is_acknowledged: bool = False
    decisions: set[str] = field(default_factory=set)
    errors: list[str] = field(default_factory=list)

    @property
    def is_tcc(self):
        return self.shape.endswith("tcc")

    def hear(self, transaction):
        self.is_acknowledged = True
        if transaction.decision != "undecided":
            self.decisions.add(str(transaction.decision))


def make_transfer(seed, number):
    chance = random.Random(f"{seed}/{number}")
    shape = chance.choice(SHAPES)
    (twist,) = chance.choices(list(_TWISTS), list(_TWISTS.values()))
    amount = chance.randint(1, 300)
    # Some accounts do not exist. A retriable step may not be refused, so it gets none of those.
    highest = ACCOUNTS if shape == "retriable" else ACCOUNTS * 11 // 10
    source, target = chance.sample(BANKS, 2)
    debit, credit = (Move(chance.randint(1, most), amount) for most in (ACCOUNTS, highest))
    seconds = chance.uniform(0.001, 1)
    return Transfer(f"transfer-{number}", shape, twist, source, debit, target, credit, seconds)


class Callers:
    def __init__(self, addresses, seed):
        self.transfers = []
        self.is_open = True
        self._addresses = addresses
        self._seed = seed
        self._clients = {}
        self._all_clients = []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for client in self._all_clients:
            await client.close()

    async def spread(self):
        """A client stays where a fault sent it, so new ones bring work back to every node."""
        addresses = self._addresses
        for first in range(len(addresses)):
            client = AsyncClient(addresses[first:] + addresses[:first], retry_for=PATIENCE)
            self._all_clients.append(client)
            # One that has never reached a node would not ride out an outage.
            with suppress(CallError):
                await client.participants()
                self._clients[first] = client

    async def work(self):
        while self.is_open:
            number = len(self.transfers)
            transfer = make_transfer(self._seed, number)
            self.transfers.append(transfer)
            own, other = (self._clients[n % len(self._clients)] for n in (number, number + 1))
            calls = [_run_open if transfer.shape.startswith("open") else _run_planned]
            if transfer.twist == "contested":
                calls.append(_contest)
            pairs = zip(calls, (own, other), strict=False)
            await asyncio.gather(*(_noting_errors(*pair, transfer) for pair in pairs))


async def _noting_errors(call, client, transfer):
    try:
        await call(client, transfer)
    except AmendsError as error:
        transfer.errors.append(f"{type(error).__name__}: {error}")


def _empty_plan(transfer):
    is_abandoned = transfer.twist == "left" and transfer.shape.startswith("open")
    has_deadline = is_abandoned or transfer.twist == "hurried"
    deadline = timedelta(seconds=transfer.twist_seconds) if has_deadline else None
    return (Tcc if transfer.is_tcc else Saga)("transfer", deadline=deadline)


def _actions(transfer):
    debit, credit = ("reserve", "expect") if transfer.is_tcc else ("withdraw", "deposit")
    if transfer.shape == "external":
        credit = "wire"
    return f"{transfer.source}.{debit}", f"{transfer.target}.{credit}"


async def _run_planned(client, transfer):
    debit, credit = _actions(transfer)
    plan = _empty_plan(transfer).step(debit, transfer.debit, name="debit")
    add = getattr(plan, transfer.shape) if transfer.shape in ("pivot", "retriable") else plan.step
    add(credit, transfer.credit, name="credit")
    if transfer.twist == "left":
        transfer.hear(await client.start(plan, id=transfer.id))
    else:
        transfer.hear(await client.run(plan, id=transfer.id, timeout=PATIENCE))


async def _run_open(client, transfer):
    debit, credit = _actions(transfer)
    block = client.open(_empty_plan(transfer), id=transfer.id, timeout=PATIENCE)
    # Not `async with`, since a caller that vanishes does not leave its block.
    tx = await block.__aenter__()
    transfer.is_acknowledged = True
    try:
        taken = await tx.step(debit, transfer.debit, name="debit", returns=Move)
        await tx.step(credit, Move(transfer.credit.account, taken.amount), name="credit")
        if transfer.twist != "left":
            transfer.hear(await tx.commit())
    except Aborted as aborted:
        transfer.hear(aborted.transaction)


async def _contest(client, transfer):
    await asyncio.sleep(transfer.twist_seconds / 2)
    was_acknowledged = transfer.is_acknowledged
    try:
        transfer.hear(await client.abort(transfer.id))
    except NotFound:
        if was_acknowledged:
            raise
