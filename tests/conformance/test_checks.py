from contextlib import closing

import pytest

from amends.v1.transaction_pb2 import Payload
from amends_coordinator.testing.conformance import (
    CannotCheck,
    Role,
    Status,
    Subject,
    check_participant,
)
from tests.conformance.handmade import GOOD, PENDING, REFUSED, Wallet


def subject(address, **changes):
    settings = {
        "participant": "wallet",
        "action": "debit",
        "payload": Payload(json=GOOD),
        "refused_payload": Payload(json=REFUSED),
        "pending_payload": Payload(json=PENDING),
        "roles": tuple(Role),
        "race_rounds": 2,
    }
    return Subject(address=address, **settings | changes)


def run(wallet, **changes):
    with wallet.serving() as address:
        return list(check_participant(subject(address, **changes)))


def having(status, results):
    return {result.name: result for result in results if result.status is status}


def test_a_correct_participant_passes_every_check_in_every_role():
    wallet = Wallet(token="secret")
    results = run(wallet, observe=wallet.observe, token="secret")
    assert [result for result in results if result.status is not Status.PASSED] == []
    assert {result.role for result in results} == set(Role)


def test_every_cell_of_the_guard_table_is_checked():
    names = {result.name.split(" answers")[0] for result in run(Wallet(), roles=(Role.TCC,))}
    records = ["none", "pending", "done", "refused", "confirmed", "compensated", "tombstone"]
    rpcs = ["Execute", "Confirm", "Compensate"]
    assert {f"{record}: {rpc}" for record in records for rpc in rpcs} <= names


@pytest.mark.parametrize("liberty", ["contended", "errors as statuses"])
def test_what_the_contract_allows_is_no_failure(liberty):
    wallet = Wallet(liberty)
    assert having(Status.FAILED, run(wallet, observe=wallet.observe, roles=(Role.TCC,))) == {}


def test_missing_samples_and_optional_rpcs_are_skipped_with_the_reason():
    results = run(Wallet("unary only"), refused_payload=None, pending_payload=None)
    assert having(Status.FAILED, results) == {}
    assert {result.detail for result in having(Status.SKIPPED, results).values()} == {
        "Give --refused-payload.",
        "Give --pending-payload.",
        "Give --token-file, if the participant has a token.",
        "Batch is optional, and the participant does not implement it.",
        "Stream is optional, and the participant does not implement it.",
        "Forget is optional, and the participant does not implement it.",
    }


SEEN_IN_ANSWERS = [
    ("no dedup", Role.SAGA, "stored: a done step stays done when it would now be refused"),
    ("no tombstones", Role.SAGA, "tombstone: Execute answers refused"),
    ("no tombstones", Role.PIVOT, "none: Compensate answers nothing_to_undo"),
    (
        "forgets refusals",
        Role.SAGA,
        "stored: a refused step stays refused when it would now succeed",
    ),
    ("loses the label", Role.SAGA, "done: Execute answers done"),
    ("no lock", Role.RETRIABLE, "race: copies of Execute get one answer"),
    ("no expiry", Role.SAGA, "expiry: an expired Execute does not run"),
    ("any name", Role.SAGA, "names: a command for another participant is an error"),
    ("keyed by step", Role.SAGA, "keys: similar keys have separate records"),
    ("short keys", Role.SAGA, "keys: similar keys have separate records"),
    ("undoes pivots", Role.PIVOT, "done: Compensate answers too_late"),
    ("bare too_late", Role.PIVOT, "done: Compensate answers too_late"),
    ("guesses pivots", Role.PIVOT, "pending: Compensate answers retry_later"),
    ("undoes confirmed", Role.TCC, "confirmed: Compensate answers conflict"),
    ("confirms anything", Role.TCC, "compensated: Confirm answers conflict"),
    ("stores every refusal", Role.ON_ABORT, "stored: a step that cannot be refused succeeds later"),
    ("wrong indexes", Role.SAGA, "Batch: each command is handled as if alone"),
    ("short batch", Role.SAGA, "Batch: 256 commands get one reply each"),
    ("counts afresh", Role.SAGA, "Stream: one batch follows another"),
    ("open stream", Role.RETRIABLE, "token: every RPC needs it"),
    ("forgets by prefix", Role.SAGA, "Forget: only the named keys go"),
    ("open batch", Role.RETRIABLE, "token: every RPC needs it"),
]
SEEN_IN_EFFECTS = [
    ("no dedup", Role.SAGA, "done: Execute answers done"),
    ("runs again in silence", Role.SAGA, "done: Execute answers done"),
    ("undoes twice", Role.SAGA, "compensated: Compensate answers undone"),
    ("confirms twice", Role.TCC, "confirmed: Confirm answers confirmed"),
    ("keeps refused writes", Role.SAGA, "stored: a refusal keeps none of the step's writes"),
    ("no lock", Role.SAGA, "race: Execute and Compensate agree"),
]


def result_of(wallet, role, name, **changes):
    with wallet.serving() as address:
        checks = check_participant(subject(address, roles=(role,), token="secret", **changes))
        with closing(checks):
            return next(result for result in checks if result.name == name)


@pytest.mark.parametrize(("flaw", "role", "name"), SEEN_IN_ANSWERS)
def test_a_flaw_is_caught_from_the_answers_alone(flaw, role, name):
    result = result_of(Wallet(flaw, token="secret"), role, name, race_rounds=20 * ("race" in name))
    assert result.status is Status.FAILED
    assert result.detail and result.rule


@pytest.mark.parametrize(("flaw", "role", "name"), SEEN_IN_EFFECTS)
def test_a_flaw_is_caught_from_its_effects(flaw, role, name):
    wallet = Wallet(flaw)
    result = result_of(wallet, role, name, observe=wallet.observe, race_rounds=20)
    assert result.status is Status.FAILED


def test_a_failure_tells_the_commands_that_led_to_it():
    result = result_of(Wallet("no tombstones"), Role.SAGA, "tombstone: Execute answers refused")
    assert [line.split(" (")[0] for line in result.story] == [
        "Compensate k1 -> nothing_to_undo",
        "Execute k1 -> done",
    ]
    assert result.detail.startswith("Execute k1: expected refused, but got done")
    assert "store a tombstone" in result.rule


def test_checks_of_a_saga_step_undo_what_they_did():
    wallet = Wallet()
    before = wallet.observe()
    run(wallet, roles=(Role.SAGA,))
    assert wallet.observe() == before
    assert any(state == "compensated" for state, _ in wallet.records.values())


def test_the_placeholder_is_the_same_within_a_key_and_differs_between_keys():
    wallet = Wallet()
    payload = Payload(json='{"amount": 1, "id": "{{id}}"}')
    run(wallet, roles=(Role.SAGA,), payload=payload, refused_payload=None, pending_payload=None)
    pairs = {(request.command.key, request.command.payload.json) for request in wallet.requests}
    keys, payloads = zip(*pairs, strict=True)
    assert len(set(keys)) == len(set(payloads)) == len(pairs) > 100


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"payload": Payload(json=REFUSED)}, "with --payload.*answered refused.*insufficient"),
        ({"refused_payload": Payload(json=GOOD)}, "with --refused-payload.*answered done"),
        ({"action": "debt"}, "unknown_action.*Check the step's name"),
    ],
)
def test_a_wrong_sample_is_not_blamed_on_the_participant(changes, message):
    with pytest.raises(CannotCheck, match=message):
        run(Wallet(), **changes)


def test_a_participant_that_stops_halfway_has_not_failed_a_check():
    wallet = Wallet()
    with wallet.serving() as address:
        checks = check_participant(subject(address))
        assert next(checks).status is Status.PASSED
        wallet.stop()
        with pytest.raises(CannotCheck, match="UNAVAILABLE"):
            next(checks)
