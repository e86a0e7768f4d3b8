"""Finds a Rust that is new enough for the bridge, or the packages that have one."""

import os
import re
import shutil
from pathlib import Path

from . import apt
from .commands import HOUR_S, DevError, capture, run
from .paths import BRIDGE

Version = tuple[int, int]


def _version(text: str, after: str) -> Version:
    match = re.search(rf"^{after}(\d+)\.(\d+)", text, re.MULTILINE)
    return (int(match[1]), int(match[2])) if match else (0, 0)


def _needed() -> Version:
    return _version((BRIDGE / "Cargo.toml").read_text(), 'rust-version = "')


def find() -> Path | None:
    on_path = [Path(cargo).parent] if (cargo := shutil.which("cargo")) else []
    versioned = sorted(Path("/usr/lib").glob("rust-*/bin"))
    for folder in [*on_path, Path.home() / ".cargo/bin", Path("/usr/bin"), *versioned]:
        version = _version(capture([folder / "rustc", "--version"]).stdout, "rustc ")
        if version >= _needed() and (folder / "cargo").exists():
            return folder
    return None


def _packages() -> list[str]:
    """Debian 12 has a newer Rust as rustc-web, and Ubuntu as rustc-1.89 and the like."""
    apt.update_lists()
    search = capture(["apt-cache", "search", "--names-only", r"^rustc(-web|-1\.[0-9]+)?$"])
    for package in sorted(line.split()[0] for line in search.stdout.splitlines()):
        details = capture(["apt-cache", "show", "--no-all-versions", package]).stdout
        if _version(details, "Version: ") >= _needed():
            suffix = package.removeprefix("rustc")
            return [package, f"cargo{suffix}", f"rustfmt{suffix}", f"rust{suffix}-clippy"]
    return []


def missing_packages(*, cross: bool) -> list[str]:
    """For another platform, a Rust from apt compiles its standard library from the sources."""
    folder = find()
    if not apt.available() or (folder and (not cross or (folder / "rustup").exists())):
        return []
    tools = _packages()
    sources = [f"rust{compiler.removeprefix('rustc')}-src" for compiler in tools[:1] if cross]
    return apt.missing([*tools, *sources])


def ensure() -> Path:
    """Returns the folder of cargo and rustc, which it also makes the ones on PATH."""
    folder = find()
    if folder is None:
        raise DevError(
            "Rust {}.{} or newer is needed, and no package that apt knows has it. Run "
            "`sudo apt-get update` and try again, or install Rust with rustup".format(*_needed())
        )
    if shutil.which("rustc") != str(folder / "rustc"):
        os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    return folder


def ensure_target(triple: str) -> None:
    rustup = ensure() / "rustup"
    if rustup.exists() and triple not in capture([rustup, "target", "list", "--installed"]).stdout:
        run([rustup, "target", "add", triple], HOUR_S)


def ensure_linters() -> Path:
    folder = ensure()
    if any(capture([folder / tool, "-V"]).returncode for tool in ("rustfmt", "clippy-driver")):
        if (folder / "rustup").exists():
            run([folder / "rustup", "component", "add", "clippy", "rustfmt"], HOUR_S)
        elif apt.available():
            apt.ensure(_packages())
    return folder
