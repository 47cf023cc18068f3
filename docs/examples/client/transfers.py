"""Ways to call a coordinator that knows a participant named "bank"."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta

from amends import Aborted, AsyncClient, Client, Retry, Saga, StillRunning, Tcc


@dataclass
class Money:
    amount: int


@dataclass
class Hold:
    net: int


def transfer(amount: int) -> Saga:
    return (
        Saga("transfer", deadline=timedelta(minutes=5))
        .step("bank.debit", Money(amount), timeout=timedelta(seconds=10))
        .pivot("bank.credit", Money(amount), retry=Retry(max_attempts=5))
        .retriable("bank.notify", Money(amount), uses={"debit": "bank.debit"})
    )


def send(address: str, id: str, amount: int) -> str:
    with Client(address) as client:
        try:
            result = client.run(transfer(amount), id=id, timeout=timedelta(seconds=30))
        except StillRunning as waiting:
            return f"Not finished yet: {waiting.state}"
    if result.committed:
        return f"Sent {result.output('bank.debit', Hold).net}"
    return f"Not sent: {result.failure}"


async def send_all(address: str, amounts: dict[str, int]) -> list[bool]:
    async with AsyncClient(address) as client:
        runs = [client.run(transfer(amount), id=id) for id, amount in amounts.items()]
        return [result.committed for result in await asyncio.gather(*runs)]


def send_net_of_fees(client: Client, id: str, amount: int) -> bool:
    try:
        with client.open(Tcc("transfer"), id=id) as tx:
            hold = tx.step("bank.hold_debit", Money(amount), returns=Hold)
            tx.step("bank.hold_credit", Money(hold.net))
            tx.commit()
    except Aborted:
        return False
    return True
