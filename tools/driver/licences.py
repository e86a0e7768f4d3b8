"""Collects the licences of everything that is compiled into the program and the library."""

import json
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from . import rust
from .commands import HOUR_S, DevError, capture, output_of
from .paths import BRIDGE
from .targets import WINDOWS, Target

_FILE_NAME = re.compile(r"(un)?licen[cs]e|copying|copyright|notice|eula", re.IGNORECASE)
_HEADERS = {
    "boost": "boost/version.hpp",
    "cli11": "CLI/CLI.hpp",
    "fmt": "fmt/format.h",
    "nlohmann-json": "nlohmann/json.hpp",
    "spdlog": "spdlog/spdlog.h",
}
# On Windows, the compiler's runtimes are inside too.
_MINGW = {
    "mingw-w64": "/usr/x86_64-w64-mingw32/lib/libwinpthread.a",
    "gcc": "/usr/bin/x86_64-w64-mingw32-g++-posix",
}


def files_in(folder: Path) -> list[Path]:
    """At any depth, as some crates hold C libraries under licences of their own."""
    files = (file for file in folder.rglob("*") if _FILE_NAME.match(file.name))
    return sorted(file for file in files if file.is_file() and file.suffix not in (".rs", ".py"))


def copy(files: Iterable[Path], base: Path, destination: Path) -> None:
    for file in files:
        target = destination / file.relative_to(base)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)


def _linked_crates(target: Target) -> list[dict[str, Any]]:
    tools = rust.ensure()
    host = output_of([tools / "rustc", "-vV"]).partition("host: ")[2].split()[0]
    triple = target.triple or host
    command = ["metadata", "--locked", "--format-version=1", f"--filter-platform={triple}"]
    metadata = json.loads(output_of([tools / "cargo", *command], HOUR_S, cwd=BRIDGE))
    command = [
        "tree",
        "--locked",
        "--edges=normal,no-proc-macro",
        "--prefix=none",
        f"--target={triple}",
    ]
    tree = output_of([tools / "cargo", *command], HOUR_S, cwd=BRIDGE)
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    return [
        crate
        for crate in metadata["packages"]
        if crate["source"] and (crate["name"], f"v{crate['version']}") in linked
    ]


def _crates(target: Target, destination: Path) -> None:
    """Some crates publish no licence file, so the index gives each one's terms and authors."""
    index = []
    for crate in _linked_crates(target):
        source = Path(crate["manifest_path"]).parent
        copy(files_in(source), source, destination / f"{crate['name']}-{crate['version']}")
        keys = ("name", "version", "license", "authors", "repository")
        index.append({key: crate[key] for key in keys})
    (destination / "index.json").write_text(json.dumps(index, indent=2) + "\n")


def _debian(installed: Path, destination: Path) -> bool:
    """The copyright file of the package that owns `installed`, and the texts that it refers to."""
    package = capture(["dpkg-query", "--search", installed]).stdout.partition(":")[0]
    file = Path("/usr/share/doc", package, "copyright")
    if not (package and file.exists()):
        return False
    copy([file], file.parent, destination)
    common = Path("/usr/share/common-licenses")
    names = set(re.findall(rf"{common}/([\w.-]*\w)", file.read_text(errors="replace")))
    copy((common / name for name in names if (common / name).exists()), common, destination)
    return True


def _rust_library(target: Target, destination: Path) -> bool:
    rustc = rust.ensure(target.triple) / "rustc"
    folder = Path(output_of([rustc, "--print=sysroot"]).strip(), "share/doc/rust")
    files = [*folder.glob("COPYRIGHT-library.html"), *folder.glob("licenses/*")]
    copy(files, folder, destination)
    return bool(files) or _debian(rustc.resolve(), destination)


def _nvidia(root: Path, wheel: str, destination: Path) -> bool:
    """`root` is a toolkit, or nvidia/cu13 among wheels."""
    files = [*root.glob("EULA.txt"), *root.parent.parent.glob(f"{wheel}-*/**/License.txt")]
    for file in files:
        copy([file], file.parent, destination)
    return bool(files)


def collect(target: Target, destination: Path, nvidia_roots: Mapping[str, Path]) -> None:
    """`nvidia_roots` gives, by the name of its wheel, where each of NVIDIA's parts came from."""
    _crates(target, destination / "crates")
    found = {"rust": _rust_library(target, destination / "rust")}
    for name, header in _HEADERS.items():
        found[name] = _debian(Path("/usr/include", header), destination / name)
    for name, file in _MINGW.items() if target == WINDOWS else ():
        found[name] = _debian(Path(file), destination / name)
    for wheel, root in nvidia_roots.items():
        found[wheel] = _nvidia(root, wheel, destination / wheel)
    if lacking := [name for name, present in found.items() if not present]:
        raise DevError(
            f"found no licence for {', '.join(lacking)}. Packages are made on Debian or Ubuntu, "
            "with the copyright files in /usr/share/doc"
        )
