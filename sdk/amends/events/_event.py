"""An event, and its form as a broker's message."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote, unquote

from google.protobuf.message import DecodeError

from amends._shared.limits import MAX_ID_CHARS
from amends._shared.text import UNPRINTABLE, one_line
from amends.events._broker import Message
from amends.events._ids import ID_PATTERN, made_ms, now_ms
from amends.v1.transaction_pb2 import Payload

# Both leave room for a dead letter's further headers within the default limits of NATS.
MAX_EVENT_BYTES = 1_000_000
MAX_AFTER_CHARS = 32_000

_ID = "Amends-Id"
_SOURCE = "Amends-Source"
_SAGA = "Amends-Saga"
_AFTER = "Amends-After"
_FORM = "Content-Type"
_TRACE = ("traceparent", "tracestate")
ERROR_HEADER = "Amends-Error"

_JSON = "application/json"
_PROTOBUF = "application/protobuf"
_BYTES = "application/octet-stream"

_SERVICE = r"[A-Za-z0-9_-]{1,64}"
_TYPE = r"(?=[\w.-]{1,128}(?![\w.-]))[\w-]+(?:\.[\w-]+)*"
_is_service = re.compile(_SERVICE).fullmatch
_is_type = re.compile(_TYPE, re.ASCII).fullmatch
_earlier_event = re.compile(rf"({_SERVICE}/{_TYPE})=({ID_PATTERN.pattern})", re.ASCII).fullmatch

# An id from further ahead would keep its rows, and those of its saga, past any retention.
_MAX_AHEAD_MS = 24 * 60 * 60 * 1000
_MAX_TRACE_CHARS = 1024


class Malformed(Exception):
    """A message is no event of ours. The text quotes nothing of it."""


@dataclass(frozen=True, slots=True)
class Event:
    id: str
    type: str
    source: str
    saga: str | None
    # What the source knew of the saga: the id of the latest event of each "source/type".
    after: Mapping[str, str]
    payload: Payload
    traceparent: str = ""
    tracestate: str = ""

    @property
    def kind(self) -> str:
        return f"{self.source}/{self.type}"

    def to_message(self) -> Message:
        headers = {_ID: self.id, _SOURCE: self.source}
        if self.saga is not None:
            headers[_SAGA] = quote(self.saga, safe="")
        if self.after:
            headers[_AFTER] = format_latest(self.after)
            if len(headers[_AFTER]) > MAX_AFTER_CHARS:
                raise ValueError(
                    f"The saga has {len(self.after)} kinds of event, too many for a header. "
                    "Keep ids out of event types, and put them in the payload."
                )
        for name, value in zip(_TRACE, (self.traceparent, self.tracestate), strict=True):
            if value:
                headers[name] = value
        form, body = _write_payload(self.payload)
        if form:
            headers[_FORM] = form
        size = len(body) + sum(map(len, headers.values()))
        if size > MAX_EVENT_BYTES:
            raise ValueError(
                f"The event {self.type!r} takes {size:,} bytes, and the limit is "
                f"{MAX_EVENT_BYTES:,}. Keep large data elsewhere, and pass a reference to it."
            )
        return Message(self.type, headers, body)

    @classmethod
    def from_message(cls, message: Message) -> "Event":
        headers = message.headers
        id = valid_id(message)
        if id is None:
            raise Malformed(f"The header {_ID} is missing, or is not 32 hex digits.")
        source = headers.get(_SOURCE, "")
        if not _is_service(source):
            raise Malformed(f"The header {_SOURCE} is missing, or is not a service's name.")
        try:
            saga = unquote(headers[_SAGA], errors="strict") if _SAGA in headers else None
            if saga is not None:
                check_id(saga, "saga")
        except ValueError:
            raise Malformed(f"The header {_SAGA} is not a percent-encoded id.") from None
        after = parse_latest(headers.get(_AFTER, ""))
        if any(earlier >= id for earlier in after.values()):
            raise Malformed(f"The header {_AFTER} names an event that is not earlier.")
        if made_ms(id) > now_ms() + _MAX_AHEAD_MS:
            raise Malformed("The event is dated more than a day ahead. Check the clocks.")
        payload = _read_payload(headers.get(_FORM, ""), message.body)
        traceparent, tracestate = (headers.get(name, "") for name in _TRACE)
        return cls(id, message.topic, source, saga, after, payload, traceparent, tracestate)


def valid_id(message: Message) -> str | None:
    id = message.headers.get(_ID, "")
    return id if ID_PATTERN.fullmatch(id) else None


def own_headers(message: Message) -> dict[str, str]:
    """The headers that an event has, in a form that is safe to store and to send again."""
    limits = dict.fromkeys((_ID, _SOURCE, _FORM, *_TRACE), _MAX_TRACE_CHARS)
    limits |= {_SAGA: 12 * MAX_ID_CHARS + 1, _AFTER: MAX_AFTER_CHARS}
    return {
        name: one_line(message.headers[name], limit)
        for name, limit in limits.items()
        if name in message.headers
    }


def format_latest(latest: Mapping[str, str]) -> str:
    return ",".join(f"{kind}={id}" for kind, id in latest.items())


def parse_latest(text: str) -> dict[str, str]:
    latest = {}
    for entry in text.split(",") if text else ():
        if not (match := _earlier_event(entry)):
            raise Malformed(f"The header {_AFTER} is not a list of source/type=id.")
        latest[match[1]] = match[2]
    return latest


def check_service(name: str) -> None:
    if not (isinstance(name, str) and _is_service(name)):
        raise ValueError(
            f"{name!r:.80} cannot name a service. Use 1 to 64 ASCII letters, digits, '_' and '-'."
        )


def check_type(type: str) -> None:
    if not (isinstance(type, str) and _is_type(type)):
        raise ValueError(
            f"{type!r:.80} cannot be an event's type. Use words of ASCII letters, digits, '_' and "
            "'-', joined by dots, such as 'loan.requested', in at most 128 characters."
        )


def check_id(id: str, option: str) -> None:
    if not isinstance(id, str):
        raise TypeError(f'{option}= takes a string, such as "order-17", not {type(id).__name__}.')
    if not 0 < len(id) <= MAX_ID_CHARS or UNPRINTABLE.search(id):
        raise ValueError(
            f"{option}= takes 1 to {MAX_ID_CHARS} characters, with no control character."
        )


def _write_payload(payload: Payload) -> tuple[str, bytes]:
    match payload.WhichOneof("value"):
        case "json":
            return _JSON, payload.json.encode()
        case "proto":
            return _PROTOBUF, payload.proto.SerializeToString()
        case "raw":
            return _BYTES, payload.raw
    return "", b""


def _read_payload(form: str, body: bytes) -> Payload:
    payload = Payload()
    try:
        if form == _JSON:
            payload.json = body.decode()
        elif form == _PROTOBUF:
            payload.proto.ParseFromString(body)
        elif form == _BYTES:
            payload.raw = body
        elif form or body:
            raise Malformed(f"The header {_FORM} is not {_JSON}, {_PROTOBUF} or {_BYTES}.")
    except (UnicodeDecodeError, DecodeError):
        raise Malformed(f"The body is not valid {form}.") from None
    return payload
