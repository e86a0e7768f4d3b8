"""The slow tests of the bundles for Windows, Arm64 and old x86 processors, under emulation."""

import shutil
from collections.abc import Sequence

from . import architectures, build, emulators, packages, python_env, tally, targets
from .commands import HOUR_S, say
from .paths import ROOT
from .tally import Tally

DIST = ROOT / "dist/platforms"
_PROGRAMS = ("base", "backend")


def _googletests() -> Tally:
    cases = Tally()
    return cases


def run(python_files: Sequence[str]) -> Tally:
    """Runs only `python_files`, if there are any."""
    shutil.rmtree(DIST, ignore_errors=True)
    for target in targets.ALL:
        options = build.Options(target.folder, architectures=architectures.ALL, target=target)
        build.configure(options)
        packages.make(options, ["bundle"], DIST)
    python = python_env.ensure() / "python"
    cases = tally.pytest(python, ["-rP", *(python_files or ["tests/python/platforms"])], HOUR_S)
    return cases if python_files else cases + _googletests()
