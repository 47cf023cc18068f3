"""amends serve"""

from pathlib import Path
from typing import Any

import click

CONFIG = click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    envvar="AMENDS_CONFIG",
    help="The settings file.  [default: amends.toml, if it exists]",
)
DATABASE = click.option(
    "--database", metavar="URL", help="Where the log is.  [default: sqlite:///amends.db]"
)


def config_file(given: Path | None) -> Path | None:
    default = Path("amends.toml")
    return given or (default if default.exists() else None)


def _pairs(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str] | None:
    pairs: dict[str, str] = {}
    for value in values:
        name, equals, address = value.partition("=")
        if not equals:
            raise click.BadParameter("Write NAME=ADDRESS, such as payments=127.0.0.1:50061.")
        if pairs.setdefault(name, address) != address:
            raise click.BadParameter(
                f"{name!r} has two addresses. For replicas, give one DNS name or "
                "ipv4:HOST:PORT,HOST:PORT."
            )
    return pairs or None


@click.command()
@CONFIG
@click.option("--listen", metavar="ADDRESS", help="Where to take calls.  [default: 127.0.0.1:7400]")
@DATABASE
@click.option(
    "--participant",
    "participants",
    metavar="NAME=ADDRESS",
    multiple=True,
    callback=_pairs,
    help="A participant that plans may name. Repeat it for each.",
)
@click.option(
    "--dashboard-listen",
    metavar="ADDRESS",
    help="Where to serve the dashboard, or off.  [default: 127.0.0.1:7480]",
)
@click.option(
    "--metrics-listen",
    metavar="ADDRESS",
    help="Where to serve Prometheus metrics, or off.  [default: 127.0.0.1:7481]",
)
@click.option(
    "--insecure",
    is_flag=True,
    help="Listen beyond loopback with no TLS or credentials, as behind a service mesh.",
)
def serve(config: Path | None, **options: Any) -> None:
    """Run a coordinator until SIGTERM or Ctrl-C.

    Every setting is also a key of amends.toml and an AMENDS_* variable. An option wins over a
    variable, and a variable over the file. Participants and tokens are read again when their
    files change. Where --listen has another port than 7400, the dashboard and the metrics take
    free ports, which are logged.

    \b
    Examples:
      amends serve --participant payments=127.0.0.1:50061
      amends serve --config /etc/amends.toml --database postgresql://amends@db/amends
    """
    from amends_coordinator.process import run
    from amends_coordinator.settings import SettingsError
    from amends_coordinator.store.errors import LogError

    try:
        run(config_file(config), {name: value for name, value in options.items() if value})
    except (SettingsError, LogError) as error:
        raise click.ClickException(str(error)) from None
