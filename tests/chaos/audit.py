"""Compares what callers were told, what the log says, and what the banks have booked."""

from collections import defaultdict

from amends import Client
from tests.chaos.bank import ACCOUNTS, OPENING_BALANCE
from tests.chaos.world import BANKS, NODES, REPLICAS

_DECISIONS = {"committed": "commit", "aborted": "abort"}
_UNBOOKED = f"""
    SELECT id FROM accounts LEFT JOIN entries ON account = id
    GROUP BY id HAVING balance <> {OPENING_BALANCE} + coalesce(sum(change), 0)"""


def read_states(world):
    with Client(world.addresses) as client:
        return {row.id: str(row.state) for row in client.list()}


def audit(world, transfers):
    """Every finding, as a sentence. None means that the run passed."""
    return [
        *_check_money(world),
        *_check_transfers(transfers, read_states(world), _read_entries(world)),
        *_check_processes(world),
    ]


def _check_money(world):
    total = 0
    for bank in BANKS:
        totals = "SELECT sum(balance), count(*) FILTER (WHERE held <> 0) FROM accounts"
        ((balance, holding),) = world.query(bank, totals)
        total += balance
        if holding:
            yield f"{bank} still holds money in {holding} accounts."
        for (account,) in world.query(bank, _UNBOOKED):
            yield f"The balance of account {account} at {bank} differs from its entries."
    if gain := total - len(BANKS) * ACCOUNTS * OPENING_BALANCE:
        yield f"Money is not conserved: the total changed by {gain:+}."


def _read_entries(world):
    entries = defaultdict(dict)
    query = "SELECT transfer, step, verb, account, change FROM entries ORDER BY number"
    for bank in BANKS:
        for transfer, step, *entry in world.query(bank, query):
            entries[transfer].setdefault((bank, step), []).append(tuple(entry))
    return entries


def _check_transfers(transfers, states, entries):
    for id in (states.keys() | entries.keys()) - {transfer.id for transfer in transfers}:
        yield f"{id} is in the log or the books, but nobody asked for it."
    for transfer in transfers:
        state, booked = states.get(transfer.id), entries.get(transfer.id, {})
        name = f"{transfer.id} ({f'{transfer.twist} {transfer.shape}'.strip()})"
        for error in transfer.errors:
            yield f"{name} gave its caller an error: {error}"
        if state is None:
            if transfer.is_acknowledged or booked:
                yield f"{name} was acknowledged or booked, but is not in the log."
        elif state not in _DECISIONS:
            yield f"{name} never finished: it is {state}."
        else:
            for untrue in transfer.decisions - {_DECISIONS[state]}:
                yield f"{name} {state}, but a caller was told {untrue}."
            if not _is_booked_right(transfer, state == "committed", booked):
                yield f"{name} {state}, but the books have {booked}."


def _is_booked_right(transfer, committed, booked):
    """Committed: each step once. Aborted: each step not at all, or once and then undone once."""
    amount, expected = transfer.debit.amount, {}
    for bank, step, account, change in (
        (transfer.source, "debit", transfer.debit.account, -amount),
        (transfer.target, "credit", transfer.credit.account, amount),
    ):
        at_once = 0 if transfer.is_tcc and step == "credit" else change
        entries = expected[bank, step] = [("do", account, at_once)]
        if not committed:
            entries.append(("undo", account, -at_once))
        elif transfer.is_tcc:
            entries.append(("confirm", account, change - at_once))
    if committed:
        return booked == expected
    return all(entries == expected.get(step) for step, entries in booked.items())


def _check_processes(world):
    for name in NODES + REPLICAS:
        member = world.members[name]
        if member.process.poll() is not None:
            yield f"{name} stopped by itself."
        if name in NODES and "Traceback" in member.log:
            yield f"{name} logged an exception: {member.log.partition('Traceback')[2][:3000]}"
