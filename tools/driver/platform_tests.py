"""The slow tests of the bundles for Windows, Arm64 and old x86 processors, under emulation."""

import shutil
from collections.abc import Sequence

from . import architectures, arm_tests, build, emulators, packages, python_env, tally, targets
from .commands import HOUR_S, MINUTE_S
from .paths import ROOT
from .tally import Tally

DIST = ROOT / "dist/platforms"


def _cpp_tests(options: build.Options) -> Tally:
    """What `./dev test` cannot see: another system's calls, and another compiler's kernels."""
    target, programs = options.target, options.folder / "bin"
    cases = tally.ctest(options.folder, "shares_no_code", MINUTE_S)
    if target.triple:
        build.compile_targets(options, ["base_test"])
        name, drive = ("base_test.exe", "Z:") if target == targets.WINDOWS else ("base_test", "")
        command = [*emulators.launcher(target), str(programs / name)]
        cases += tally.googletest(command, 10 * MINUTE_S, drive=drive)
    if target == targets.ARM64:
        build.compile_targets(options, ["backend_test"])
        cases += arm_tests.run(programs / "backend_test")
    return cases


def run(python_files: Sequence[str]) -> Tally:
    """Runs only `python_files`, if there are any."""
    shutil.rmtree(DIST, ignore_errors=True)
    builds = [
        build.Options(target.folder, architectures=architectures.ALL, target=target)
        for target in targets.ALL
    ]
    for options in builds:
        build.configure(options)
        packages.make(options, ["bundle"], DIST)
    python = python_env.ensure() / "python"
    cases = tally.pytest(python, ["-rP", *(python_files or ["tests/python/platforms"])], HOUR_S)
    return cases if python_files else sum(map(_cpp_tests, builds), cases)
