"""Packs the Rust crate, and builds a project that depends on the package."""

import shutil
from pathlib import Path

from . import rust
from .commands import MINUTE_S, run
from .paths import BRIDGE, ROOT

_SOURCE = ROOT / "bindings/rust"
_TIMEOUT_S = 10 * MINUTE_S

_DEPENDENT = """\
[package]
name = "generate"
edition = "2024"

[dependencies]
warploom = {{ path = "../{crate}" }}

[workspace]
"""
# What the crate's documentation tells a dependent to do.
_DEPENDENT_BUILD = """\
fn main() {
    let folder = std::env::var("DEP_WARPLOOM_LIB_DIR").unwrap();
    println!("cargo::rustc-link-arg=-Wl,-rpath,$ORIGIN:{folder}");
}
"""


def _copy(source: Path, destination: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, destination, ignore=shutil.ignore_patterns("target", ".*"))
    else:
        shutil.copy(source, destination)


def pack(work: Path, dist: Path) -> Path:
    """Returns the .crate, which holds the engine's sources. It compiles nothing."""
    stage = work / "crate-stage"
    shutil.rmtree(stage, ignore_errors=True)
    _copy(_SOURCE, stage)
    _copy(ROOT / "LICENSE", stage)
    engine = stage / "engine"
    engine.mkdir()
    for name in (_SOURCE / "engine-files.txt").read_text().splitlines():
        _copy(ROOT / name, engine / name)
    # Cargo leaves out any folder that has a Cargo.toml. build.rs restores the name.
    for manifest in list((engine / BRIDGE.relative_to(ROOT)).rglob("Cargo.toml")):
        manifest.rename(manifest.with_name("Cargo.toml.packed"))

    flags = ["--quiet", "--locked", "--no-verify", "--no-metadata", "--allow-dirty"]
    command = [str(rust.ensure() / "cargo"), "package", *flags, "--target-dir", "target"]
    run(command, _TIMEOUT_S, cwd=stage)
    [archive] = (stage / "target/package").glob("*.crate")
    dist.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(archive, dist))


def unpack(archive: Path, work: Path) -> Path:
    """Returns the crate's folder."""
    work.mkdir(parents=True, exist_ok=True)
    run(["tar", "-xmf", archive, "-C", work], _TIMEOUT_S)
    return work / archive.stem


def build_example(archive: Path, sdk: Path, work: Path) -> Path:
    """Returns the crate's example as an outside project's program, which takes MODEL PROMPT."""
    crate = unpack(archive, work)
    project = work / "dependent"
    (project / "src").mkdir(parents=True, exist_ok=True)
    (project / "Cargo.toml").write_text(_DEPENDENT.format(crate=crate.name))
    (project / "build.rs").write_text(_DEPENDENT_BUILD)
    shutil.copy(crate / "examples/generate.rs", project / "src/main.rs")
    shutil.copy(crate / "Cargo.lock", project)
    cargo = ["env", f"WARPLOOM_SDK={sdk.absolute()}", str(rust.ensure() / "cargo")]
    run([*cargo, "build", "--quiet", "--target-dir", "target"], _TIMEOUT_S, cwd=project)
    return project / "target/debug/generate"
