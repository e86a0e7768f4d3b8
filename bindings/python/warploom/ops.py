"""The engine's GPU kernels, for PyTorch.

Every function takes tensors on one GPU, from PyTorch or any other source of DLPack, and queues its
work on PyTorch's current stream. None waits for the GPU, so all can be captured in a graph, and
none has a gradient. "16-bit" is bfloat16 or float16, and indices are int32 or int64. A result is
written to `out` if that is given. A bad argument raises ValueError, or TypeError if it is no tensor
or number. `Buffer` has the operations between ranks.
"""

import torch
from torch import Tensor

from ._buffer import Buffer, Handle, Received
from ._op import Operand
from ._op import product as _product
from ._op import run as _run

__all__ = [
    "Buffer",
    "Handle",
    "Operand",
    "Received",
    "gemm",
    "grouped_gemm_contiguous",
    "grouped_gemm_masked",
    "kv_cache",
    "latent_decode",
    "layer_norm",
    "paged_attention",
    "quantize",
    "rms_norm",
    "rope",
    "sample",
]


def quantize(x: Tensor, *, per_row: bool = False) -> tuple[Tensor, Tensor]:
    """FP8 codes [M, K] and scales [M, K / 128] for 16-bit x [M, K], or scales [M, 1] `per_row`.

    K is a multiple of 128. The scales are column-major, as DeepGEMM wants them.
    """
    made = _run("quantize", x=x, per_row=per_row)
    return made["out"], made["scales"].T[: len(made["out"])]


def gemm(
    a: Operand, b: Operand, *, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """a [M, K] times b [N, K] transposed, plus bias [N]. A row's bits do not depend on the others.

    In FP8, the scales of `a` and `b` are one of these pairs, with any strides:

        [M, K / 128]  [ceil(N / 128), K / 128]   as in DeepGEMM
        [M, K / 128]  [N, 1]
        [M, 1]        [N, 1]                     the fastest

    N is a multiple of 8, and K of 64, or of 128 in FP8. The result has the type of `a`, or bfloat16
    for FP8. `out` may also be float32, and for FP8 float16. `b` is contiguous, as is `a` in FP8.
    """
    return _product("gemm", a, b, bias=bias, out=out)


def grouped_gemm_contiguous(
    a: Operand, b: Operand, m_indices: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """As `gemm`, but row i of a [M, K] takes expert m_indices[i] of b [G, N, K].

    Each expert's rows start at a multiple of 128. Rows in between have -1, and their results mean
    nothing. N is a multiple of 64.
    """
    return _product("grouped_gemm_contiguous", a, b, m_indices=m_indices, out=out)


def grouped_gemm_masked(
    a: Operand, b: Operand, masked_m: Tensor, expected_m: int, *, out: Tensor | None = None
) -> Tensor:
    """As `gemm` for each group of a [G, M, K] and b [G, N, K], on its first masked_m[g] rows.

    The other rows of the result [G, M, N] are not written. `expected_m`, the likely mean of
    `masked_m`, changes only the speed. M is a multiple of 4, and N of 64.
    """
    return _product("grouped_gemm_masked", a, b, masked_m=masked_m, expected_m=expected_m, out=out)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, *, out: Tensor | None = None) -> Tensor:
    """Of each row of 16-bit x [M, K]. K is a multiple of 8, up to 16,384. `out` may be `x`."""
    return _run("rms_norm", x=x, weight=weight, eps=eps, out=out)["out"]


def layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """As `rms_norm`, but it first subtracts the mean."""
    return _run("layer_norm", x=x, weight=weight, bias=bias, eps=eps, out=out)["out"]


def rope(x: Tensor, positions: Tensor, frequencies: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Rotates 16-bit x [tokens, heads, 64 or 128] by positions [tokens] times float32 frequencies.

    Element j pairs with j + head_dim / 2, as in Llama. `out` may be `x`.
    """
    return _run("rope", x=x, positions=positions, frequencies=frequencies, out=out)["out"]


def kv_cache(pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Tensor:
    """One layer's cache for `paged_attention`, in 16 bits or float8_e4m3fn, on the current GPU.

    cache[i] is a page of 64 tokens and may be copied whole. Its layout is not public.
    """
    like = torch.empty(1, dtype=dtype, device="cuda")
    return _run("kv_cache", pages=pages, kv_heads=kv_heads, head_dim=head_dim, dtype=like)["out"]


def paged_attention(
    qkv: Tensor,
    cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    softmax_scale: float | None = None,
    window: int = 0,
    sinks: Tensor | None = None,
    frequencies: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Stores the new tokens' keys and values, and attends causally: [tokens, heads, head_dim].

    qkv            16-bit [tokens, heads + 2 * kv_heads, 64 or 128]
    cache          from `kv_cache`
    block_table    int32 [batch, max_pages]: each sequence's pages, which must exist
    cache_seqlens  [batch]: the lengths, with the new tokens
    cu_seqlens_q   [batch + 1]: where each sequence's tokens start. It never decreases, so pad it by
                   repeating the end. Without it each has one token, and none may read the page that
                   another writes
    softmax_scale  1 / sqrt(head_dim) unless given
    window         how many keys a token sees, with its own; 0 for all
    sinks          [heads]: the logit of one more key, whose value is zero
    frequencies    with these, queries and keys are first rotated as by `rope`

    No two sequences may write the same page, and what a page holds past `cache_seqlens` is lost.
    A sequence whose length is below its new tokens or beyond its pages is skipped, and its results
    are not written. A token's bits depend neither on the batch nor on how its sequence was cut.
    """
    return _run("paged_attention", **locals())["out"]


def latent_decode(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    *,
    softmax_scale: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Causal latent attention in FlashMLA's layout: [batch, tokens, heads, 512].

    q is 16-bit [batch, tokens, heads, 576], and k_cache [pages, 64, 1, 576] already holds the new
    tokens. A value is the first 512 of its key. The rest is as in `paged_attention`; DeepSeek's
    models need their own `softmax_scale`.
    """
    return _run("latent_decode", **locals())["out"]


def sample(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor | int,
    *,
    temperature: Tensor | float = 1.0,
    top_k: Tensor | int = 0,
    top_p: Tensor | float = 1.0,
    min_p: Tensor | float = 0.0,
) -> Tensor:
    """An int32 token for each row of float32 logits [batch, vocabulary], as the engine draws it.

    Every other tensor is [batch]. The noise depends only on the seed and the position, so advance
    the position from one token to the next. Temperature 0 is greedy, and a top_k of 0 or -1 keeps
    all. Rows are a multiple of 4 values apart.
    """
    return _run("sample", **locals())["out"]
