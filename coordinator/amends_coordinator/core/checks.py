"""Checks of single fields of a plan or a call."""

from collections.abc import Collection

from google.protobuf.duration_pb2 import Duration

from amends._shared.limits import MAX_ID_CHARS, MAX_NAME_CHARS, MAX_PAYLOAD_BYTES
from amends._shared.payloads import payload_bytes
from amends._shared.text import UNPRINTABLE, one_line, suggest
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.core.errors import Reason, Rejected
from amends_coordinator.core.times import LONGEST_MS, milliseconds


def invalid_plan(message: str) -> Rejected:
    return Rejected(Reason.INVALID_PLAN, message)


def quoted(text: str) -> str:
    return repr(one_line(text, MAX_ID_CHARS))


def check_name(
    name: str, what: str, reason: Reason = Reason.INVALID_PLAN, limit: int = MAX_NAME_CHARS
) -> None:
    if not 0 < len(name) <= limit:
        raise Rejected(reason, f"{what} must have 1 to {limit} characters, not {len(name)}.")
    if not name.isprintable() and UNPRINTABLE.search(name):
        raise Rejected(reason, f"{what} holds a control character: {name!r}. Remove it.")


def check_id(transaction_id: str) -> None:
    check_name(transaction_id, "A transaction's id", Reason.INVALID_REQUEST, MAX_ID_CHARS)


def check_participant(name: str, known: Collection[str], whose: str = "") -> None:
    if name not in known:
        raise Rejected(
            Reason.UNKNOWN_PARTICIPANT,
            f"The coordinator knows no participant {quoted(name)}{whose}. "
            f"{suggest(name[:MAX_NAME_CHARS], known)} "
            "Add one under [participants] in amends.toml, or with --participant NAME=ADDRESS.",
        )


def check_duration(value: Duration, what: str, reason: Reason = Reason.INVALID_PLAN) -> int:
    ms = milliseconds(value)
    if not 0 < ms <= LONGEST_MS:
        raise Rejected(reason, f"{what} must be more than zero and at most ten years.")
    return ms


def check_payload(payload: pb.Payload, what: str, reason: Reason = Reason.INVALID_PLAN) -> None:
    if (size := payload_bytes(payload)) > MAX_PAYLOAD_BYTES:
        raise Rejected(
            reason,
            f"{what} has {size:,} bytes, over the limit of {MAX_PAYLOAD_BYTES:,}. "
            "Store the data elsewhere and pass a reference to it.",
        )


def check_retry(retry: pb.RetryPolicy, step_name: str) -> None:
    if retry.HasField("initial_backoff"):
        check_duration(retry.initial_backoff, f"The initial backoff of step {step_name!r}")
    if retry.HasField("max_backoff"):
        check_duration(retry.max_backoff, f"The maximum backoff of step {step_name!r}")
