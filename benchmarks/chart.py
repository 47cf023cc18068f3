"""A bar chart as SVG, one panel for each workload."""

from collections.abc import Sequence
from html import escape

from benchmarks.report import UNITS, number
from benchmarks.results import Result

_WIDTH = 760
_MARGIN = 16
_BARS_LEFT = 250
_BARS_WIDTH = 440
_LINE = 24


def draw(results: Sequence[Result]) -> str:
    parts = []
    y = 0
    for result in results:
        y += _LINE + 8
        better = "more" if result.metric == "per_second" else "less"
        parts.append(_text(_MARGIN, y, result.title, 'font-weight="bold"'))
        y += _LINE - 6
        parts.append(
            _text(_MARGIN, y, f"{UNITS[result.metric]}; {better} is better", 'fill="#555"')
        )
        longest = max(max(row.values(result.metric)) for row in result.rows)
        for row in result.rows:
            y += _LINE
            values = row.values(result.metric)
            low, median, high = (
                _BARS_WIDTH * value / longest
                for value in (min(values), row.median(result.metric), max(values))
            )
            colour = "#2563eb" if row.label.startswith("Amends") else "#9ca3af"
            parts += [
                _text(_BARS_LEFT - 8, y, row.label, 'text-anchor="end"'),
                f'<rect x="{_BARS_LEFT}" y="{y - 13}" width="{median:.1f}" height="17" '
                f'fill="{colour}"/>',
                f'<path d="M{_BARS_LEFT + low:.1f} {y - 4.5}H{_BARS_LEFT + high:.1f}" '
                'stroke="#111" stroke-width="1.5"/>',
                _text(_BARS_LEFT + high + 6, y, number(row.median(result.metric))),
            ]
    y += _LINE + 8
    legend = "Bars are medians. Lines run from the lowest round to the highest."
    parts.append(_text(_MARGIN, y, legend, 'fill="#555"'))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + _MARGIN}" '
            f'width="{_WIDTH}" font-family="sans-serif" font-size="13" role="img">',
            "<title>Amends and its peers</title>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(content)}</text>'
