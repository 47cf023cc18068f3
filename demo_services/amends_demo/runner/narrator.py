"""Everything that the demo prints."""

from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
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
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._trace_url = trace_url

    def heading(self, text: str) -> None:
        self._console.print()
        self._console.print(text, style="bold")

    def say(self, text: str, style: str = "") -> None:
        self._indented(Text(text, style))

    def verbatim(self, text: str) -> None:
        """A command or a link, which must not be wrapped."""
        self._console.print(f"   {text}", style="cyan", soft_wrap=True)

    def history(self, transaction: Transaction) -> None:
        words = _TCC_WORDS if transaction.mode is Mode.TCC else {}
        table = Table.grid(padding=(0, 2))
        table.add_column(min_width=11)
        for event in transaction.history:
            word = words.get(event.kind, event.kind.replace("_", " "))
            table.add_row(
                Text(word, _COLOURS.get(event.kind, "")),
                event.step or transaction.id,
                Text(event.detail, "dim"),
            )
        self._indented(table, 5)
        if self._trace_url and transaction.trace_id:
            self.verbatim(f"Trace: {self._trace_url.replace('{trace_id}', transaction.trace_id)}")

    def change(self, before: Mapping[str, str], after: Mapping[str, str]) -> None:
        self.say(
            ", ".join(
                f"{name} still {old}" if after[name] == old else f"{name} {old} -> {after[name]}"
                for name, old in before.items()
            ),
            "bold",
        )

    def audit(self, checks: Sequence[Check]) -> None:
        table = Table.grid(padding=(0, 2))
        for check in checks:
            verdict = Text("ok", "green") if check.holds else Text("WRONG", "bold red")
            doubt = "" if check.holds else f"expected {check.expected}"
            table.add_row(verdict, check.claim, Text(str(check.found), justify="right"), doubt)
        self._indented(table)

    def _indented(self, content: Text | Table, width: int = 3) -> None:
        self._console.print(Padding(content, (0, 0, 0, width), expand=False))
