"""Every test that this machine can run."""

from collections.abc import Sequence
from pathlib import Path

from . import build, python_env, tally
from .commands import MINUTE_S
from .tally import Tally

_TIMEOUT_S = 30 * MINUTE_S


def _ctest(folder: Path) -> Tally:
    command = ["ctest", "--test-dir", str(folder), "--output-on-failure", "--no-tests=error"]
    return tally.googletest(command, _TIMEOUT_S)


def _pytest(folder: Path, selection: Sequence[str]) -> Tally:
    program = f"--warploom={folder / 'bin/warploom'}"
    return tally.pytest(python_env.ensure() / "python", [*selection, program], _TIMEOUT_S)


def run(python_files: Sequence[str], *, sanitize: bool) -> Tally:
    """Runs only `python_files`, if there are any."""
    if python_files:
        folder = build.sanitized("warploom") if sanitize else build.release("warploom")
        return _pytest(folder, python_files)
    if sanitize:
        folder = build.sanitized("tests/all", "warploom")
        return _ctest(folder) + _pytest(folder, ["tests/python", "-m", "sanitize"])
    folder = build.release("all")
    return _ctest(folder) + _pytest(folder, ["tests/python"])
