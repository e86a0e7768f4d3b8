"""Configures and builds the presets of CMakePresets.json."""

from pathlib import Path

from . import cuda, rust
from .commands import HOUR_S, MINUTE_S, parallel_jobs, run, show
from .paths import BUILD, CACHE, ROOT


def configure(preset: str, folder: Path, *, kernels: bool) -> None:
    """Runs CMake if an option has changed."""
    options = {
        "WARPLOOM_CACHE": CACHE,
        "WARPLOOM_CARGO": rust.ensure() / "cargo",
        "WARPLOOM_CUDA": "ON" if kernels else "OFF",
        "WARPLOOM_CUDA_ROOT": cuda.ensure_toolkit() if kernels else "",
    }
    command = ["cmake", "--preset", preset, "-B", str(folder), "--log-level=WARNING"]
    command += [f"-D{name}={value}" for name, value in options.items()]

    wanted = show(command) + (ROOT / "CMakePresets.json").read_text()
    stamp = folder / "configured-with.txt"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    # CMake's cache would keep dropped options, and refuses a checkout that has moved.
    stamp.unlink(missing_ok=True)
    (folder / "CMakeCache.txt").unlink(missing_ok=True)
    run(command, 5 * MINUTE_S)
    stamp.write_text(wanted)


def _build(folder: Path, targets: tuple[str, ...]) -> Path:
    run(["cmake", "--build", folder, "-j", str(parallel_jobs()), "--target", *targets], 2 * HOUR_S)
    return folder


def release(*targets: str, kernels: bool = False) -> Path:
    """Returns the build folder. A machine with a GPU always gets the kernels."""
    configure("release", BUILD, kernels=kernels or cuda.gpu_present())
    return _build(BUILD, targets)


def sanitized(*targets: str) -> Path:
    configure("sanitize", BUILD / "sanitize", kernels=False)
    return _build(BUILD / "sanitize", targets)
