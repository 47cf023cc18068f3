"""What people type into the dashboard, as the API's messages."""

from collections.abc import Mapping
from urllib.parse import parse_qsl

from starlette.requests import ClientDisconnect, Request

from amends._shared.limits import MIB
from amends._shared.text import one_line
from amends.v1 import coordinator_pb2 as api
from amends_coordinator.cli.values import parse_json, parse_time
from amends_coordinator.core.errors import Reason, Rejected
from amends_coordinator.core.words import PHASES, STATES, words_of
from amends_coordinator.store.listing import UNFINISHED

FILTER_FIELDS = ("id", "state", "name", "participant", "action", "phase", "error", "since", "until")
STATE_CHOICES: dict[str, tuple[int, ...]] = {
    "stuck": (),
    "unfinished": UNFINISHED,
    **{word: (state,) for state, word in STATES.items() if word},
}
PHASE_CHOICES = {word: phase for phase, word in PHASES.items() if word}
_RESOLUTIONS = {word: number for number, word in words_of(api.Resolution).items() if word}
# An output of the largest size, with every byte percent-encoded.
_MAX_FORM_BYTES = 4 * MIB
_MAX_FIELDS = 20


def invalid(message: str) -> Rejected:
    return Rejected(Reason.INVALID_REQUEST, message)


async def read_form(request: Request, limit: int = _MAX_FORM_BYTES) -> dict[str, str]:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise invalid(f"The form is larger than {limit:,} bytes.")
        return dict(parse_qsl(body.decode(), errors="strict", max_num_fields=_MAX_FIELDS))
    except (ValueError, ClientDisconnect):
        raise invalid("The form cannot be read. Reload the page and send it again.") from None


def audit_of(form: Mapping[str, str]) -> api.Audit:
    actor = form.get("actor", "").strip() or "dashboard"
    return api.Audit(actor=actor, note=form.get("note", "").strip())


def typed_filter(query: Mapping[str, str]) -> dict[str, str]:
    return {field: text for field in FILTER_FIELDS if (text := query.get(field, "").strip())}


def filter_of(typed: Mapping[str, str]) -> api.Filter:
    state, phase = typed.get("state"), typed.get("phase")
    _check_choice("state", state, STATE_CHOICES)
    _check_choice("phase", phase, PHASE_CHOICES)
    wanted = api.Filter(
        id_prefix=typed.get("id", ""),
        states=STATE_CHOICES[state] if state else (),  # type: ignore[arg-type]
        stuck=state == "stuck",
        name=typed.get("name", ""),
        participant=typed.get("participant", ""),
        action=typed.get("action", ""),
        phase=PHASE_CHOICES[phase] if phase else None,  # type: ignore[arg-type]
        error_contains=typed.get("error", ""),
    )
    for field, bound in (("since", wanted.started_after), ("until", wanted.started_before)):
        if field in typed:
            try:
                bound.FromDatetime(parse_time(typed[field]))
            except ValueError as error:
                raise invalid(str(error)) from None
    return wanted


def with_fixed_times(typed: Mapping[str, str], wanted: api.Filter) -> dict[str, str]:
    times = {"since": wanted.started_after, "until": wanted.started_before}
    return {f: times[f].ToJsonString() if f in times else text for f, text in typed.items()}


def resolve_request(id: str, step: str, form: Mapping[str, str]) -> api.ResolveRequest:
    outcome = form.get("outcome", "")
    _check_choice("outcome", outcome, _RESOLUTIONS)
    request = api.ResolveRequest(
        id=id,
        step=step,
        resolution=_RESOLUTIONS[outcome],  # type: ignore[arg-type]
        label=form.get("label", "").strip(),
        audit=audit_of(form),
    )
    if output := form.get("output", "").strip():
        try:
            parse_json(output)
        except ValueError as error:
            raise invalid(f"The output: {error}") from None
        request.output.json = output
    return request


def _check_choice(what: str, typed: str | None, choices: Mapping[str, object]) -> None:
    if typed is not None and typed not in choices:
        raise invalid(f"The {what} {one_line(typed, 40)!r} is none of: {', '.join(choices)}.")
