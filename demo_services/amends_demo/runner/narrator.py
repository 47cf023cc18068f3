"""Everything that the demo prints."""

from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.text import Text

from amends import Transaction
from amends.client import EventKind, Mode
from amends_demo.books import Check

_COLOURS = {
    EventKind.DONE: "green",
    EventKind.CONFIRMED: "green",
    EventKind.COMMITTED: "bold green",
    EventKind.FAILED: "red",
    EventKind.DEADLINE_PASSED: "red",
    EventKind.COMPENSATED: "yellow",
    EventKind.ABORTED: "bold yellow",
}
_TCC_WORDS = {EventKind.DONE: "held", EventKind.COMPENSATED: "cancelled"}


class Narrator:
    def __init__(self, trace_url: str | None) -> None:
        # With soft wrapping, a long command or link can still be copied whole.
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._trace_url = trace_url

    def heading(self, text: str) -> None:
        self._console.print()
        self._console.print(text, style="bold")

    def say(self, text: str, style: str = "") -> None:
        self._line((text, style))

    def history(self, transaction: Transaction) -> None:
        words = _TCC_WORDS if transaction.mode is Mode.TCC else {}
        for event in transaction.history:
            word = words.get(event.kind, event.kind.replace("_", " "))
            self._line(
                (f"  {word:16}", _COLOURS.get(event.kind, "")),
                f" {event.step or transaction.id:18} ",
                (event.detail, "dim"),
            )
        if self._trace_url and transaction.trace_id:
            link = self._trace_url.replace("{trace_id}", transaction.trace_id)
            self._line("Trace: ", (link, "cyan"))

    def change(self, before: Mapping[str, str], after: Mapping[str, str]) -> None:
        changes = (
            f"{name} still {old}" if after[name] == old else f"{name} {old} -> {after[name]}"
            for name, old in before.items()
        )
        self.say(", ".join(changes), "bold")

    def audit(self, checks: Sequence[Check]) -> None:
        width = max(len(check.claim) for check in checks)
        for check in checks:
            self._line(
                ("ok   ", "green") if check.holds else ("WRONG", "bold red"),
                f" {check.claim:{width}} {check.found!s:>10}",
                "" if check.holds else f"  expected {check.expected}",
            )

    def _line(self, *parts: str | tuple[str, str]) -> None:
        line = Text.assemble("   ", *parts)
        line.rstrip()
        self._console.print(line)
