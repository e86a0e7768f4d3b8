"""Gives the GPU memory of PyTorch's tensors back for a while, and keeps their addresses.

    with memory.region("optimizer", enable_cpu_backup=True):
        state = torch.zeros(10**9, device="cuda")
    memory.pause("optimizer")
    memory.resume("optimizer")

So captured graphs survive. A paused tensor must not be used.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from . import _core

__all__ = ["pause", "region", "resume"]


@dataclass
class _Region:
    number: int
    tag: str
    keeps_contents: bool
    pools: dict[int, Any] = field(default_factory=dict)  # PyTorch's, by GPU.
    thread: int | None = None  # That is inside it.
    paused: bool = False

    def call(self, verb: _core.RegionVerb) -> None:
        _core.region(verb, self.number, self.keeps_contents)


_regions: dict[tuple[str, bool], _Region] = {}
_lock = threading.Lock()


@functools.cache
def _allocator() -> torch.cuda.memory.CUDAPluggableAllocator:
    [library] = Path(_core.__file__).parent.glob("libwarploom.so*")
    return torch.cuda.memory.CUDAPluggableAllocator(
        str(library), "warploom_private_allocate", "warploom_private_free"
    )


def _tagged(tag: str | None) -> list[_Region]:
    found = [region for region in _regions.values() if tag in (None, region.tag)]
    if tag is not None and not found:
        raise ValueError(f"no region has the tag {tag!r}")
    return found


@contextlib.contextmanager
def region(tag: str = "default", enable_cpu_backup: bool = False) -> Iterator[None]:
    """What this thread allocates on the current GPU meanwhile can be paused by `tag`.

    With `enable_cpu_backup` it gets its contents back, and otherwise zeros.
    """
    if not torch.cuda.is_available():
        raise RuntimeError("warploom.memory needs a GPU, and PyTorch finds none")
    with _lock:
        if any(other.thread == threading.get_ident() for other in _regions.values()):
            raise RuntimeError("regions cannot be nested")
        new = _Region(len(_regions), tag, bool(enable_cpu_backup))
        own = _regions.setdefault((tag, new.keeps_contents), new)
        if any(other.paused for other in _tagged(tag)):
            raise RuntimeError(f"{tag!r} is paused; resume it before allocating there")
        if own.thread is not None:
            raise RuntimeError(f"another thread is inside the region {tag!r}")
        gpu = torch.cuda.current_device()
        if gpu not in own.pools:
            own.pools[gpu] = torch.cuda.MemPool(_allocator().allocator())
        own.call(_core.RegionVerb.ENTER)
        own.thread = threading.get_ident()
    try:
        with torch.cuda.use_mem_pool(own.pools[gpu], gpu):
            yield
    finally:
        own.call(_core.RegionVerb.LEAVE)
        own.thread = None


def pause(tag: str | None = None) -> None:
    """Waits for the GPU, and frees the memory of `tag`, or of all. A repeat does no harm."""
    with _lock:
        regions = _tagged(tag)
        if inside := [own.tag for own in regions if own.thread is not None]:
            raise RuntimeError(f"leave the region {inside[0]!r} before pausing it")
        for own in regions:
            own.call(_core.RegionVerb.PAUSE)
            own.paused = True


def resume(tag: str | None = None) -> None:
    """If memory is short it raises RuntimeError, and may be tried again."""
    with _lock:
        for own in _tagged(tag):
            own.call(_core.RegionVerb.RESUME)
            own.paused = False
