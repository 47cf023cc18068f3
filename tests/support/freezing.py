import signal
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def frozen(process):
    """Stop a child process, and its own children, for the length of the block."""
    family = [psutil.Process(process.pid)]
    try:
        # The parent first, so that it starts no child that the list would miss.
        family[0].suspend()
        family += family[0].children(recursive=True)
        signal_all(family, signal.SIGSTOP)
        yield family
    finally:
        signal_all(family, signal.SIGCONT)


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
