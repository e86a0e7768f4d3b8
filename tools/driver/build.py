"""Configures and builds the presets of CMakePresets.json."""

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import architectures, cuda, rust
from .commands import HOUR_S, MINUTE_S, DevError, parallel_jobs, run, show
from .paths import BUILD, CACHE, ROOT
from .targets import BY_NAME, NATIVE, Target

_STAMP = "configured-with.json"


@dataclass(frozen=True)
class Options:
    folder: Path = BUILD
    preset: str = "release"
    architectures: frozenset[int] = field(default_factory=architectures.native)
    generator: str = "Ninja"
    fast: bool = False
    nvtx: bool = False
    cuda_root: Path | None = None
    nvtx_root: Path | None = None
    definitions: Sequence[str] = ()  # NAME=VALUE. They follow ours, so they win.
    jobs: int = field(default_factory=parallel_jobs)
    clean: bool = False
    dry_run: bool = False
    target: Target = NATIVE

    @property
    def kernels(self) -> bool:
        return bool(self.architectures)


def cmake_cache(folder: Path) -> dict[str, str]:
    """Empty if the folder is not configured."""
    file = folder / "CMakeCache.txt"
    text = file.read_text() if file.exists() else ""
    return dict(re.findall(r"^(\w+):\w+=(.*)$", text, re.MULTILINE))


def _read_stamp(folder: Path) -> dict[str, list[str]]:
    stamp = folder / _STAMP
    return dict(json.loads(stamp.read_text())) if stamp.exists() else {}


def configured_architectures(folder: Path) -> frozenset[int]:
    return architectures.parse(cmake_cache(folder).get("WARPLOOM_ARCHITECTURES") or "none")


def configured_target(folder: Path) -> Target:
    return BY_NAME.get(Path(cmake_cache(folder).get("CMAKE_TOOLCHAIN_FILE", "")).stem, NATIVE)


def _configure_command(options: Options) -> list[str]:
    install = not options.dry_run
    triple = options.target.triple
    values: dict[str, str | Path] = {
        "WARPLOOM_CACHE": CACHE,
        "WARPLOOM_CARGO": rust.ensure(triple) / "cargo"
        if install or rust.find(triple)
        else "cargo",
    }
    if triple:
        values["CMAKE_TOOLCHAIN_FILE"] = options.target.toolchain
    if options.kernels:
        values["WARPLOOM_CUDA"] = "ON"
        values["WARPLOOM_ARCHITECTURES"] = ";".join(map(str, sorted(options.architectures)))
        values["WARPLOOM_CUDA_ROOT"] = options.cuda_root or cuda.toolkit(install=install)
    if options.fast:
        values["WARPLOOM_FAST"] = "ON"
    if options.nvtx:
        values["WARPLOOM_NVTX"] = "ON"
        values["WARPLOOM_NVTX_ROOT"] = options.nvtx_root or cuda.nvtx(install=install)
    command = ["cmake", "-S", str(ROOT), "--preset", options.preset, "-B", str(options.folder)]
    command += ["-G", options.generator, "--log-level=WARNING"]
    command += [f"-D{name}={value}" for name, value in values.items()]
    return command + [f"-D{definition}" for definition in options.definitions]


def _check_is_ours(folder: Path) -> None:
    """--clean deletes the folder, so it may hold nothing of the user's."""
    ours = (
        folder == BUILD
        or (folder / _STAMP).exists()
        or cmake_cache(folder).get("CMAKE_PROJECT_NAME") == "warploom"
    )
    if ROOT.is_relative_to(folder) or (not ours and folder.exists() and any(folder.iterdir())):
        raise DevError(f"{folder} holds other files; give --build-dir a new or empty folder")


def configure(options: Options) -> None:
    """Runs CMake if an option has changed."""
    folder = options.folder
    _check_is_ours(folder)
    command = _configure_command(options)
    inputs = [*command, (ROOT / "CMakePresets.json").read_text()]
    if options.target.triple:
        inputs.append(options.target.toolchain.read_text())
    current = not options.clean and cmake_cache(folder) and _read_stamp(folder).get("inputs")
    if options.dry_run:
        if options.clean:
            print(show(["rm", "-rf", folder]))
        if current != inputs:
            print(show(command))
        return

    if options.clean and folder.exists():
        shutil.rmtree(folder)
    if current != inputs:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _STAMP).write_text("{}")
        # CMake's cache would keep dropped options, and refuses another generator or checkout.
        (folder / "CMakeCache.txt").unlink(missing_ok=True)
        run(command, 5 * MINUTE_S)
        (folder / _STAMP).write_text(json.dumps({"inputs": inputs}))


def compile_targets(options: Options, targets: Sequence[str]) -> None:
    command = ["cmake", "--build", str(options.folder), "-j", str(options.jobs), "--target"]
    if options.dry_run:
        print(show([*command, *targets]))
    else:
        run([*command, *targets], 2 * HOUR_S)


def make(options: Options, *targets: str) -> Path:
    """Returns the build folder."""
    configure(options)
    compile_targets(options, targets)
    return options.folder


def release(*targets: str, kernels: bool = False) -> Path:
    """A machine with a GPU always gets the kernels."""
    wanted = architectures.native() | (architectures.TESTED if kernels else frozenset())
    return make(Options(architectures=wanted), *targets)


def instrumented(preset: str, *targets: str) -> Path:
    """For sanitizers and fuzzers, so without kernels."""
    return make(Options(BUILD / preset, preset, frozenset()), *targets)
