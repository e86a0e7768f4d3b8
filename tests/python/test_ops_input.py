"""What warploom.ops refuses. Devices are checked last, so these tests need no GPU."""

import importlib
import re

import numpy as np
import pytest
import torch

BF16, F16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
F32, I32, I64 = torch.float32, torch.int32, torch.int64


def t(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def pair(shape, scales):
    return t(*shape, dtype=FP8), t(*scales, dtype=F32)


PAGES = {"block_table": t(2, 3, dtype=I32), "cache_seqlens": t(2, dtype=I32)}
GOOD = {
    "gemm": {"a": t(4, 128), "b": t(16, 128)},
    "grouped_gemm_contiguous": {"a": t(4, 64), "b": t(2, 64, 64), "m_indices": t(4, dtype=I32)},
    "grouped_gemm_masked": {
        "a": pair((2, 4, 256), (2, 4, 2)),
        "b": pair((2, 192, 256), (2, 2, 2)),
        "masked_m": t(2, dtype=I64),
        "expected_m": 2,
    },
    "quantize": {"x": t(3, 256)},
    "rms_norm": {"x": t(3, 64), "weight": t(64)},
    "layer_norm": {"x": t(3, 64), "weight": t(64), "bias": t(64, dtype=F32)},
    "rope": {"x": t(3, 2, 64), "positions": t(3, dtype=I64), "frequencies": t(32, dtype=F32)},
    "paged_attention": {"qkv": t(2, 8, 64), "cache": t(5, 2, 2, 4096), **PAGES},
    "latent_decode": {"q": t(2, 1, 16, 576), "k_cache": t(5, 64, 1, 576), **PAGES},
    "sample": {"logits": t(2, 100, dtype=F32), "seeds": t(2, dtype=I64), "positions": 0},
}
CODES = {"a": pair((4, 256), (4, 2)), "b": pair((16, 256), (1, 2))}


@pytest.fixture(scope="module")
def refusal(wl):
    ops = importlib.import_module("warploom.ops")
    try:
        ops.quantize(t(1))
    except RuntimeError as error:
        pytest.skip(str(error))  # A build without kernels.
    except ValueError:
        pass

    def run(op, changes, kind=ValueError):
        with pytest.raises(kind) as raised:
            getattr(ops, op)(**GOOD[op] | changes)
        return str(raised.value)

    return run


@pytest.mark.parametrize(
    ("op", "changes"),
    [
        *((op, {}) for op in GOOD),
        ("gemm", CODES),
        ("gemm", {"a": pair((4, 256), (4, 2)), "b": pair((16, 256), (16, 1))}),
        ("gemm", {"a": pair((4, 256), (4, 1)), "b": pair((16, 256), (16, 1))}),
        ("gemm", {"a": t(4, 256)[:, 128:], "out": t(4, 32, dtype=F32)[:, :16]}),
        ("gemm", {"a": t(0, 128), "b": t(16, 128).requires_grad_()}),
        ("grouped_gemm_masked", {"expected_m": np.int64(8)}),
        ("rope", {"x": t(3, 6, 64)[:, :4]}),
        ("paged_attention", {"qkv": t(9, 8, 64), "cu_seqlens_q": t(3, dtype=I32)}),
        ("sample", {"logits": t(1, 101, dtype=F32), "seeds": t(1, dtype=I64), "top_p": t(1)}),
    ],
)
def test_good_arguments_lack_only_a_gpu(refusal, op, changes):
    assert re.fullmatch(r"\w+ is not on a GPU", refusal(op, changes))


# fmt: off
BAD = [
    ("gemm", {"a": t(4, 128, dtype=F32)}, "a must be a tensor of bfloat16 or float16 or float8"),
    ("gemm", {"b": t(16, 128, dtype=F16)}, "b must be a tensor of bfloat16, not float16"),
    ("gemm", {"b": 2}, "b must be a tensor of bfloat16, not a number"),
    ("gemm", {"b": None}, "b is missing"),
    ("gemm", {"a": t(128)}, "a must have shape [M, K], not [128]"),
    ("gemm", {"b": t(16, 64)}, "b must have shape [N, K = 128], not [16, 64]"),
    ("gemm", {"a": t(4, 72), "b": t(16, 72)}, "a has K = 72, which must be a multiple of 64"),
    ("gemm", {"b": t(0, 128)}, "b has N = 0, which must be above 0"),
    ("gemm", {"b": t(128, 16).T}, "b has strides [1, 16]; its rows of 128 values must be contig"),
    ("gemm", {"b": t(16, 256)[:, :128]}, "b has strides [256, 1]; it must be contiguous"),
    ("gemm", {"a": t(4, 132)[:, :128]}, "a has strides [132, 1]"),
    ("gemm", {"a": t(1, 128).expand(4, 128)}, "a has strides [0, 1]"),
    ("gemm", {"a": t(513)[1:].view(4, 128)}, "a must start at a multiple of 16 bytes"),
    ("gemm", {"a": t(1, 128).expand(2**33, 128)}, "a of shape [8589934592, 128] is too large"),
    ("gemm", {"bias": t(8)}, "bias must have shape [N = 16], not [8]"),
    ("gemm", {"out": t(4, 16, dtype=F16)}, "out must be a tensor of bfloat16 or float32, not"),
    ("gemm", {"out": t(5, 16)}, "out must have shape [M = 4, N = 16], not [5, 16]"),
    ("gemm", {"a": (t(4, 128), t(4, 1))}, "a and b take scales only in float8_e4m3fn"),
    ("gemm", CODES | {"a": t(4, 256, dtype=FP8)}, "a_scales is missing"),
    ("gemm", CODES | {"a": pair((4, 256), (4, 1))}, "a_scales must have shape [M = 4, K / 128 = 2"),
    ("gemm", CODES | {"b": pair((16, 256), (16, 2))}, "b_scales must have shape [N / 128 = 1, K"),
    ("grouped_gemm_contiguous", {"b": t(2, 72, 64)}, "b has N = 72, which must be a multiple"),
    ("grouped_gemm_contiguous", {"m_indices": t(4)}, "m_indices must be a tensor of int32"),
    ("grouped_gemm_masked", {"a": pair((2, 6, 256), (2, 6, 2))}, "a has M = 6, which must be a mu"),
    ("grouped_gemm_masked", {"masked_m": t(3, dtype=I32)}, "masked_m must have shape [G = 2]"),
    ("grouped_gemm_masked", {"expected_m": 1.5}, "expected_m must be an integer, not 1.5"),
    ("quantize", {"x": t(3, 192)}, "x has K = 192, which must be a multiple of 128"),
    ("rms_norm", {"x": t(1, 16392)}, "x has K = 16392, which must be at most 16384"),
    ("rms_norm", {"eps": float("nan")}, "eps must be from 0 to 1, not nan"),
    ("rope", {"x": t(3, 2, 96)}, "x has head_dim = 96, which must be 64 or 128"),
    ("rope", {"x": t(2, 3, 64).transpose(0, 1)}, "x has strides [64, 192, 1]"),
    ("rope", {"frequencies": t(64, dtype=F32)}, "frequencies must have shape [head_dim / 2 = 32]"),
    ("paged_attention", {"qkv": t(2, 7, 64)}, "qkv has 3 query heads, which must be 1 to 64 times"),
    ("paged_attention", {"qkv": t(3, 8, 64)}, "block_table must have shape [batch = 3, max_pages]"),
    ("paged_attention", {"cache": t(5, 64, 2, 64)}, "cache must have shape [pages, 2, kv_heads, p"),
    ("paged_attention", {"block_table": t(3, 2, dtype=I32).T}, "block_table has strides"),
    ("paged_attention", {"softmax_scale": 0}, "softmax_scale must be from"),
    ("latent_decode", {"q": t(2, 1, 16, 512)}, "q must have shape [batch, tokens, heads, 576]"),
    ("latent_decode", {"k_cache": t(5, 128, 1, 576)[:, :64]}, "k_cache has strides"),
    ("sample", {"logits": t(2, 101, dtype=F32)}, "evenly spaced by a multiple of 4"),
    ("sample", {"top_p": 1.5}, "top_p must be from 0 to 1, not 1.5"),
    ("sample", {"top_k": t(2)}, "top_k must be a tensor of int32 or int64, not bfloat16"),
]
# fmt: on


@pytest.mark.parametrize(("op", "changes", "message"), BAD)
def test_a_bad_argument_is_named(refusal, op, changes, message):
    assert message in refusal(op, changes)


def test_any_source_of_dlpack_is_a_tensor_and_nothing_else_is(refusal):
    assert "not [3, 5]" in refusal("rms_norm", {"weight": t(3, 5, dtype=F32).numpy()})
    message = refusal("rms_norm", {"weight": [1.0]}, TypeError)
    assert message == "weight must be a tensor or a number, not list"
