"""The results as Markdown."""

from collections.abc import Iterable, Sequence

from benchmarks.results import Metric, Result, Results, Row, Target

UNITS: dict[Metric, str] = {
    "per_second": "sagas a second",
    "p50_ms": "median latency, ms",
    "p99_ms": "p99 latency, ms",
    "total_cpu_us": "CPU a saga, µs",
    "seconds": "seconds",
}
_HEADINGS = {
    "peers": "Against the peers",
    "self": "Against itself",
    "wide": "Other ways to use it",
    "soak": "Under long load",
}
# Above this, something else was using the machine.
_QUIET_CORES = 0.25


def render(results: Results, names: Sequence[str]) -> str:
    chosen = {name: results.workloads[name] for name in names}
    blocks = []
    if targets := [(name, t) for name, result in chosen.items() for t in result.targets]:
        lines = [[f"`{name}`", *_verdict(target)] for name, target in targets]
        blocks += ["## Targets", _table(["workload", "what", "measured", "target", "holds"], lines)]
    for group, heading in _HEADINGS.items():
        if members := {name: r for name, r in chosen.items() if r.group == group}:
            blocks += [f"## {heading}", *(_together if group == "wide" else _apart)(members)]
    for name, result in chosen.items():
        blocks += _profile(name, result)
    origin = {
        "Commands": ", ".join(sorted({f"`{result.command}`" for result in chosen.values()})),
        "Commits": ", ".join(sorted({result.commit for result in chosen.values()})),
    }
    blocks += ["## Environment", _table(["", ""], (results.environment | origin).items())]
    return "\n\n".join(blocks)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _apart(results: dict[str, Result]) -> list[str]:
    blocks = []
    for name, result in results.items():
        blocks.append(f"### {result.title} (`{name}`)")
        if result.rows:
            blocks.append(_rows([(row.label, row, result.metric) for row in result.rows]))
        blocks += _remarks(name, result)
    return blocks


def _together(results: dict[str, Result]) -> list[str]:
    rows = [
        (f"`{name}`: {row.label}", row, result.metric)
        for name, result in results.items()
        for row in result.rows
    ]
    return [_rows(rows), *(line for item in results.items() for line in _remarks(*item))]


def _rows(rows: Sequence[tuple[str, Row, Metric]]) -> str:
    """The figure that a row is judged by comes with its lowest and highest round."""
    metrics: list[Metric] = ["per_second", "p50_ms", "p99_ms", "total_cpu_us"]
    if any(judged == "seconds" for _, _, judged in rows):
        metrics.append("seconds")

    def cell(row: Row, metric: Metric, judged: Metric) -> str:
        values = row.values(metric)
        if not values or (metric == "seconds" and judged != "seconds"):
            return ""
        text = number(row.median(metric))
        if metric == judged and len(values) > 1:
            return f"**{text}** ({number(min(values))} to {number(max(values))})"
        return f"**{text}**" if metric == judged else text

    return _table(
        ["row", "settings", *(UNITS[metric] for metric in metrics), "CPU by process, µs"],
        [
            [
                label,
                row.settings,
                *(cell(row, metric, judged) for metric in metrics),
                ", ".join(f"{name} {number(used)}" for name, used in row.cpu_us().items() if used),
            ]
            for label, row, judged in rows
        ],
    )


def _remarks(name: str, result: Result) -> list[str]:
    remarks = list(result.notes)
    if result.error:
        remarks.append(f"**`{name}` failed.** {result.error.splitlines()[0]}")
    busy = max((row.other_cores() for row in result.rows), default=0)
    if busy > _QUIET_CORES:
        remarks.append(f"**`{name}` was disturbed:** other work kept {busy:.1f} cores busy.")
    return remarks


def _profile(name: str, result: Result) -> list[str]:
    blocks = []
    for by in ("package", "function"):
        shares = [share for share in result.profile if share.by == by]
        if lines := [[share.process, share.place, number(share.cpu_us)] for share in shares]:
            blocks.append(_table(["process", by, UNITS["total_cpu_us"]], lines))
    return [f"## Where the CPU time goes in `{name}`", *blocks] if blocks else []


def _verdict(target: Target) -> list[str]:
    return [
        target.what,
        f"{number(target.value)}{target.unit}",
        f"{target.must_be} {target.bound:g}{target.unit}",
        "yes" if target.holds else "**no**",
    ]


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |"
        for line in [header, ["---"] * len(header), *lines]
    )
