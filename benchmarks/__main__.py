import signal
import sys
import time
from pathlib import Path

import click

from benchmarks.bench import Bench, Options
from benchmarks.chart import draw
from benchmarks.database import start_postgres
from benchmarks.environment import describe_commit, describe_environment
from benchmarks.processes import ROOT, BenchmarkError
from benchmarks.report import render
from benchmarks.results import Result, Results
from benchmarks.workloads import DEFAULT_GROUPS, WORKLOADS, select

results_option = click.option(
    "--results",
    "path",
    type=click.Path(dir_okay=False, resolve_path=True, path_type=Path),
    default=ROOT / "benchmarks/results/results.json",
    help="The file in which results accumulate.  [default: benchmarks/results/results.json]",
)


class RunByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        named = args and args[0] in (*self.commands, "--help")
        return super().parse_args(ctx, args if named else ["run", *args])


@click.group(cls=RunByDefault, context_settings={"show_default": True})
def main() -> None:
    """Amends against its peers and against itself. With no command, `run` is meant."""


@main.command()
@click.argument("names", nargs=-1)
@results_option
@click.option("--rounds", type=click.IntRange(1), default=3, help="Runs of each row.")
@click.option(
    "--scale",
    type=click.FloatRange(0, 100, min_open=True),
    default=1.0,
    help="Multiplies the length of each run, and the size of the large logs.",
)
@click.option("--peers/--no-peers", default=True, help="Whether to run DBOS and Restate.")
@click.option("--reuse-search", is_flag=True, help="Take the best settings from the results file.")
@click.option(
    "--profile",
    type=click.Choice(["caller", "coordinator", "participant", "all"]),
    multiple=True,
    help="Sample this process with py-spy, in an extra run of each workload's first row.",
)
def run(
    names: tuple[str, ...],
    path: Path,
    rounds: int,
    scale: float,
    peers: bool,
    reuse_search: bool,
    profile: tuple[str, ...],
) -> None:
    """Run workloads, by name or by group. The default is the groups peers, self and wide.

    The exit status is 1 if a workload or an audit fails. A missed target is only reported.
    """
    try:
        selected = select(names or DEFAULT_GROUPS)
    except LookupError as error:
        raise click.UsageError(str(error)) from None
    results = _load(path) if path.exists() else Results()
    options = Options(rounds, scale, peers, reuse_search, profile, folder=path.parent)
    command = " ".join(["python -m benchmarks", *sys.argv[1:]])
    # Unwinding is what stops the servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    began = time.monotonic()
    with start_postgres() as postgres, Bench(postgres, options, results, list(selected)) as bench:
        results.environment = describe_environment(postgres)
        for name, workload in selected.items():
            click.echo(f"[{time.monotonic() - began:.0f} s] {name}", err=True)
            try:
                result = bench.perform(name, workload.measure)
            except BenchmarkError as error:
                result = Result(title=name, error=str(error))
                click.echo(f"{name} failed. {error}", err=True)
            result.group, result.command, result.commit = workload.group, command, describe_commit()
            results.workloads[name] = result
            results.save(path)
    click.echo(render(results, list(selected)))
    click.echo(f"[{time.monotonic() - began:.0f} s] Saved in {path}", err=True)
    sys.exit(any(results.workloads[name].error for name in selected))


@main.command()
@results_option
@click.option(
    "--chart",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also draw the comparison with the peers, as SVG.",
)
def report(path: Path, chart: Path | None) -> None:
    """Print the saved results as Markdown."""
    results = _load(path)
    click.echo(render(results, [name for name in WORKLOADS if name in results.workloads]))
    if chart:
        compared = [results.workloads.get(name) for name in select(["peers"])]
        if not (panels := [result for result in compared if result and result.rows]):
            raise click.ClickException("There is nothing to draw. Run the peers group first.")
        chart.write_text(draw(panels))


@main.command("list")
def list_workloads() -> None:
    """Print each workload, after its group."""
    for name, workload in WORKLOADS.items():
        click.echo(f"{workload.group:6} {name}")


def _load(path: Path) -> Results:
    try:
        return Results.load(path)
    except (OSError, ValueError) as error:
        raise click.ClickException(
            f"Cannot read the results in {path}. Name another file with --results. {error}"
        ) from None


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
