"""The `amends demo` command."""

from pathlib import Path

import click

JAEGER_TRACE_URL = "http://localhost:16686/trace/{trace_id}"


@click.command(
    epilog="""\b
Examples:
  amends demo
  amends demo --serve
  OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4317 amends demo"""
)
@click.option("--serve", is_flag=True, help="Keep everything running afterwards, until Ctrl-C.")
@click.option(
    "--folder",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Keep the databases and logs in this new or empty folder, not in a temporary one.",
)
@click.option(
    "--trace-url",
    default=JAEGER_TRACE_URL,
    envvar="AMENDS_TRACE_URL",
    show_default=True,
    help="The link to print for each trace, when OTEL_* variables turn the export on.",
)
def demo(serve: bool, folder: Path | None, trace_url: str) -> None:
    """Show sagas and TCC at work on real services.

    Starts a coordinator, a shop and a travel agency on free local ports, each service a process
    with its own SQLite database. Exits with 0 only if money and stock add up at the end.
    """
    if "{trace_id}" not in trace_url or not trace_url.startswith(("http://", "https://")):
        raise click.BadParameter(
            f"Give a URL with {{trace_id}} in it, such as {JAEGER_TRACE_URL}.",
            param_hint="--trace-url",
        )
    if folder:
        _prepare(folder)

    # Imported late, so that --help does not wait for gRPC and SQLAlchemy.
    from amends_demo.runner.show import run

    raise SystemExit(run(folder, serve=serve, trace_url=trace_url))


def _prepare(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        is_used = any(folder.iterdir())
    except OSError as error:
        raise click.BadParameter(f"{folder}: {error.strerror}.", param_hint="--folder") from error
    if is_used:
        raise click.BadParameter(
            f"{folder} is not empty, and the demo starts from fresh databases. Name a new folder.",
            param_hint="--folder",
        )
