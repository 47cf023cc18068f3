import asyncio
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter

import click

from tests.chaos.audit import audit, read_states
from tests.chaos.run import run
from tests.chaos.world import World

_SHOWN_FINDINGS = 30


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=int, help="Fixes the transfers and the faults.  [default: random]")
@click.option("--transfers", type=click.IntRange(1), default=50_000, help="At least this many.")
@click.option("--faults", type=click.IntRange(0), default=104)
@click.option("--callers", type=click.IntRange(1, 5000), default=192, help="Transfers at once.")
@click.option("--longest-fault", type=click.FloatRange(0.2, 20), default=6.0, help="In seconds.")
@click.option("--minutes", type=click.IntRange(1), default=45, help="Fail after this long.")
@click.option("--careless", is_flag=True, help="Give the banks a bug, which the audit must find.")
def main(seed, minutes, careless, **sizes):
    """Move money between two banks while processes are killed, frozen and cut off. Then audit."""
    seed = random.randrange(10**6) if seed is None else seed
    folder, began = tempfile.mkdtemp(prefix="amends-chaos-"), time.monotonic()
    click.echo(f"Seed {seed}. The logs are in {folder}, and stay there if the run fails.")
    # Like Ctrl-C, so that the run thaws and ends its processes.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    # The proxies keep each socket until the end.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))

    with World(folder, careless=careless) as world:
        transfers, faults = asyncio.run(
            run(world, seed=seed, seconds=minutes * 60, say=click.echo, **sizes)
        )
        findings, states = audit(world, transfers), read_states(world)

    click.echo(f"\n{len(transfers):,} transfers in {time.monotonic() - began:.0f} s")
    click.echo(f"  by shape: {_tally(transfer.shape for transfer in transfers)}")
    click.echo(f"  by outcome: {_tally(states.values())}")
    click.echo(f"{len(faults)} faults: {_tally(fault.kind for fault in faults)}")
    for finding in findings[:_SHOWN_FINDINGS]:
        click.echo(f"FINDING: {finding}")
    if findings:
        sys.exit(f"The audit failed, with {len(findings):,} findings.")
    click.echo(
        "The audit passed: money is conserved, every acknowledged start finished, no caller saw "
        "an error, and every reported outcome matches the log and the books."
    )
    shutil.rmtree(folder)


def _tally(words):
    return ", ".join(f"{count:,} {word}" for word, count in sorted(Counter(words).items()))


if __name__ == "__main__":
    main()
