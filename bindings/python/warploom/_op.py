"""Calls one operation of the library on PyTorch's tensors and current stream."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils import dlpack

from . import _core

# 16-bit values, or float8_e4m3fn codes and their float32 scales.
Operand: TypeAlias = Tensor | tuple[Tensor, Tensor]


def split(operand: Operand) -> tuple[Tensor, Tensor | None]:
    return operand if isinstance(operand, tuple) else (operand, None)


def run(op: str, **arguments: Any) -> dict[str, Tensor]:
    """Returns every tensor by its name, the new ones too."""
    tensors: dict[str, Tensor] = {}
    values: dict[str, object] = {}
    for name, value in arguments.items():
        if hasattr(value, "__dlpack__"):
            tensors[name] = value if isinstance(value, Tensor) else dlpack.from_dlpack(value)
            values[name] = dlpack.to_dlpack(tensors[name])
        elif isinstance(value, Real):
            values[name] = float(value)
        elif value is not None:
            raise TypeError(f"{name} must be a tensor or a number, not {type(value).__name__}")

    # PyTorch reuses freed memory only in the stream's order, so scratch need not outlive the call.
    held = []

    def allocate(name: str, dtype: str, shape: Sequence[int]) -> int:
        tensors[name] = torch.empty(shape, dtype=getattr(torch, dtype), device="cuda")
        held.append(tensors[name])
        return int(tensors[name].data_ptr())

    gpu = next((tensor.device.index for tensor in tensors.values() if tensor.is_cuda), -1)
    with torch.cuda.device(gpu):
        _core.op(op, values, torch.cuda.current_stream().cuda_stream if gpu >= 0 else 0, allocate)
    return tensors


def product(op: str, a: Operand, b: Operand, **others: Any) -> Tensor:
    for name, operand in ("a", a), ("b", b):
        others[name], others[f"{name}_scales"] = split(operand)
    return run(op, **others)["out"]
