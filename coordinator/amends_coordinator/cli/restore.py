"""amends restore"""

from pathlib import Path

import click

from amends_coordinator.cli.serve import CONFIG, DATABASE, config_file


@click.command()
@CONFIG
@DATABASE
def restore(config: Path | None, database: str | None) -> None:
    """Mark a log that was restored from a backup. Run it before any node starts on that log.

    A transaction that the backup shows as undecided may have committed since. Once marked, its
    deadline no longer aborts it: its steps are sent again, and their answers decide it. An open
    one waits for an operator's `amends commit` or `amends abort` with --override-restored.

    \b
    Example:
      amends restore --database postgresql://amends@db/amends
    """
    from amends_coordinator.runtime.node import policy_of, wall_clock
    from amends_coordinator.settings import SettingsError, load_settings
    from amends_coordinator.store.errors import LogError
    from amends_coordinator.store.log import Log
    from amends_coordinator.store.restoring import mark_all_restored

    try:
        settings = load_settings(config_file(config), {"database": database} if database else {})
        with Log(settings.database.get_secret_value()) as log:
            driven, held = mark_all_restored(log, policy_of(settings), wall_clock())
            click.echo(f"Marked {driven + held:,} undecided transactions in {log.location}.")
    except (SettingsError, LogError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"{driven:,} will be driven forward once a node starts.")
    click.echo(f"{held:,} are open, and wait for an operator: see `amends list --error restored`.")
