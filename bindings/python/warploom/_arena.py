"""GPU memory that the processes of a group map from each other."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._op import run

_TICKET_WORDS = 9  # An address, and CUDA's handle.
_ALIGNMENT = 1024


class Arena:
    def __init__(self, group: dist.ProcessGroup | None, num_bytes: int) -> None:
        self.group = group
        self.rank: int = dist.get_rank(group)
        self.ranks: int = dist.get_world_size(group)
        self.gpu = torch.cuda.current_device()
        self._own: int | None = None
        self._mapped: list[int] = []
        try:
            tickets, sizes = zip(
                *self._on_all(lambda: (self._open(num_bytes), num_bytes)), strict=True
            )
            if len(set(sizes)) > 1:
                raise ValueError(f"num_bytes must be the same on all ranks, not {list(sizes)}")
            self._on_all(lambda: self._map(tickets))
        except ValueError:
            self._release()
            raise
        self._addresses = [int(ticket[0]) for ticket in tickets]
        layout = {"shape": (num_bytes,), "typestr": "|u1", "data": (self._own, False)}
        raw = SimpleNamespace(__cuda_array_interface__={**layout, "version": 2})
        self._memory: Tensor | None = torch.as_tensor(raw, device=f"cuda:{self.gpu}")
        self.used = 0  # By `take`.

    @property
    def memory(self) -> Tensor:
        if self._memory is None:
            raise ValueError("the buffer is closed")
        return self._memory

    def links(self) -> dict[str, Any]:
        """The arguments of an operation between ranks."""
        addresses = {f"arena{rank}": address for rank, address in enumerate(self._addresses)}
        return {"memory": self.memory, "rank": self.rank, "ranks": self.ranks, **addresses}

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """All ranks take the same shapes in the same order."""
        start = self.used
        end = start + math.prod(shape) * dtype.itemsize
        if end > len(self.memory):
            raise ValueError(
                f"the buffer has {len(self.memory)} bytes, and this call needs {end} or more; "
                "raise num_bytes"
            )
        self.used = -(-end // _ALIGNMENT) * _ALIGNMENT
        return self.memory[start:end].view(dtype).view(shape)

    def close(self) -> None:
        if self._memory is None:
            return
        self._memory = None
        torch.cuda.synchronize(self.gpu)
        self._release()

    def _on_all(self, step: Callable[[], Any]) -> list[Any]:
        """Each rank's result. If one fails, all do."""
        try:
            own = step()
        except (ValueError, TypeError, RuntimeError) as error:
            own = ValueError(f"rank {self.rank}: {error}")
        results: list[Any] = [None] * self.ranks
        dist.all_gather_object(results, own, self.group)
        for result in results:
            if isinstance(result, ValueError):
                raise result
        return results

    def _open(self, num_bytes: int) -> Tensor:
        ticket = torch.empty(_TICKET_WORDS, dtype=torch.int64, device="cpu")
        run("open_arena", ticket=ticket, gpu=self.gpu, ranks=self.ranks, num_bytes=num_bytes)
        self._own = int(ticket[0])
        return ticket

    def _map(self, tickets: Sequence[Tensor]) -> None:
        for rank, ticket in enumerate(tickets):
            if rank != self.rank:
                run("map_arena", ticket=ticket, gpu=self.gpu)
                self._mapped.append(int(ticket[0]))

    def _release(self) -> None:
        """No rank may free its memory while another has it mapped."""
        for address in self._mapped:
            run("unmap_arena", address=address, gpu=self.gpu)
        dist.barrier(self.group)
        if self._own is not None:
            run("close_arena", address=self._own, gpu=self.gpu)
