import itertools
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.waiting import wait_until

_numbers = itertools.count()


class Coordinator:
    """A real `amends serve` process. `settings` become AMENDS_* variables.

    It keeps its address across restarts. Without `database`, the log is a file in `folder`.
    """

    def __init__(self, folder, participants=None, database=None, env=None, **settings):
        self.folder = Path(folder)
        self.database = database or f"sqlite:///{self.folder}/amends.db"
        self.address = settings.pop("listen", "127.0.0.1:0")
        self.process = None
        self._log_path = self.folder / f"coordinator-{next(_numbers)}.log"
        self._log_path.touch()
        # It would only slow each start down.
        settings.setdefault("dashboard_listen", "off")
        if participants:
            settings["participants"] = json.dumps(participants)
        self.env = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("AMENDS_", "OTEL_"))},
            **{f"AMENDS_{name.upper()}": str(value) for name, value in settings.items()},
            "AMENDS_DATABASE": self.database,
            **(env or {}),
        }

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, error_type, error, _):
        crashed = "Stopping after an internal error" in self.log
        self.kill()
        if error is not None:
            error.add_note(f"The coordinator's log ends:\n{self.log[-3000:]}")
        elif crashed:
            raise AssertionError(self.log[-3000:])

    @property
    def log(self):
        return self._log_path.read_text()

    def start(self):
        earlier = len(self.log)
        with self._log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "amends_coordinator", "serve", "--listen", self.address],
                cwd=self.folder,
                env=self.env,
                stdout=log,
                stderr=log,
            )

        def listening():
            if self.process.poll() is not None:
                raise RuntimeError(f"The coordinator exited: {self.log[earlier:]}")
            return re.search(r"Listening on (\S+),", self.log[earlier:])

        self.address = wait_until(listening, "the coordinator to listen")[1]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Gracefully. Gives the exit code."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)
