import time

from amends_demo.runner.processes import is_listening
from amends_demo.runner.processes import reserved_port as free_port

__all__ = ["free_port", "is_listening", "wait_until"]


def wait_until(condition, what="the condition", timeout=60):
    """Return the first true value of `condition()`. The timeout only ends a test that is lost."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Gave up waiting for {what}.")
        time.sleep(0.01)
    return value
