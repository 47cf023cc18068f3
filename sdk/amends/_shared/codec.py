"""Python values to payloads and back. No error raised here quotes a payload's values."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, overload

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from amends._shared.text import one_line
from amends.v1.transaction_pb2 import Payload

T = TypeVar("T")
Decoder = Callable[[Payload], Any]

_SCALARS = frozenset({str, int, bool, NoneType})
_FORMS = {None: "empty", "json": "JSON", "proto": "a protobuf message", "raw": "bytes"}
_MAX_PROBLEMS = 5

_to_json = json.JSONEncoder(
    sort_keys=True, separators=(",", ":"), ensure_ascii=False, check_circular=False
).encode


class PayloadError(ValueError):
    """A value cannot be sent as a payload, or a payload does not fit the type asked for."""


class _Unfit(Exception):
    """Collects the names of the fields that it passes on its way up."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path: list[str] = []


def encode(value: object) -> Payload:
    """Equal values give equal bytes in every process, since plans are compared by their bytes."""
    if value is None:
        return Payload()
    if isinstance(value, Message):
        if isinstance(value, Payload):
            return value
        payload = Payload()
        payload.proto.Pack(value, deterministic=True)
        return payload
    if isinstance(value, bytes | bytearray | memoryview):
        return Payload(raw=bytes(value))
    try:
        return Payload(json=_to_json(_plain(value)))
    except _Unfit as unfit:
        problem = f"{'.'.join(reversed(unfit.path)) or 'it'} {unfit.problem}"
    except RecursionError:
        problem = "it contains itself, or is nested too deeply"
    except ValueError:
        problem = "it holds text that is not valid Unicode, or a number that is too long"
    raise PayloadError(f"This {type(value).__name__} cannot be sent as JSON: {problem}.")


def _plain(value: Any) -> Any:
    """The value in JSON's own types."""
    kind: Any = type(value)
    if kind in _SCALARS:
        return value
    if kind is dict:
        return _plain_items(value)
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _Unfit("holds NaN or an infinity; use None or a string")
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(kind, "__dataclass_fields__"):
        return _plain_fields({name: getattr(value, name) for name in _field_names(kind)})
    if isinstance(value, Mapping):
        return _plain_items(value)
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=_to_json)
    if hasattr(kind, "model_dump"):
        # Python mode, because JSON mode turns NaN into null and writes sets in hash order.
        dumped = value.model_dump(by_alias=True, round_trip=True)
        is_record = isinstance(dumped, dict) and not kind.__pydantic_root_model__
        return _plain_fields(dumped) if is_record else _plain(dumped)
    return _plain_leaf(value)


def _plain_items(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    return {key if type(key) is str else _key(key): _plain(v) for key, v in mapping.items()}


def _plain_fields(fields: dict[str, Any]) -> dict[str, Any]:
    for name, value in fields.items():
        if type(value) not in _SCALARS:
            try:
                fields[name] = _plain(value)
            except _Unfit as unfit:
                unfit.path.append(name)
                raise
    return fields


def _plain_leaf(value: object) -> Any:
    from pydantic_core import to_jsonable_python

    name = type(value).__name__
    if hasattr(value, "get_secret_value"):
        raise _Unfit(f"holds a {name}, which would arrive as asterisks; send a plain string")
    if isinstance(value, Iterator):
        raise _Unfit(f"holds a {name}, which can be read only once; send a list")
    try:
        return to_jsonable_python(value)
    except ValueError:
        if isinstance(value, bytes | bytearray):
            raise _Unfit("holds bytes that are not UTF-8; send them as base64") from None
        raise _Unfit(
            f"holds a {name}; use a dataclass, a pydantic model or JSON's own types"
        ) from None


def _key(key: object) -> str:
    plain = _plain(key)
    if isinstance(plain, list | dict):
        raise _Unfit(f"has a {type(key).__name__} as a key; use a string")
    return plain if isinstance(plain, str) else _to_json(plain)


@lru_cache(maxsize=1024)
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


@overload
def decode(payload: Payload, type: type[T]) -> T: ...
@overload
def decode(payload: Payload, type: Any = ...) -> Any: ...
def decode(payload: Payload, type: Any = Any) -> Any:
    """The payload as that type. With `Any`: JSON's own types, a message, bytes or None."""
    return decoder(type)(payload)


def decoder(target: Any) -> Decoder:
    """The function that reads payloads as that type. It raises `PayloadError`."""
    try:
        hash(target)
    except TypeError:
        return _build_decoder(target)
    return _cached_decoder(target)


def _build_decoder(target: Any) -> Decoder:
    if target is Payload:
        return lambda payload: payload
    bare = get_args(target)[0] if get_origin(target) is Annotated else target
    options = get_args(bare) if get_origin(bare) in (Union, UnionType) else (bare,)
    anything = Any in options or object in options
    messages = [kind for kind in options if isinstance(kind, type) and issubclass(kind, Message)]
    name = target.__name__ if isinstance(target, type) else str(target)

    readers: dict[str | None, Decoder] = {}
    if anything or None in options or NoneType in options:
        readers[None] = lambda payload: None
    if anything or bytes in options:
        readers["raw"] = lambda payload: payload.raw
    if anything or messages:
        readers["proto"] = lambda payload: _read_message(payload, messages, name)
    if anything or not (messages or options == (bytes,)):
        readers["json"] = _json_reader(Any if anything else target, name)

    def read(payload: Payload) -> Any:
        form = payload.WhichOneof("value")
        if form not in readers:
            raise PayloadError(f"The payload is {_FORMS[form]}, which does not fit {name}.")
        return readers[form](payload)

    return read


_cached_decoder = lru_cache(maxsize=1024)(_build_decoder)


def _read_message(payload: Payload, kinds: list[type[Message]], name: str) -> Message:
    packed = payload.proto
    sent = one_line(packed.TypeName(), 128)
    kind = next((kind for kind in kinds if packed.TypeName() == kind.DESCRIPTOR.full_name), None)
    if kind is None and kinds:
        raise PayloadError(f"The payload is a {sent}, which does not fit {name}.")
    if kind is None:
        try:
            descriptor = descriptor_pool.Default().FindMessageTypeByName(sent)  # type: ignore[no-untyped-call,unused-ignore]
        except KeyError:
            return packed
        kind = message_factory.GetMessageClass(descriptor)
    try:
        return kind.FromString(packed.value)
    except DecodeError:
        raise PayloadError(f"The payload is not a valid {sent}.") from None


def _json_reader(target: Any, name: str) -> Decoder:
    from pydantic import PydanticUserError, TypeAdapter, ValidationError

    try:
        adapter = TypeAdapter(target)
    except PydanticUserError as error:
        raise PayloadError(
            f"A payload cannot be read as {name}: {error.message.splitlines()[0]}"
        ) from None
    validate = adapter.validate_json

    def read(payload: Payload) -> Any:
        try:
            return validate(payload.json)
        except ValidationError as error:
            problems = error.errors(include_url=False, include_context=False, include_input=False)
        # Raised out here so that it does not chain the ValidationError, which quotes its input.
        declared = set(_strings(adapter.core_schema))
        listed = [
            f"{_location(problem['loc'], declared)}: {problem['type'].replace('_', ' ')}"
            for problem in problems[:_MAX_PROBLEMS]
        ]
        if len(problems) > _MAX_PROBLEMS:
            listed.append(f"and {len(problems) - _MAX_PROBLEMS} more")
        raise PayloadError(f"The payload does not fit {name} ({'; '.join(listed)}).")

    return read


def _location(parts: tuple[int | str, ...], declared: set[str]) -> str:
    """A dictionary's keys are data, so only the names that the type declares are shown."""
    shown = (str(part) if isinstance(part, int) or part in declared else "*" for part in parts)
    return ".".join(shown) or "the whole value"


def _strings(schema: object) -> Iterator[str]:
    if isinstance(schema, str):
        yield schema
    elif isinstance(schema, dict | list | tuple):
        for item in schema.items() if isinstance(schema, dict) else schema:
            yield from _strings(item)
