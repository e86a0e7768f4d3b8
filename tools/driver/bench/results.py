"""Files of results: JSON Lines, at most one for each figure, in the tables' order."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..commands import DevError
from .figures import FIGURES


@dataclass(frozen=True)
class Result:
    figure: str
    ours: float
    baseline: float | None
    baseline_name: str
    baseline_published: bool  # Otherwise it was measured in the same run.
    hardware: str
    command: str
    requests: int | None = None
    experts: float | None = None  # That a layer gives rows to in a step.

    @property
    def ratio(self) -> float:
        return self.ours / self.baseline if self.baseline else math.nan

    @property
    def baseline_label(self) -> str:
        return self.baseline_name + (" (published)" if self.baseline_published else "")


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 10 else f"{value:.2f}"


def _parse(line: str) -> Result:
    result = Result(**json.loads(line))
    figures = {figure.name: figure for figure in FIGURES}
    if result.figure not in figures:
        raise ValueError(f"there is no figure {result.figure}")
    beside = [result.baseline] if figures[result.figure].baseline else []
    if not all(value is not None and 0 < value < math.inf for value in (result.ours, *beside)):
        raise ValueError("ours and baseline must be above 0")
    return result


def read(file: Path) -> dict[str, Result]:
    """By figure. Of two lines for one figure the later counts, so files can be concatenated."""
    results = {}
    for index, line in enumerate(file.read_text(encoding="utf-8-sig").splitlines(), 1):
        if not line.strip():
            continue
        try:
            result = _parse(line)
        except (TypeError, ValueError) as error:
            raise DevError(
                f"line {index} of {file} is not a result ({error}); mend or delete it"
            ) from error
        results[result.figure] = result
    return results


def merge(file: Path, news: Mapping[str, Result]) -> None:
    """Replaces these figures in `file`, which is made if need be, and keeps the others."""
    results = {**(read(file) if file.exists() else {}), **news}
    ordered = (results[figure.name] for figure in FIGURES if figure.name in results)
    text = "".join(json.dumps(dataclasses.asdict(result)) + "\n" for result in ordered)
    file.write_text(text, encoding="utf-8")
