"""Where a saga's CPU time goes, by py-spy's samples."""

import re
import shutil
import signal
import subprocess
import sysconfig
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.processes import BenchmarkError
from benchmarks.programs.load import Job
from benchmarks.results import Share
from benchmarks.systems.deployment import Deployment

Stack = tuple[str, ...]

_FUNCTIONS_KEPT = 15
_NATIVE = "threads with no Python, such as gRPC's"
_OURS = re.compile(r"/(?:sdk|coordinator)/(amends\w*/.*)\.py|/(benchmarks/.*)\.py")


def profile(deployment: Deployment, job: Job, roles: list[str], stem: Path) -> list[Share]:
    """Also writes each role's stacks, in microseconds a saga, for a flame graph."""
    with ExitStack() as cleanup:
        samplers = [
            _Sampler(role, process.pid, deployment.folder, cleanup)
            for role in roles
            for process in deployment.processes[role]
        ]
        run = deployment.run(job)
        stacks: dict[str, dict[Stack, float]] = {role: defaultdict(float) for role in roles}
        for sampler in samplers:
            for stack, seconds in sampler.finish().items():
                stacks[sampler.role][stack] += seconds / run.sagas * 1e6
    stem.parent.mkdir(parents=True, exist_ok=True)
    shares = []
    for role, costs in stacks.items():
        lines = [f"{';'.join(stack)} {cost:.2f}\n" for stack, cost in costs.items()]
        Path(f"{stem}-{role}.folded").write_text("".join(lines))
        shares += summarize(role, costs)
    return shares


def summarize(role: str, costs: dict[Stack, float]) -> list[Share]:
    """By the package that was running, and by the project's own function that had called it."""
    packages: dict[str, float] = defaultdict(float)
    functions: dict[str, float] = defaultdict(float)
    for stack, cost in costs.items():
        packages[_package(stack[-1])] += cost
        for frame in reversed(stack):
            if ours := _OURS.search(frame):
                functions[f"{ours[1] or ours[2]}.py: {frame.partition(' (')[0]}"] += cost
                break
    return [
        Share(process=role, by=by, place=place, cpu_us=round(cost, 1))
        for by, places in (("package", packages), ("function", functions))
        for place, cost in sorted(places.items(), key=lambda item: -item[1])[:_FUNCTIONS_KEPT]
    ]


def _package(frame: str) -> str:
    if frame == _NATIVE:
        return frame
    if library := re.search(r"site-packages/(\w+)", frame):
        return library[1]
    if ours := _OURS.search(frame):
        return (ours[1] or ours[2]).partition("/")[0]
    # Compiled code has no frames, so uvloop and grpc.aio show as the loop that runs them.
    return "event loop and grpc.aio" if "/asyncio/" in frame else "standard library"


class _Sampler:
    def __init__(self, role: str, pid: int, folder: Path, cleanup: ExitStack) -> None:
        program = shutil.which("py-spy", path=sysconfig.get_path("scripts"))
        if not program:
            raise BenchmarkError("--profile needs py-spy in this environment. Install it first.")
        self.role = role
        self._process = psutil.Process(pid)
        self._before = self._cpu_by_thread()
        self._output = folder / f"{pid}.samples"
        options = ["--format=raw", "--threads", "--full-filenames", "--nolineno", "--rate=97"]
        # Pausing it for each sample would double its CPU time.
        options.append("--nonblocking")
        self._spy = cleanup.enter_context(
            subprocess.Popen(
                [program, "record", f"--pid={pid}", f"--output={self._output}", *options],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        cleanup.callback(self._spy.kill)

    def finish(self) -> dict[Stack, float]:
        """CPU seconds by stack: each thread's own time, shared out as its samples fell."""
        after = self._cpu_by_thread()
        self._spy.send_signal(signal.SIGINT)
        complaint = self._spy.communicate()[1]
        if not self._output.exists():
            raise BenchmarkError(f"py-spy could not sample the {self.role}: {complaint}")
        samples: dict[int, Counter[Stack]] = defaultdict(Counter)
        for line in self._output.read_text().splitlines():
            if found := re.fullmatch(r"thread \((\d+)\)[^;]*;(.+) (\d+)", line):
                samples[int(found[1])][tuple(found[2].split(";"))] += int(found[3])
        costs: dict[Stack, float] = defaultdict(float)
        for thread, used in after.items():
            counts = samples[thread] or Counter({(_NATIVE,): 1})
            for stack, count in counts.items():
                costs[stack] += (used - self._before.get(thread, 0)) * count / counts.total()
        return costs

    def _cpu_by_thread(self) -> dict[int, float]:
        return {t.id: t.user_time + t.system_time for t in self._process.threads()}
