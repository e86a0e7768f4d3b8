"""The GPU, and the compiler for its kernels."""

import ctypes
import functools
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import python_env
from .commands import capture, output_of, say
from .paths import CACHE

# A driver refuses PTX newer than itself, so a newer toolkit is not a better one.
_RELEASE = "13.0"
_WHEELS = (
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-nvvm==13.0.88",
)
_WHEEL_FOLDER = CACHE / "cuda-13.0.88"
_NVTX_WHEEL = "nvidia-nvtx==13.0.85"
_NVTX_FOLDER = CACHE / "nvtx-13.0.85"


@functools.cache
def capabilities() -> list[int]:
    """Of each visible GPU, as 10 * major + minor."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, major, minor = ctypes.c_int(0), ctypes.c_int(0), ctypes.c_int(0)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [
        10 * major.value + minor.value
        for device in range(count.value)
        if not driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
    ]


def used_bytes() -> int:
    """Of all GPUs, by any process."""
    mebibytes = output_of(
        ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    )
    return sum(map(int, mebibytes.split())) << 20


def gpu_present() -> bool:
    return bool(capabilities())


def gpu_name() -> str:
    """Of the first GPU. Needs gpu_present()."""
    name = ctypes.create_string_buffer(256)
    ctypes.CDLL("libcuda.so.1").cuDeviceGetName(name, len(name), 0)
    return name.value.decode()


def _installed_toolkit() -> Path | None:
    nvcc = shutil.which("nvcc")
    beside_nvcc = Path(nvcc).resolve().parents[1] if nvcc else None
    for root in map(Path, filter(None, [os.getenv("CUDA_HOME"), beside_nvcc, "/usr/local/cuda"])):
        version = capture([root / "bin/nvcc", "--version"]).stdout
        if f"release {_RELEASE}," in version and (root / "include/cuda.h").exists():
            return root
    return None


def _from_wheels(folder: Path, wheels: Sequence[str], *, install: bool) -> Path:
    if install and not folder.exists():
        say(f"installing NVIDIA's wheels into {folder}")
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            target = Path(scratch, "wheels")
            python_env.pip_install(Path(scratch, "venv"), "--no-deps", "--target", target, *wheels)
            target.rename(folder)  # Only a whole installation gets the name.
    return folder / "nvidia/cu13"


def toolkit(*, install: bool) -> Path:
    """The folder that holds bin/nvcc and include/cuda.h, or would once installed."""
    return _installed_toolkit() or _from_wheels(_WHEEL_FOLDER, _WHEELS, install=install)


def nvtx(*, install: bool) -> Path:
    """The folder that holds include/nvtx3, or would once installed."""
    root = _installed_toolkit()
    if root and (root / "include/nvtx3").exists():
        return root
    return _from_wheels(_NVTX_FOLDER, [_NVTX_WHEEL], install=install)
