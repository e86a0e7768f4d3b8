"""The README's chart, as SVG: for each figure, our bar above its baseline's."""

from collections.abc import Mapping
from html import escape

from .figures import TABLES
from .results import Result, number

_WIDTH = 820
_MARGIN = 20
_BARS_LEFT = 280
_LONGEST_BAR = 310
_BAR_HEIGHT = 13

# It brings its own background, as the page's theme need not be the one that the browser reports.
_STYLE = """
svg { font: 12px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif }
.page { fill: #ffffff } text { fill: #1f2328 } .note { fill: #59636e }
.title { font-size: 14px } .title, .value { font-weight: 600 }
.ours { fill: #2f81f7 } .measured { fill: #8c959f } .published { fill: none; stroke: #8c959f }
@media (prefers-color-scheme: dark) {
  .page { fill: #0d1117 } text { fill: #e6edf3 } .note { fill: #9198a1 }
}
"""
_LEGEND = {
    "ours": "Warploom",
    "measured": "Baseline, in the same run",
    "published": "Baseline, as its makers publish it",
}


def _text(x: float, y: float, kind: str, text: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{kind}">{escape(text)}</text>'


def _bar(x: float, y: float, width: float, kind: str, text: str, text_kind: str = "note") -> str:
    box = f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_BAR_HEIGHT}" class="{kind}"/>'
    return box + _text(x + width + 6, y + _BAR_HEIGHT - 2, text_kind, text)


def _pair(y: int, label: str, result: Result, baseline_width: float) -> list[str]:
    ratio = result.ratio
    ours = f"{number(result.ours)} ({ratio:.2f}×)"
    theirs = f"{number(result.baseline)} {result.baseline_label}"
    kind = "published" if result.baseline_published else "measured"
    return [
        _text(_MARGIN, y + _BAR_HEIGHT + 5, "label", label),
        _bar(_BARS_LEFT, y, ratio * baseline_width, "ours", ours, "value"),
        _bar(_BARS_LEFT, y + _BAR_HEIGHT + 2, baseline_width, kind, theirs),
    ]


def draw(results: Mapping[str, Result]) -> str:
    """Bars start at zero. Each pair is scaled so that a table's baselines are equally long."""
    y = _MARGIN
    parts = [
        _bar(x, y, _BAR_HEIGHT, kind, text)
        for x, (kind, text) in zip((_MARGIN, 130, 330), _LEGEND.items(), strict=True)
    ]
    y += _MARGIN
    for table in TABLES:
        rows = [(each.label, results[each.name]) for each in table.figures if each.name in results]
        if not (table.chart_title and rows):
            continue
        hardware = "; ".join(sorted({result.hardware for _, result in rows}))
        parts.append(_text(_MARGIN, y + 24, "title", table.chart_title))
        parts.append(_text(_MARGIN, y + 40, "note", hardware))
        y += 50
        largest = max(1, *(result.ratio for _, result in rows))
        for label, result in rows:
            parts += _pair(y, label, result, _LONGEST_BAR / largest)
            y += 2 * _BAR_HEIGHT + 12
    size = f'width="{_WIDTH}" height="{y + 10}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {_WIDTH} {y + 10}">',
        "<title>Warploom's speed beside its baselines</title>",
        f"<style>{_STYLE}</style>",
        f'<rect {size} rx="6" class="page"/>',
        *parts,
        "</svg>\n",
    ]
    return "\n".join(lines)
