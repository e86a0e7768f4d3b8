"""Every test that this machine can run."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import build, python_env, tally
from .commands import MINUTE_S, capture, parallel_jobs
from .paths import ROOT
from .tally import Tally

_TIMEOUT_S = 30 * MINUTE_S
_WORKERS = ("-n2", "--dist=loadgroup")  # tests/python/conftest.py makes the groups.
_THREADED = ("base", "engine", "capi", "transfer")  # The GoogleTests that start threads.
_TSAN_ENV = {
    "TSAN_OPTIONS": f'suppressions="{ROOT}/tests/tsan.supp"',
    "UCX_MEM_EVENTS": "no",  # Its hook of madvise would run after TSan has forgotten the thread.
}


def _ctest(folder: Path, programs: Sequence[str], *, sanitize: bool) -> Tally:
    """All programs, if none is named."""
    # The long prompts would take a sanitizer minutes; the kernels' own tests have long inputs too.
    cases = os.environ.get("GTEST_FILTER") or ("-*cpu_long*" if sanitize else "*")
    command = ["ctest", "--test-dir", str(folder), "--output-on-failure", "--no-tests=error"]
    command += ["-R", f"^({'|'.join(programs)})$"] if programs else []
    return tally.googletest(
        ["env", f"GTEST_FILTER={cases}", *command, f"-j{parallel_jobs()}"], _TIMEOUT_S
    )


def _pytest(folder: Path, selection: Sequence[str]) -> Tally:
    program = f"--warploom={folder / 'bin/warploom'}"
    return tally.pytest(python_env.ensure() / "python", [*selection, program], _TIMEOUT_S)


def _prepare_python() -> None:
    """A model that cannot be fetched is left for the tests that need it to report."""
    capture([python_env.ensure() / "python", "tests/python/harness/models.py"], _TIMEOUT_S)


def run(python_files: Sequence[str], preset: str, *, kernels: bool) -> Tally:
    """Runs only `python_files`, if there are any."""
    sanitize, threads = preset != "release", preset == "sanitize-threads"
    with ThreadPoolExecutor(1) as pool:  # The network works while the compiler does.
        prepared = pool.submit(python_env.ensure if python_files else _prepare_python)
        if sanitize:
            tests = [f"{name}_test" for name in _THREADED] if threads else ["tests/all"]
            folder = build.instrumented(preset, "warploom", *([] if python_files else tests))
        else:
            targets = (
                ["warploom", "warploom_shared", "backend_test", "draft_probe"]
                if python_files
                else ["all"]
            )
            folder = build.release(*targets, kernels=kernels)
        prepared.result()
    if threads:
        os.environ.update(_TSAN_ENV)
    if python_files:
        return _pytest(folder, python_files)
    selection = ["tests/python", *_WORKERS, *(["-m", "sanitize"] if sanitize else [])]
    if threads:  # Downloads run on Rust's threads, whose locks TSan cannot see.
        selection.append("--ignore=tests/python/test_hub.py")
    return _ctest(folder, _THREADED if threads else (), sanitize=sanitize) + _pytest(
        folder, selection
    )
