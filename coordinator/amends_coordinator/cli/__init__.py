"""The `amends` command. Each subcommand is imported only when it runs, so help is instant."""

from importlib import import_module
from typing import NamedTuple

import click

ENTRY_POINT_GROUP = "amends.commands"


class _Entry(NamedTuple):
    # A module of this package that defines the command, or None for an entry point.
    module: str | None
    summary: str


_SECTIONS = {
    "Run Amends": {
        "serve": _Entry("serve", "Run a coordinator."),
        "demo": _Entry(None, "Show sagas and TCC at work on real services."),
        "conformance": _Entry("conformance", "Check that a participant keeps the contract."),
        "restore": _Entry("restore", "Mark a log that was restored from a backup."),
    },
    "Start and inspect": {
        "run": _Entry("running", "Run a plan from a JSON file."),
        "list": _Entry("listing", "List transactions, or group the stuck ones."),
        "show": _Entry("showing", "Show a transaction's steps and timeline."),
        "watch": _Entry("showing", "Follow a transaction until it finishes."),
        "participants": _Entry("pausing", "List the participants and their health."),
    },
    "Intervene": {
        "abort": _Entry("deciding", "Ask for a transaction to be undone."),
        "commit": _Entry("deciding", "Close an open transaction, so that it commits."),
        "wake": _Entry("mending", "Ask a transaction's pending steps again."),
        "retry": _Entry("mending", "Retry one transaction, or all stuck ones, now."),
        "resolve": _Entry("mending", "Settle a step by hand."),
        "pause": _Entry("pausing", "Stop sending commands to a participant."),
        "resume": _Entry("pausing", "Send commands to a paused participant again."),
    },
}
_ENTRIES = {name: entry for section in _SECTIONS.values() for name, entry in section.items()}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_ENTRIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        entry = _ENTRIES.get(cmd_name)
        if entry is None or entry.module is None:
            return _installed_command(cmd_name)
        members = vars(import_module(f"{__name__}.{entry.module}")).values()
        return next(m for m in members if isinstance(m, click.Command) and m.name == cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not ctx.resilient_parsing and self.get_command(ctx, args[0]) is None:
            from amends._shared.text import suggest

            ctx.fail(f"There is no command {args[0]!r}. {suggest(args[0], _ENTRIES)}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:12}", e.summary) for name, e in section.items()])


def _installed_command(name: str) -> click.Command | None:
    """The demo imports the coordinator, so the coordinator finds it without importing it."""
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=name):
        command: click.Command = entry_point.load()
        return command
    return None


@click.group(
    "amends",
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="New here? Try `amends demo`. Each command has examples under `amends COMMAND --help`.",
)
@click.version_option(package_name="amends")
def main() -> None:
    """Keep one business operation consistent across services, as a saga or as TCC."""
