import os
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.waiting import wait_until

AMENDS = Path(sys.executable).with_name("amends")


class Demo:
    """`amends demo` as a process, with the folder for its working and temporary directory."""

    def __init__(self, folder, *arguments, env=None, program=AMENDS):
        self.folder = folder
        self._command = [program, "demo", *arguments]
        self._mark = uuid.uuid4().hex
        self._output = folder / "output.txt"
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("OTEL_", "PYTHONPATH"))
        }
        self._env = {**inherited, "TMPDIR": str(folder), "COLUMNS": "100", **(env or {})}

    def __enter__(self):
        with open(self._output, "wb") as output:
            self.process = subprocess.Popen(
                self._command,
                cwd=self.folder,
                env={**self._env, "DEMO_UNDER_TEST": self._mark},
                stdout=output,
                stderr=output,
            )
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._output.read_text()

    def wait(self):
        return self.process.wait(170)

    def wait_for(self, condition, what):
        def holds():
            assert self.process.poll() is None, self.output
            return condition()

        return wait_until(holds, what, timeout=170)

    def processes(self):
        """All that descend from this run, orphans too: they inherit its environment."""
        found = []
        for process in psutil.process_iter(["cmdline"]):
            command = " ".join(process.info["cmdline"] or ())
            with suppress(psutil.Error):
                is_ours = "amends" in command or "killpg" in command
                if is_ours and self._mark in process.environ().values():
                    found.append(process)
        return found


def scenes_of(output):
    """Each numbered scene's lines, by its number, with runs of spaces collapsed."""
    paragraphs = [[" ".join(line.split()) for line in p.splitlines()] for p in output.split("\n\n")]
    return {int(lines[0][0]): lines for lines in paragraphs if lines and lines[0][:1].isdigit()}
