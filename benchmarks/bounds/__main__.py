import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

import click
import uvloop

from benchmarks.bounds import failover, neighbours, overload, waiting
from benchmarks.bounds.rig import Rig
from benchmarks.database import start_postgres

MEASUREMENTS = {
    "failover": failover.measure,
    "overload": overload.measure,
    "neighbours": neighbours.measure,
    # Last, since PostgreSQL goes on writing its million rows for a while.
    "waiting": waiting.measure,
}
_VERDICTS = {True: "yes", False: "**no**", None: ""}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(MEASUREMENTS)))
def main(names: tuple[str, ...]) -> None:
    """Measure the named bounds, or all. The exit status is 1 if any misses its target."""
    # Like Ctrl-C, so that the processes are ended.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    has_missed = False
    with start_postgres() as postgres, tempfile.TemporaryDirectory() as folder:
        click.echo("| Bound | Measured | Target | Met |\n|---|---|---|---|")
        for name in names or MEASUREMENTS:
            for *cells, is_met in uvloop.run(
                MEASUREMENTS[name](partial(Rig, postgres, Path(folder)))
            ):
                click.echo(f"| {' | '.join([*cells, _VERDICTS[is_met]])} |")
                has_missed |= is_met is False
    sys.exit(has_missed)


if __name__ == "__main__":
    main()
