"""Runs clang-tidy, except on files that have passed with the same inputs in any checkout."""

import functools
import hashlib
import json
import shlex
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .commands import MINUTE_S, capture, parallel_jobs, say


@dataclass(frozen=True)
class Unit:
    source: Path
    compiler: str
    flags: tuple[str, ...]


def read_units(database: Path, sources: Sequence[Path]) -> list[Unit]:
    """One unit for each way in which CMake's compile_commands.json compiles each source."""
    known = []
    for entry in json.loads(database.read_text()):
        compiler, *flags = shlex.split(entry["command"])
        known.append(Unit(Path(entry["file"]), compiler, tuple(flags[: flags.index("-o")])))
    units = []
    for source in sources:
        # A source that this configuration leaves out borrows a neighbour's flags.
        neighbour = next((unit for unit in known if unit.source.parent == source.parent), known[0])
        own = [unit for unit in known if unit.source == source]
        units += own or [Unit(source, neighbour.compiler, neighbour.flags)]
    return units


def check(clang_tidy: Path, units: Sequence[Unit], root: Path, passed: Path) -> bool:
    """`root` holds .clang-tidy. `passed` gets an empty file for each set of inputs that passes."""
    settings = capture([clang_tidy, "--version"]).stdout + (root / ".clang-tidy").read_text()
    passed.mkdir(parents=True, exist_ok=True)

    @functools.cache
    def digest(file: str) -> str:
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()

    def mark_of(unit: Unit) -> Path | None:
        rule = capture([unit.compiler, *unit.flags, "-M", unit.source])
        if rule.returncode:
            return None
        files = shlex.split(rule.stdout.replace("\\\n", " "))[1:]
        inputs = "\n".join([settings, *unit.flags, *files, *map(digest, files)])
        return passed / hashlib.sha256(inputs.replace(str(root), "").encode()).hexdigest()

    def check_one(unit: Unit) -> bool:
        mark = mark_of(unit)
        if mark and mark.exists():
            return True
        say(f"clang-tidy {unit.source.relative_to(root)}")
        result = capture([clang_tidy, "--quiet", unit.source, "--", *unit.flags], 10 * MINUTE_S)
        if result.returncode:
            print(result.stdout + result.stderr, file=sys.stderr)
        elif mark:
            mark.touch()
        return result.returncode == 0

    with ThreadPoolExecutor(parallel_jobs()) as pool:
        return all(list(pool.map(check_one, units)))
