"""The options that choose transactions, for `list` and `retry --stuck`."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import click

from amends.client import Filter, Phase, State
from amends_coordinator.cli.values import TIME

Function = TypeVar("Function", bound=Callable[..., Any])


def _not_empty(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    if text == "":
        # Most likely an unset shell variable. Ignoring it would widen a bulk retry to everything.
        raise click.BadParameter("It is empty. Leave the option out to match anything.")
    return text


def _text(*names: str, help: str) -> Callable[[Function], Function]:
    return click.option(*names, callback=_not_empty, help=help)


def filter_options(function: Function) -> Function:
    options: list[Callable[[Function], Function]] = [
        click.option(
            "--state",
            type=click.Choice([state.value for state in State], case_sensitive=False),
            multiple=True,
            help="In this state. Repeat it for any of several.",
        ),
        _text("--name", help="With this plan name."),
        _text("--id-prefix", help="With an id that begins so."),
        click.option(
            "--since",
            "started_after",
            type=TIME,
            help="Started after this: an age such as 2h, or a time such as 2030-01-31T14:00.",
        ),
        click.option("--until", "started_before", type=TIME, help="Started before this."),
        _text("--participant", help="Held up at this participant."),
        _text("--action", help="Held up at this action: charge, or payments.charge."),
        click.option(
            "--phase",
            type=click.Choice([phase.value for phase in Phase], case_sensitive=False),
            help="Held up in this phase.",
        ),
        _text("--error", "error_contains", help="Held up by an error that holds this text."),
    ]
    for option in reversed(options):
        function = option(function)
    return function


def chosen_filter(options: dict[str, Any]) -> Filter:
    """The filter options that were given."""
    chosen = {name: value for name, value in options.items() if value}
    # Tables print "participant.action", so that is what people paste.
    participant, _, action = chosen.get("action", "").partition(".")
    if action and chosen.setdefault("participant", participant) == participant:
        chosen["action"] = action
    return cast(Filter, chosen)
