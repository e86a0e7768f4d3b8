"""The operations between ranks: DeepEP's dispatch and combine, and Flux's products."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from ._arena import Arena
from ._op import Operand, product, run, split

Hook: TypeAlias = Callable[[], None]

_BLOCK = 128  # The values that share a scale.


@dataclass(frozen=True)
class Handle:
    """What a combine needs of its dispatch."""

    choices: Tensor
    counts: Tensor
    origins: Tensor
    max_tokens: int
    # If `origins` lies in the buffer: which call wrote it, and where that call's tensors end.
    call: object = None
    end: int = 0


class Received(NamedTuple):
    """What `Buffer.dispatch` gives."""

    x: Operand
    topk_idx: Tensor
    topk_weights: Tensor
    tokens_per_expert: list[int]
    handle: Handle


def _require(name: str, tensor: object, dimensions: int) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be PyTorch's tensor, not {type(tensor).__name__}")
    if tensor.dim() != dimensions:
        raise ValueError(f"{name} must have {dimensions} dimensions, not {list(tensor.shape)}")


def _per_token(name: str, tensor: Tensor, dtype: torch.dtype, tokens: int) -> Tensor:
    """As 32-bit words."""
    _require(name, tensor, 2)
    if len(tensor) != tokens:
        raise ValueError(f"{name} must have a row for each of {tokens} tokens, not {len(tensor)}")
    return tensor.to(dtype).view(torch.int32)


class Buffer:
    """Memory on the current GPU that up to 8 processes of one host share, a rank each.

    Every rank of `group` makes the same calls in the same order, on one stream, with the same
    sizes but for its number of tokens in a dispatch. R is the number of ranks. A call that needs
    more than `num_bytes` says so. Use it in a `with`, or call `close`.
    """

    def __init__(self, group: dist.ProcessGroup | None, num_bytes: int) -> None:
        self._arena = Arena(group, num_bytes)
        self._call = object()
        self._hook: Hook | None = None

    def close(self) -> None:
        """Waits for all ranks. The results of `low_latency_dispatch` are gone with it."""
        self._arena.close()

    def __enter__(self) -> "Buffer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:  # Or else the other ranks may never come.
            self.close()

    def dispatch(
        self, x: Operand, topk_idx: Tensor, topk_weights: Tensor, max_tokens: int, num_experts: int
    ) -> Received:
        """Sends each of up to `max_tokens` tokens once to every rank that has one of its experts.

        x is [T, H], and topk_idx and topk_weights are [T, K], where -1 is no choice. Each rank has
        L = num_experts / R neighbouring experts. The rows arrive by rank and then by token. Their
        indices count from the rank's first expert, and others' are -1, with weights of 0. This
        waits for the GPU, to learn how many came. It needs about R * max_tokens rows of memory.
        """
        held = self._held_experts(num_experts)
        values, scales = split(x)
        _require("x", values, 2)
        parts = [
            _per_token("topk_idx", topk_idx, torch.int32, len(values)),
            _per_token("topk_weights", topk_weights, torch.float32, len(values)),
        ]
        if topk_weights.shape != topk_idx.shape:
            raise ValueError(f"topk_weights must have topk_idx's shape {list(topk_idx.shape)}")
        rows = values
        if scales is not None:
            parts.append(_per_token("the scales of x", scales, torch.float32, len(values)))
            rows = values.view(torch.bfloat16)
        sent = self._send(rows, topk_idx, max_tokens, num_experts, torch.cat(parts, 1), False)
        self._await()

        count = int(sent["held_counts"])
        if count < 0:
            raise ValueError("the ranks differ in max_tokens, num_experts, or the form of x or K")
        widths = [1, *(part.shape[1] for part in parts)]
        origins, indices, weights, *floats = sent["routed_words"][0, :count].split(widths, 1)
        got = sent["routed"][0, :count].clone().view(values.dtype)
        indices = indices.to(topk_idx.dtype) - held * self._arena.rank
        is_held = (indices >= 0) & (indices < held)
        return Received(
            (got, floats[0].view(torch.float32).clone()) if floats else got,
            indices.where(is_held, -1),
            weights.view(torch.float32).where(is_held, 0),
            indices[is_held].bincount(minlength=held).tolist(),
            Handle(sent["choices"], sent["held_counts"], origins.T.clone(), max_tokens),
        )

    def combine(self, x: Tensor, handle: Handle) -> Tensor:
        """Returns 16-bit x [received, H] to the tokens' ranks: [T, H], summed without weights."""
        _require("x", x, 2)
        if len(x) != handle.origins.shape[1]:
            raise ValueError(f"x has {len(x)} rows, and {handle.origins.shape[1]} were received")
        out, hook = self._send_back(x[None], None, handle)
        hook()
        return out

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        max_tokens: int,
        num_experts: int,
        *,
        use_fp8: bool = True,
        return_recv_hook: bool = False,
    ) -> tuple[Operand, Tensor, Handle, Hook | None]:
        """Sends 16-bit x [T, H] to its experts, in the layout of `grouped_gemm_masked`.

        Returns rows [L, R * max_tokens, H], how many each expert has, the handle, and the hook.
        The rows are in FP8 unless `use_fp8` is off, and in no fixed order. They lie in the buffer,
        so they and the handle last until its next call other than `low_latency_combine`. The rows
        leave once all ranks have made this call. With `return_recv_hook` they are there only after
        the hook, and other work may come between. The host waits for nothing, so if the ranks'
        sizes differ, the counts are -1.
        """
        self._held_experts(num_experts)
        _require("x", x, 2)
        sent = self._send(x, topk_idx, max_tokens, num_experts, None, use_fp8)
        rows, counts = sent["routed"], sent["held_counts"]
        origins = sent["routed_words"][..., 0]
        handle = Handle(sent["choices"], counts, origins, max_tokens, self._call, self._arena.used)
        hook = self._finish(self._await, return_recv_hook)
        if not use_fp8:
            return rows, counts, handle, hook
        scales = sent["routed_scales"].T[: origins.numel()].unflatten(0, origins.shape)
        return (rows, scales), counts, handle, hook

    def low_latency_combine(
        self, x: Tensor, topk_weights: Tensor, handle: Handle, *, return_recv_hook: bool = False
    ) -> tuple[Tensor, Hook | None]:
        """Returns the experts' 16-bit x [L, R * max_tokens, H] to the tokens' ranks: [T, H].

        A token's rows are weighed and summed in FP32, in the order of choice. The hook is as in
        the dispatch.
        """
        _require("x", x, 3)
        _require("topk_weights", topk_weights, 2)
        out, hook = self._send_back(x, topk_weights, handle)
        return out, self._finish(hook, return_recv_hook)

    def all_gather_gemm(self, a: Operand, b: Operand) -> Tensor:
        """As `gemm` of all ranks' a [M / R, K], one after another, and this rank's b: [M, N]."""
        return self._gather(a, b, None)

    def gemm_reduce_scatter(self, a: Operand, b: Operand) -> Tensor:
        """This rank's [M / R, N] of the sum of all ranks' `gemm` of a [M, K] and b [N, K].

        Each product is rounded to 16 bits. They are summed in FP32, in the order of the ranks.
        """
        _require("a", split(a)[0], 2)
        return self._scatter(a, b, len(split(a)[0]))

    def all_gather_grouped_gemm(
        self, a: Operand, b: Operand, m_indices: Tensor, scatter_index: Tensor
    ) -> Tensor:
        """As `grouped_gemm_contiguous` on all ranks' tokens a [T / R, K]: [M, N].

        Token t goes to the rows scatter_index[t] of [T, top_k], where -1 is none. No two entries
        may be the same.
        """
        _require("m_indices", m_indices, 1)
        _require("scatter_index", scatter_index, 2)
        if len(scatter_index) != (tokens := len(split(a)[0]) * self._arena.ranks):
            raise ValueError(f"scatter_index must have a row for each of all {tokens} tokens")
        return self._gather(a, b, len(m_indices), m_indices=m_indices, scatter_index=scatter_index)

    def grouped_gemm_reduce_scatter(
        self, a: Operand, b: Operand, m_indices: Tensor, scatter_index: Tensor, topk_weights: Tensor
    ) -> Tensor:
        """`grouped_gemm_contiguous`, the weighed sum of each token's rows, and a reduce-scatter.

        Returns [T / R, N]. `scatter_index` is as in the gather, and `topk_weights` is like it.
        """
        _require("scatter_index", scatter_index, 2)
        _require("m_indices", m_indices, 1)
        _require("topk_weights", topk_weights, 2)
        routing = {"m_indices": m_indices, "scatter_index": scatter_index}
        return self._scatter(a, b, len(scatter_index), **routing, topk_weights=topk_weights)

    def _held_experts(self, num_experts: int) -> int:
        ranks = self._arena.ranks
        if num_experts < 1 or num_experts % ranks != 0:
            raise ValueError(f"num_experts must be a multiple of {ranks} ranks, not {num_experts}")
        return num_experts // ranks

    def _begin(self, keep: int = 0) -> Arena:
        """Gives up what earlier calls have in the arena past `keep`."""
        if self._hook is not None:
            raise ValueError("the hook of the buffer's last call has not been called")
        if keep == 0:
            self._call = object()
        self._arena.used = keep
        return self._arena

    def _await(self) -> None:
        run("await_meeting", **self._arena.links())

    def _finish(self, receive: Hook, later: bool) -> Hook | None:
        def hook() -> None:
            if self._hook is hook:
                self._hook = None
                receive()

        if not later:
            receive()
            return None
        self._hook = hook
        return hook

    def _send(
        self,
        x: Tensor,
        topk_idx: Tensor,
        max_tokens: int,
        num_experts: int,
        words: Tensor | None,
        quantizes: bool,
    ) -> dict[str, Tensor]:
        """With `words` for each token, it goes to ranks, and else to experts."""
        _require("topk_idx", topk_idx, 2)
        if max_tokens < (fewest := max(len(x), 1)):
            raise ValueError(f"max_tokens is {max_tokens}, and must be at least {fewest}")
        arena = self._begin()
        by_ranks = words is not None
        held, room = 1 if by_ranks else num_experts // arena.ranks, arena.ranks * max_tokens
        if words is None:
            words = x.new_empty(len(x), 0, dtype=torch.int32)
        scales = None
        if quantizes:
            scales = arena.take(torch.float32, x.shape[1] // _BLOCK, -(-held * room // 16) * 16)
        slots = arena.ranks if by_ranks else topk_idx.shape[1]
        return run(
            "dispatch",
            x=x,
            topk_idx=topk_idx,
            max_tokens=max_tokens,
            num_experts=num_experts,
            by_ranks=by_ranks,
            words=words,
            choices=words.new_empty(len(x), slots, 4),
            held_counts=words.new_empty(held),
            routed=arena.take(
                torch.float8_e4m3fn if quantizes else x.dtype, held, room, x.shape[1]
            ),
            routed_scales=scales,
            routed_words=arena.take(torch.int32, held, room, 1 + words.shape[1]),
            **arena.links(),
        )

    def _send_back(self, x: Tensor, weights: Tensor | None, handle: Handle) -> tuple[Tensor, Hook]:
        if handle.call not in (None, self._call):
            raise ValueError("the handle has expired, or is another buffer's")
        arena = self._begin(handle.end)
        tokens, slots, _ = handle.choices.shape
        inbox = arena.take(x.dtype, handle.max_tokens * slots, x.shape[2])
        shared = {"inbox": inbox, "choices": handle.choices}
        routed = {"x": x, "origins": handle.origins, "held_counts": handle.counts}
        run("send_back", topk_weights=weights, **routed, **shared, **arena.links())
        out = x.new_empty(tokens, x.shape[2])

        def receive() -> None:
            self._await()
            run("combine", out=out, **shared)

        return out, receive

    def _gather(self, a: Operand, b: Operand, routed_rows: int | None, **routing: Any) -> Tensor:
        values, scales = split(a)
        _require("a", values, 2)
        arena = self._begin()
        own = len(values)
        rows = own * arena.ranks if routed_rows is None else routed_rows
        copies = []

        def spread(tensor: Tensor, cols: int) -> tuple[Tensor, Tensor]:
            shard, gathered = arena.take(tensor.dtype, own, cols), tensor.new_empty(rows, cols)
            copies.append((shard, tensor))
            if routed_rows is None:
                copies.append((gathered[own * arena.rank :][:own], tensor))
            return shard, gathered

        routing["shard"], gathered = spread(values, values.shape[1])
        operand: Operand = gathered
        if scales is not None:
            _per_token("the scales of a", scales, torch.float32, own)
            blocks = scales.shape[1]  # Rows move 128 bytes at a time.
            routing["shard_scales"], padded = spread(scales, -(-blocks // 32) * 32)
            routing["gathered_scales"], operand = padded, (gathered, padded[:, :blocks])
        run("meet", **arena.links())  # No rank reads the last call's shard any more.
        for to, tensor in copies:
            to[:, : tensor.shape[1]] = tensor
        return product("all_gather_gemm", operand, b, **routing, **arena.links())

    def _scatter(self, a: Operand, b: Operand, tokens: int, **routing: Any) -> Tensor:
        (values, scales), (weight, _) = split(a), split(b)
        _require("b", weight, 3 if routing else 2)
        arena = self._begin()
        dtype = values.dtype if scales is None else torch.bfloat16
        slots = arena.take(dtype, arena.ranks, tokens // arena.ranks, weight.shape[-2])
        return product("gemm_reduce_scatter", a, b, slots=slots, **routing, **arena.links())
