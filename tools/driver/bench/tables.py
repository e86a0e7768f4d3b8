"""Rewrites what stands between `<!-- bench NAME -->` and `<!-- end -->` in a Markdown page."""

import re
import textwrap
from collections.abc import Mapping

from ..commands import DevError
from .figures import HEADLINES, TABLES, Table
from .results import Result, number

_BULLET = textwrap.TextWrapper(
    100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
)


def _markdown(table: Table, results: Mapping[str, Result]) -> str:
    rows = []
    hardware = set()
    for figure in table.figures:
        if result := results.get(figure.name):
            hardware.add(result.hardware)
            ratio = f"{result.ratio:.2f}" if result.baseline else ""
            rows.append(
                {
                    table.heading: figure.label,
                    "Warploom": number(result.ours),
                    "Baseline": number(result.baseline),
                    "Baseline is": result.baseline_label,
                    "Ratio": "" if table.lower_is_better else ratio,
                    "Requests": f"{result.requests:,}" if result.requests else "",
                    "Experts": f"{result.experts:.1f}" if result.experts else "",
                    "Hardware": result.hardware,
                }
            )
    if not rows:
        return "Not measured yet.\n"
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    note = ""
    if len(hardware) == 1:
        columns.remove("Hardware")
        note = f"\nMeasured on {hardware.pop()}.\n"
    lines = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    lines += [f"| {' | '.join(row[column] for column in columns)} |" for row in rows]
    return "\n".join(lines) + "\n" + note


def _replace(page: str, name: str, text: str) -> str:
    mark = f"<!-- bench {name} -->"
    found = re.search(rf"{re.escape(mark)}((?:(?!<!--).)*)<!-- end -->", page, re.DOTALL)
    if not found:
        raise DevError(f"a table has no place; add the lines {mark} and <!-- end --> to its page")
    return f"{page[: found.start(1)]}\n{text}{page[found.end(1) :]}"


def rewrite(page: str, results: Mapping[str, Result]) -> str:
    for table in TABLES:
        page = _replace(page, table.name, _markdown(table, results))
    return page


def rewrite_headlines(readme: str, results: Mapping[str, Result]) -> str:
    text = ""
    for name, sentence in HEADLINES.items():
        if result := results.get(name):
            filled = sentence.format(ours=number(result.ours), baseline=number(result.baseline))
            text += _BULLET.fill(filled) + "\n"
    return _replace(readme, "headlines", text)
