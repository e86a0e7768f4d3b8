"""What the GPU's kernels can do: those of the card, or of the one that WARPLOOM_KERNELS names."""

import os

import pytest
import torch


def _capability():
    if (wish := os.environ.get("WARPLOOM_KERNELS", "")).startswith("sm_"):
        return int(wish.removeprefix("sm_"))
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    return 10 * major + minor


def has_float8(device):
    """If not, only weights are held in it."""
    return device == "cpu" or _capability() >= 89


def half_on(device, dtype="bfloat16"):
    """Turing runs a case in FP16 instead."""
    return dtype if device == "cpu" or _capability() >= 80 else "float16"


def require_dtype(device, dtype):
    """For a case that runs in both 16-bit types anyway."""
    if half_on(device, dtype) != dtype:
        pytest.skip(f"this GPU has no {dtype}")
