"""`make simulate ARGS="--count 100000"`, or `ARGS="--replay SEED"` for one transcript."""

import time

import click

from tests.simulator.simulation import Totals, failures, replay

_PROGRESS_EVERY = 10_000


@click.command()
@click.option("--count", type=click.IntRange(min=1), default=50_000, help="How many seeds to run.")
@click.option("--first", type=click.IntRange(min=0), default=0, help="The first seed.")
@click.option("--replay", "seed", type=click.IntRange(min=0), help="Print this seed's transcript.")
def main(count, first, seed):
    """Run one transaction for each seed under faults, and stop at the first broken promise."""
    if seed is not None:
        transcript, violation = replay(seed)
        click.echo(transcript)
        raise SystemExit(1 if violation else 0)
    totals, began = Totals(), time.process_time()
    for start in range(first, first + count, _PROGRESS_EVERY):
        seeds = range(start, min(start + _PROGRESS_EVERY, first + count))
        for failed, violation in failures(seeds, totals):
            click.echo(replay(failed)[0])
            click.echo(f"\nSeed {failed} breaks a promise. {violation}")
            click.echo(f'To see it again: make simulate ARGS="--replay {failed}"')
            raise SystemExit(1)
        done = seeds.stop - first
        each_ms = (time.process_time() - began) * 1000 / done
        click.echo(
            f"{done:,} of {count:,} transactions, {totals.faults.total():,} faults, "
            f"{each_ms:.2f} ms of CPU each"
        )
    for title, counts in (
        ("Outcomes", totals.outcomes),
        ("Transactions that were", totals.seen),
        ("Faults", totals.faults),
    ):
        click.echo(f"\n{title}")
        for name, number in counts.most_common():
            click.echo(f"{number:>12,}  {name}")
    click.echo(f"\nNo promise was broken in seeds {first} to {first + count - 1}.")


if __name__ == "__main__":
    main()
