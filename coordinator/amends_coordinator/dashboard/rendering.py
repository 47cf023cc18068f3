"""Fills templates. Every value is escaped, and its invisible characters are made visible."""

from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

import jinja2
from google.protobuf.timestamp_pb2 import Timestamp
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse

from amends.v1 import transaction_pb2 as pb
from amends_coordinator.cli.terminal import safe
from amends_coordinator.core import words
from amends_coordinator.core.commands import step_key
from amends_coordinator.core.times import milliseconds

_PREVIEW_CHARS = 2000
_PREVIEW_BYTES = 256
_UNITS = ((86_400_000, "d"), (3_600_000, "h"), (60_000, "min"), (1000, "s"))


def render(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    html = _TEMPLATES.get_template(template).render(
        who=getattr(request.state, "who", None),
        is_signed_in=getattr(request.state, "is_signed_in", False),
        **values,
    )
    return HTMLResponse(html, status)


def link(path: str, /, **query: str) -> str:
    """Ids travel in the query, since a path would lose those such as ".." and "a/b"."""
    given = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(given)}" if given else path


def span(ms: float | None) -> str:
    if ms is None:
        return "\N{EN DASH}"
    size, unit = next(((size, unit) for size, unit in _UNITS if ms >= size), (1, "ms"))
    return f"{figure(max(ms, 0) / size)} {unit}"


def figure(value: float) -> str:
    """Whole from ten up, and else to two significant digits."""
    return f"{value:,.0f}" if value >= 9.95 else f"{round(value, 3):.2g}"


def moment(time: Timestamp | int, style: str = "clock") -> Markup:
    """In UTC. The script rewrites it in the reader's zone, or for "age", as time from now."""
    ms = time if isinstance(time, int) else milliseconds(time)
    when = datetime.fromtimestamp(ms / 1000, UTC)
    return Markup('<time datetime="{}" data-style="{}">{} UTC</time>').format(
        when.isoformat(timespec="milliseconds"), style, f"{when:%Y-%m-%d %H:%M:%S}"
    )


def preview(payload: pb.Payload) -> list[str]:
    """Its lines. JSON is shown as it was sent, since parsing it could change a number."""
    match payload.WhichOneof("value"):
        case "json":
            more = len(payload.json) - _PREVIEW_CHARS
            lines = payload.json[:_PREVIEW_CHARS].expandtabs(2).replace("\r\n", "\n").split("\n")
            return [*lines, f"… and {more:,} more characters"] if more > 0 else lines
        case "proto":
            return [payload.proto.TypeName()[:_PREVIEW_CHARS], *_bytes(payload.proto.value)]
        case "raw":
            return _bytes(payload.raw)
    return ["No value."]


def _bytes(data: bytes) -> list[str]:
    more = " …" if len(data) > _PREVIEW_BYTES else ""
    return [f"{len(data):,} bytes: {data[:_PREVIEW_BYTES].hex(' ')}{more}"]


def _visible(value: object) -> object:
    return safe(value) if type(value) is str else value


def _spaced(names: dict[int, str]) -> dict[int, str]:
    return {number: word.replace("_", " ") for number, word in names.items()}


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=_visible,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    span=span, figure=figure, moment=moment, preview=preview, ms=milliseconds, number="{:,}".format
)
_TEMPLATES.globals.update(
    link=link,
    step_key=step_key,
    STATES=words.STATES,
    PHASES=words.PHASES,
    FAILURES=words.FAILURES,
    WAITS=_spaced(words.WAITS),
    MODES={pb.MODE_SAGA: "saga", pb.MODE_TCC: "TCC"},
    KINDS=_spaced(words.words_of(pb.StepKind)),
    STEP_STATES=_spaced(words.words_of(pb.StepState)),
    EVENTS=_spaced(words.words_of(pb.EventKind)),
)
