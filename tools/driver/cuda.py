"""The GPU, and the compiler for its kernels."""

import ctypes
import functools
import os
import shutil
import tempfile
from pathlib import Path

from . import python_env
from .commands import capture, say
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


@functools.cache
def gpu_present() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0


def _installed_toolkit() -> Path | None:
    nvcc = shutil.which("nvcc")
    beside_nvcc = Path(nvcc).resolve().parents[1] if nvcc else None
    for root in map(Path, filter(None, [os.getenv("CUDA_HOME"), beside_nvcc, "/usr/local/cuda"])):
        version = capture([root / "bin/nvcc", "--version"]).stdout
        if f"release {_RELEASE}," in version and (root / "include/cuda.h").exists():
            return root
    return None


def ensure_toolkit() -> Path:
    """Returns the folder that holds bin/nvcc and include/cuda.h."""
    if root := _installed_toolkit():
        return root
    if not _WHEEL_FOLDER.exists():
        say(f"installing nvcc from NVIDIA's wheels into {_WHEEL_FOLDER}")
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            wheels = Path(scratch, "wheels")
            python_env.pip_install(Path(scratch, "venv"), "--no-deps", "--target", wheels, *_WHEELS)
            wheels.rename(_WHEEL_FOLDER)  # Only a whole installation gets the name.
    return _WHEEL_FOLDER / "nvidia/cu13"
