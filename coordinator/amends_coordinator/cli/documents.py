"""A transaction as `--json` prints it."""

import base64
from dataclasses import asdict
from typing import Any

from amends.client import Transaction
from amends.v1 import transaction_pb2 as pb
from amends_coordinator.cli.values import parse_json


def transaction_document(transaction: Transaction, trace_url: str) -> dict[str, Any]:
    failure = transaction.failure
    return {
        "id": transaction.id,
        "uid": transaction.uid,
        "name": transaction.name,
        "mode": transaction.mode,
        "state": transaction.state,
        "decision": transaction.decision,
        "stuck": transaction.stuck,
        "open": transaction.open,
        "restored": transaction.restored,
        "failure": asdict(failure) if failure else None,
        "last_error": transaction.last_error,
        "start_time": transaction.start_time,
        "deadline_time": transaction.deadline_time,
        "finish_time": transaction.finish_time,
        "trace_id": transaction.trace_id,
        "trace_url": trace_url,
        "version": transaction.version,
        "steps": [
            {
                **asdict(transaction.steps[step.name]),
                **_payload("output", step.output),
                **_payload("progress", step.activity.progress),
            }
            for step in transaction.to_proto().steps
        ],
        "history": [asdict(event) for event in transaction.history],
    }


def _payload(key: str, payload: pb.Payload) -> dict[str, object]:
    form: str | None = payload.WhichOneof("value")
    value: object = None
    if form == "raw":
        value = base64.b64encode(payload.raw).decode()
    elif form == "proto":
        packed = payload.proto
        value = {"type_url": packed.type_url, "value": base64.b64encode(packed.value).decode()}
    elif form == "json":
        try:
            value = parse_json(payload.json)
        except ValueError:
            # Nothing checks a participant's JSON, and its numbers may hold more than a float.
            form, value = "text", payload.json
    return {key: value, f"{key}_format": form}
