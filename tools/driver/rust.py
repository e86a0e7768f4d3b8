"""Finds a Rust that is new enough for the bridge, or the packages that have one."""

import os
import re
import shutil
from pathlib import Path

from . import apt
from .commands import HOUR_S, DevError, capture, output_of, run
from .paths import BRIDGE

Version = tuple[int, int]


def _version(text: str, after: str) -> Version:
    match = re.search(rf"^{after}(\d+)\.(\d+)", text, re.MULTILINE)
    return (int(match[1]), int(match[2])) if match else (0, 0)


def _needed() -> Version:
    return _version((BRIDGE / "Cargo.toml").read_text(), 'rust-version = "')


def _builds_for(rustc: Path, triple: str) -> bool:
    """With that platform's standard library, or the sources from which Cargo compiles one."""
    root = Path(output_of([rustc, "--print=sysroot"]).strip(), "lib/rustlib")
    return (root / triple / "lib").exists() or (root / "src/rust/library").exists()


def find(triple: str | None = None) -> Path | None:
    """`triple` is another platform that it must build for."""
    on_path = [Path(cargo).parent] if (cargo := shutil.which("cargo")) else []
    versioned = sorted(Path("/usr/lib").glob("rust-*/bin"))
    for folder in [*on_path, Path.home() / ".cargo/bin", Path("/usr/bin"), *versioned]:
        version = _version(capture([folder / "rustc", "--version"]).stdout, "rustc ")
        usable = version >= _needed() and (folder / "cargo").exists()
        if usable and (triple is None or _builds_for(folder / "rustc", triple)):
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


def missing_packages(triple: str | None) -> list[str]:
    if not apt.available() or find(triple):
        return []
    tools = _packages()
    sources = [f"rust{compiler.removeprefix('rustc')}-src" for compiler in tools[:1] if triple]
    return apt.missing([*tools, *sources])


def ensure(triple: str | None = None) -> Path:
    """Returns the folder of cargo and rustc. This platform's also become the ones on PATH."""
    folder = find(triple)
    if folder is None:
        version = "{}.{}".format(*_needed())
        remedy = f"run `rustup target add {triple}`" if triple else "install Rust with rustup"
        raise DevError(
            f"Rust {version} or newer is needed, and no package that apt knows has it. Run "
            f"`sudo apt-get update` and try again, or {remedy}"
        )
    if triple is None and shutil.which("rustc") != str(folder / "rustc"):
        os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    return folder


def ensure_linters() -> Path:
    folder = ensure()
    if any(capture([folder / tool, "-V"]).returncode for tool in ("rustfmt", "clippy-driver")):
        if (folder / "rustup").exists():
            run([folder / "rustup", "component", "add", "clippy", "rustfmt"], HOUR_S)
        elif apt.available():
            apt.ensure(_packages())
    return folder
