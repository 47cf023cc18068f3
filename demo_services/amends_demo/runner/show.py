"""The demo from start to end: set the stage, play the scenes, audit, and perhaps stay up."""

import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from opentelemetry import trace

from amends import AmendsError, configure_tracing
from amends_demo import shop, travel
from amends_demo.runner.narrator import Narrator
from amends_demo.runner.playground import invite
from amends_demo.runner.processes import DemoFailed, Interrupted, signals_interrupt
from amends_demo.runner.scenes import Scenes
from amends_demo.runner.stage import COORDINATOR, SERVICES, Stage, running_stage


def run(folder: Path | None, *, serve: bool, trace_url: str) -> int:
    """The exit code."""
    if os.name != "posix":
        raise click.ClickException("The demo uses POSIX signals. On Windows, run it under WSL.")
    _keep_loopback_off_proxies()
    try:
        is_exporting = configure_tracing("demo") is not None
    except ValueError as error:
        raise click.ClickException(str(error)) from error
    trace_link = trace_url if is_exporting else None
    narrator = Narrator(trace_link)
    try:
        with signals_interrupt(), ExitStack() as stack:
            folder = folder or Path(stack.enter_context(TemporaryDirectory(prefix="amends-demo-")))
            narrator.heading(f"Starting a coordinator and {len(SERVICES)} services")
            stage = stack.enter_context(running_stage(folder, trace_link))
            narrator.say(f"A shop: {', '.join(shop.PARTICIPANTS)}, and a mock card provider.")
            narrator.say(f"A travel agency: {', '.join(travel.PARTICIPANTS)}.")
            narrator.say(f"The coordinator listens on {stage.address(COORDINATOR)}.")
            _play(stage, narrator)
            _audit(stage, narrator)
            if serve:
                _stay_up(stage, narrator)
    except Interrupted as interruption:
        narrator.heading("Interrupted. Everything has been stopped.")
        return 128 + interruption.signal_number
    except (DemoFailed, AmendsError) as error:
        raise click.ClickException(str(error)) from error
    narrator.heading("Everything has been stopped.")
    if not serve:
        narrator.say("To keep it running and try things yourself: amends demo --serve")
    return 0


def _audit(stage: Stage, narrator: Narrator) -> None:
    narrator.heading("Audit, read from the services' own databases")
    checks = [*shop.audit(stage.databases), *travel.audit(stage.databases)]
    narrator.audit(checks)
    if wrong := [check.claim for check in checks if not check.holds]:
        raise DemoFailed(f"The books do not add up: {', '.join(wrong)}.")
    narrator.say("Money and stock add up.", "bold green")


def _keep_loopback_off_proxies() -> None:
    """gRPC would send even calls to 127.0.0.1 through the proxy that `https_proxy` names."""
    variable = "no_grpc_proxy"
    exempt = os.environ.get(variable) or os.environ.get("no_proxy")
    os.environ[variable] = f"127.0.0.1,{exempt}" if exempt else "127.0.0.1"


def _play(stage: Stage, narrator: Narrator) -> None:
    tracer = trace.get_tracer(__name__)
    for number, (title, scene) in enumerate(Scenes(stage, narrator).by_title.items(), start=1):
        narrator.heading(f"{number}. {title}")
        with tracer.start_as_current_span(title):
            scene()


def _stay_up(stage: Stage, narrator: Narrator) -> None:
    # Here Ctrl-C is the normal way out.
    with suppress(Interrupted):
        invite(stage, narrator)
        while True:
            stage.processes.check()
            time.sleep(0.5)
