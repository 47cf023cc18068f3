"""Hands an inbox its dead letters again: `python replay.py nats://127.0.0.1:4222 kitchen`."""

import asyncio
import sys

from amends.events.nats import Nats

url, inbox = sys.argv[1:]
count = asyncio.run(Nats(url).replay_dead_letters(inbox))
print(f"Replayed {count}.")
