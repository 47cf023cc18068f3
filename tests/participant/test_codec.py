import enum
import os
import subprocess
import sys
import traceback
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import pydantic
import pytest
from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from amends._shared.codec import PayloadError, decode, encode
from amends.v1.transaction_pb2 import Payload


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Line:
    price: Decimal
    weight: float = 1.0


@dataclass
class Order:
    id: UUID
    placed: datetime
    wait: timedelta
    colour: Colour
    lines: list[Line]
    tags: set[str]
    by_day: dict[date, int]


class Model(pydantic.BaseModel):
    total: Decimal = pydantic.Field(alias="Total")
    ratio: float = 0.5
    counts: dict[str, int] = {}


ORDER = Order(
    UUID(int=7),
    datetime(2030, 1, 2, 3, 4, 5, 678901, UTC),
    timedelta(days=400, microseconds=1),
    Colour.RED,
    [Line(Decimal("12345678901234567890.10"))],
    {"é", "b"},
    {date(2030, 1, 1): 2},
)


@pytest.mark.parametrize(
    "value",
    [ORDER, Model(Total="0.10"), {"a": [1, None]}, [], 0, 2**80, "", False, b"", b"\xff", None],
)
def test_values_come_back_equal(value):
    assert decode(encode(value), type(value)) == value


@pytest.mark.parametrize("target", [Duration, Duration | None, Timestamp | Duration, Any])
def test_messages_come_back_equal(target):
    assert decode(encode(Duration(seconds=3)), target) == Duration(seconds=3)


def test_a_payload_passes_through():
    payload = Payload(json="[1, 2]")
    assert decode(encode(payload), Payload) is payload


def test_equal_values_give_equal_bytes_in_every_process():
    assert encode({"a": 1, "b": 2}) == encode({"b": 2, "a": 1})
    code = "from amends._shared.codec import encode; print(encode(set('abcdefgh')).json)"
    outputs = {
        subprocess.check_output([sys.executable, "-c", code], env={**os.environ, **seed})
        for seed in ({"PYTHONHASHSEED": "1"}, {"PYTHONHASHSEED": "2"})
    }
    assert len(outputs) == 1


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Line(Decimal(1), float("nan")), "weight holds NaN"),
        (Model(Total=1, ratio=float("inf")), "ratio holds NaN"),
        ({"a": object()}, "holds a object"),
        ({"a": b"\xff"}, "base64"),
        ({"a": pydantic.SecretStr("x")}, "asterisks"),
        ({(1, 2): 3}, "as a key"),
        ("\ud800", "not valid Unicode"),
    ],
)
def test_what_json_would_change_is_turned_down(value, message):
    with pytest.raises(PayloadError, match=message):
        encode(value)


@pytest.mark.parametrize(
    ("payload", "target", "message"),
    [
        (Payload(), Line, "is empty"),
        (Payload(raw=b"1"), Line, "is bytes"),
        (Payload(json="{"), Any, "json invalid"),
        (Payload(json="{}"), Line, "price: missing"),
        (Payload(json="{}"), Duration, "is JSON"),
        (encode(Timestamp()), Duration, "is a google.protobuf.Timestamp"),
    ],
)
def test_a_payload_of_another_shape_is_named(payload, target, message):
    with pytest.raises(PayloadError, match=message):
        decode(payload, target)


def test_errors_name_fields_and_quote_no_data():
    payload = encode({"Total": "hunter2", "counts": {"hunter2": "hunter2"}})
    with pytest.raises(PayloadError, match=r"Total: decimal parsing; counts\.\*") as caught:
        decode(payload, Model)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
