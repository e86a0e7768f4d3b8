"""Says what this machine has, what it lacks, and how to mend that. Changes nothing."""

import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

from . import apt, architectures, cuda, python_env, rust
from .commands import Command, capture, parallel_jobs, show
from .paths import CACHE


@dataclass(frozen=True)
class Finding:
    name: str
    found: str  # Empty if it is missing.
    remedy: str = ""
    needed: bool = True  # For a build without kernels.


def _version(command: Command) -> str:
    result = capture([*command, "--version"])
    return "" if result.returncode else result.stdout.partition("\n")[0]


def _install(*packages: str) -> str:
    if not apt.available():
        return f"install what Debian calls {', '.join(packages)}"
    return show(["sudo", "apt-get", "install", *packages])


def _build_tools() -> Iterator[Finding]:
    yield Finding("C++ compiler", _version(["c++"]), _install("g++"))
    yield Finding("CMake", _version(["cmake"]), _install("cmake"))
    yield Finding("Ninja", _version(["ninja"]), _install("ninja-build"))
    yield Finding("ccache", _version(["ccache"]), _install("ccache"), needed=False)
    if apt.available():
        lacking = apt.missing([name for name in apt.BUILD_PACKAGES if name.endswith("-dev")])
        yield Finding("C++ libraries", "" if lacking else "all", _install(*lacking))
    folder = rust.find()
    yield Finding("Rust", _version([folder / "rustc"]) if folder else "", "./dev build")


def _extras() -> Iterator[Finding]:
    toolkit = cuda.toolkit(install=False)
    found = str(toolkit) if toolkit.exists() else ""
    yield Finding("nvcc, for GPU kernels", found, "./dev build --cuda", needed=False)
    found = ", ".join(architectures.names(architectures.native()))
    remedy = "install NVIDIA's driver 580 or newer, or run on the CPU"
    yield Finding("GPU", found, remedy, needed=False)
    lacking = python_env.missing_packages()
    found = "" if lacking else "installed"
    yield Finding("python3-venv, python3-dev", found, _install(*lacking), needed=False)
    found = "installed" if python_env.is_current() else ""
    yield Finding("Python packages, for tests", found, "./dev test", needed=False)
    found = shutil.which("chromium") or ""
    yield Finding("Chromium, for tests", found, _install("chromium"), needed=False)


def report() -> int:
    """Returns 1 if something that every build needs is missing."""
    print(f"{platform.platform()}, {parallel_jobs()} jobs, cache in {CACHE}")
    findings = [*_build_tools(), *_extras()]
    for finding in findings:
        state = "found" if finding.found else "MISSING" if finding.needed else "absent"
        print(f"{state:8}{finding.name:28}{finding.found or f'mend with: {finding.remedy}'}")
    return int(any(finding.needed and not finding.found for finding in findings))
