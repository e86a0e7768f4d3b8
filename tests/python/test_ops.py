"""warploom.ops on a GPU, against PyTorch in FP64."""

import importlib
import itertools

import pytest
import torch
from harness.gpu import half_on, has_float8
from torch.nn import functional

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
BF16, F16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
USUAL = getattr(torch, half_on(DEVICE))
HALVES = pytest.mark.parametrize("dtype", dict.fromkeys([USUAL, F16]), ids=str)
# What shares a scale in a and in b, as rows and columns. None is a whole row.
SCALINGS = {
    "plain": None,
    "blocks": ((1, 128), (128, 128)),
    "mixed": ((1, 128), (1, None)),
    "rows": ((1, None), (1, None)),
}
if not has_float8(DEVICE):
    SCALINGS = {"plain": None}


@pytest.fixture
def ops(wl, gpu):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    torch.manual_seed(0)
    return importlib.import_module("warploom.ops")


def noise(*shape, dtype=USUAL):
    return torch.randn(shape, device=DEVICE).to(dtype)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def assert_close(got, expected, roundings=1):
    """Each row's error is at most so many of the type's epsilon, relative to the row's length."""
    error = (got.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.max() <= roundings * torch.finfo(got.dtype).eps


def operands(scaling, a_shape, b_shape):
    """Yields each as `ops` takes it, with its values."""
    for shape, block in zip((a_shape, b_shape), SCALINGS[scaling] or (None, None), strict=True):
        if block is None:
            values = noise(*shape)
            yield values, values.double()
            continue
        *groups, rows, cols = shape
        high, wide = block[0], block[1] or cols
        codes = noise(*shape, dtype=FP8)
        scales = 0.25 + torch.rand(*groups, -(-rows // high), cols // wide, device=DEVICE)
        spread = scales.repeat_interleave(high, -2).repeat_interleave(wide, -1)[..., :rows, :]
        yield (codes, scales), codes.double() * spread


def captured(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    return graph, out


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 128), (37, 328, 384), (700, 1096, 1024)])
def test_gemm(ops, scaling, m, n, k):
    (a, a_values), (b, b_values) = operands(scaling, (m, k), (n, k))
    bias = noise(n)
    got = ops.gemm(a, b, bias=bias)
    assert_close(got, a_values @ b_values.T + bias)
    last = tuple(part[-1:] for part in a) if isinstance(a, tuple) else a[-1:]
    assert torch.equal(ops.gemm(last, b, bias=bias), got[-1:])


def test_what_the_card_cannot_multiply_is_refused(ops):
    if has_float8(DEVICE):
        pytest.skip("this GPU multiplies in every type")
    operand = ops.quantize(noise(128, 128), per_row=True)
    with pytest.raises(ValueError, match="no FP8 units"):
        ops.gemm(operand, operand)
    if USUAL != BF16:
        with pytest.raises(ValueError, match="does not multiply in bfloat16"):
            ops.gemm(noise(8, 64, dtype=BF16), noise(8, 64, dtype=BF16))


@HALVES
def test_gemm_reads_and_writes_views(ops, dtype):
    a, b = noise(20, 256, dtype=dtype)[:, 64:192], noise(24, 128, dtype=dtype)
    whole = torch.zeros(21, 40, device=DEVICE)
    out = whole[:20, 8:32]
    assert ops.gemm(a, b, out=out) is out
    assert_close(out, a.double() @ b.double().T, roundings=16)
    assert whole.count_nonzero() == out.numel()
    assert ops.gemm(a[:0], b).shape == (0, 24)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_contiguous_groups(ops, scaling):
    runs = [(2, 300), (-1, 84 + 128), (0, 128), (3, 5)]  # Expert 1 starves.
    indices = ints([expert for expert, rows in runs for _ in range(rows)])
    (a, a_values), (b, b_values) = operands(scaling, (len(indices), 256), (4, 192, 256))
    got = ops.grouped_gemm_contiguous(a, b, indices)
    for expert in 0, 2, 3:
        assert_close(got[indices == expert], a_values[indices == expert] @ b_values[expert].T)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("expected_m", [1, 30, 2000])
def test_masked_groups_follow_their_counts_in_a_graph(ops, scaling, expected_m):
    (a, a_values), (b, b_values) = operands(scaling, (4, 1100, 256), (4, 192, 256))
    counts, out = ints([1, 1, 1, 1]), noise(4, 1100, 192)
    graph, _ = captured(lambda: ops.grouped_gemm_masked(a, b, counts, expected_m, out=out))
    for rows in [3, 0, 1100, 130], [0, 0, 0, 0]:
        counts.copy_(ints(rows))
        out.zero_()
        graph.replay()
        for group, count in enumerate(rows):
            assert not out[group, count:].any()
            if count:
                assert_close(out[group, :count], a_values[group, :count] @ b_values[group].T)


@HALVES
def test_wide_groups_write_only_their_own_rows_and_columns(ops, dtype):
    """Whole tiles are stored by the copy engine, and those at an edge are not."""
    a, b = noise(8, 2100, 128, dtype=dtype), noise(8, 1088, 128, dtype=dtype)
    rows = [2100, 0, 1031, 15, 16, 17, 2047, 600]
    whole = torch.zeros(8, 2100, 1160, dtype=dtype, device=DEVICE)
    out = ops.grouped_gemm_masked(a, b, ints(rows), 2000, out=whole[..., 8:1096])
    for group, count in enumerate(rows):
        if count:
            assert_close(out[group, :count], a[group, :count].double() @ b[group].double().T)
        out[group, :count] = 0
    assert not whole.any()


@HALVES
@pytest.mark.parametrize("per_row", [False, True])
def test_quantize(ops, dtype, per_row):
    x = noise(21, 384, dtype=dtype)
    codes, scales = ops.quantize(x, per_row=per_row)
    blocks = x.float().view(21, 1 if per_row else 3, -1)
    torch.testing.assert_close(scales, blocks.abs().amax(-1) / 448, rtol=1e-6, atol=0)
    expected = (blocks * scales.reciprocal()[..., None]).to(FP8)
    assert torch.equal(codes.float(), expected.float().view_as(x))


@HALVES
def test_norms(ops, dtype):
    x, weight, bias = noise(9, 1000, dtype=dtype) + 1, noise(1000), noise(1000, dtype=torch.float32)
    exact = x.double(), [1000], weight.double()
    assert_close(ops.rms_norm(x, weight, 0.1), functional.rms_norm(*exact, eps=0.1))
    expected = functional.layer_norm(*exact, bias.double())
    assert_close(ops.layer_norm(x, weight, bias, out=x), expected)


def frequencies_for(head_dim):
    return 1e4 ** -(torch.arange(0, head_dim, 2, device=DEVICE) / head_dim)


def rotated(x, positions, frequencies):
    turns = torch.exp(1j * torch.outer(positions.float(), frequencies).double())
    pairs = torch.complex(*x.double().chunk(2, -1)) * turns[:, None]
    return torch.cat([pairs.real, pairs.imag], -1)


@HALVES
@pytest.mark.parametrize("head_dim", [64, 128])
def test_rope_in_place_on_some_heads(ops, dtype, head_dim):
    x = noise(3, 40, head_dim, dtype=dtype)
    before, positions = x.clone(), ints([0, 77, 100_000], torch.int64)
    ops.rope(x[:, :37], positions, frequencies_for(head_dim), out=x[:, :37])
    assert_close(x[:, :37], rotated(before[:, :37], positions, frequencies_for(head_dim)))
    assert torch.equal(x[:, 37:], before[:, 37:])


def attended(q, k, v, scale, window=0, sinks=None):
    """For the last tokens of one sequence. All are [tokens, heads, values]."""
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scale
    at = torch.arange(len(k), device=DEVICE)
    behind = at[-len(q) :, None] - at
    scores = scores.masked_fill((behind < 0) | (behind >= (window or len(k))), -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.double()[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - total).exp(), v)


def shuffled_pages(batch, pages):
    return torch.randperm(batch * pages, dtype=torch.int32, device=DEVICE).view(batch, pages)


@pytest.mark.parametrize(
    ("dtype", "cached", "head_dim", "window"),
    [(USUAL, USUAL, 128, 0), (F16, F16, 64, 100), (USUAL, FP8, 128, 0)],
)
def test_paged_attention_gives_the_same_bits_however_it_is_cut(
    ops, dtype, cached, head_dim, window
):
    lengths = [2200, 2, 65, 300]
    tokens = [noise(length, 6 + 2 * 2, head_dim, dtype=dtype) for length in lengths]
    table = shuffled_pages(4, 35)
    options = {"window": window, "sinks": noise(6), "frequencies": frequencies_for(head_dim)}

    def attend(*cuts):
        cache = ops.kv_cache(table.numel(), 2, head_dim, cached)
        cache.view(torch.uint8).fill_(255)  # NaN
        pieces = []
        for starts, ends in itertools.pairwise([[0] * 4, *cuts]):
            new = [each[start:end] for each, start, end in zip(tokens, starts, ends, strict=True)]
            rows = [len(each) for each in new]
            offsets = None if set(rows) == {1} else ints([0, *itertools.accumulate(rows)])
            out = ops.paged_attention(torch.cat(new), cache, table, ints(ends), offsets, **options)
            pieces.append(out.split(rows))
        return [torch.cat(own) for own in zip(*pieces, strict=True)]

    whole = attend(lengths)
    cut = attend([1500, 0, 1, 200], [length - 1 for length in lengths], lengths)
    for qkv, got, again in zip(tokens, whole, cut, strict=True):
        assert torch.equal(got, again)
        positions = torch.arange(len(qkv), device=DEVICE)
        q, k = rotated(qkv[:, :8], positions, options["frequencies"]).split([6, 2], 1)
        expected = attended(q, k, qkv[:, 8:], head_dim**-0.5, window, options["sinks"])
        # Queries, keys, weights and the result are each rounded.
        roundings = 4 if cached == dtype else torch.finfo(FP8).eps / torch.finfo(dtype).eps
        assert_close(got, expected, roundings)


def test_paged_attention_skips_what_does_not_fit(ops):
    qkv, cache = noise(6, 3, 64), ops.kv_cache(3, 1, 64, USUAL).zero_()
    out = torch.zeros(6, 1, 64, dtype=USUAL, device=DEVICE)
    table, lengths, starts = ints([[0], [1], [2]]), ints([1, 1, 65]), ints([0, 2, 3, 5])
    given = qkv.clone()
    ops.paged_attention(qkv, cache, table, lengths, starts, out=out)
    assert torch.equal(qkv, given)
    assert out.flatten(1).any(1).tolist() == [False, False, True, False, False, False]
    assert cache.flatten(1).any(1).tolist() == [False, True, False]
    assert torch.equal(out[2, 0], qkv[2, 2])


@HALVES
@pytest.mark.parametrize(("heads", "tokens"), [(16, 1), (16, 5), (128, 2)])
def test_latent_decode_follows_its_lengths_in_a_graph(ops, dtype, heads, tokens):
    q, cache = noise(3, tokens, heads, 576, dtype=dtype), noise(3 * 40, 64, 1, 576, dtype=dtype)
    table, lengths = shuffled_pages(3, 40), ints([tokens] * 3)
    graph, got = captured(lambda: ops.latent_decode(q, cache, table, lengths))
    lengths.copy_(ints([2500, tokens, 129]))
    graph.replay()
    for i, length in enumerate(lengths.tolist()):
        keys = cache[table[i]].flatten(0, 1)[:length]
        assert_close(got[i], attended(q[i], keys, keys[..., :512], 576**-0.5), roundings=2)


def test_latent_decode_gives_a_sequence_among_many_its_bits_alone(ops):
    q, cache = noise(1100, 1, 4, 576), noise(160, 64, 1, 576)
    table = torch.randint(160, (1100, 160), dtype=torch.int32, device=DEVICE)
    lengths = torch.randint(1, 200, (1100,), device=DEVICE)
    lengths[[5, 1090]] = 10_000
    got = ops.latent_decode(q, cache, table, lengths)
    for own in ([index] for index in (0, 5, 1023, 1024, 1090, 1099)):
        assert torch.equal(ops.latent_decode(q[own], cache, table[own], lengths[own]), got[own])


def test_samples_follow_the_softmax_of_what_is_kept(ops):
    draws = 20_000
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3], device=DEVICE).log().repeat(draws, 1)
    seeds = torch.arange(draws, device=DEVICE) + 2**40

    def assert_shares(weights, **settings):
        shares = ops.sample(logits, seeds, 7, **settings).bincount(minlength=4) / draws
        expected = torch.tensor(weights, device=DEVICE) / sum(weights)
        assert ((shares - expected).abs() <= 5 * (expected * (1 - expected) / draws).sqrt()).all()

    assert_shares([1, 4, 2, 3])
    assert_shares([1, 16, 4, 9], temperature=0.5)
    assert_shares([0, 1, 0, 0], temperature=torch.zeros(draws, device=DEVICE))
    assert_shares([0, 4, 2, 3], top_k=3)
    assert_shares([0, 4, 0, 3], top_p=0.6)
    assert_shares([0, 4, 2, 3], min_p=0.4)

    tokens = ops.sample(logits, seeds, 7)
    assert torch.equal(ops.sample(logits[:99], seeds[-99:], ints([7] * 99)), tokens[-99:])
    assert not torch.equal(ops.sample(logits, seeds, 8), tokens)


def test_work_is_queued_on_the_current_stream(ops):
    x, weight, stream = noise(4, 64), noise(64), torch.cuda.Stream()
    expected = ops.rms_norm(-x, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        got = ops.rms_norm(x.neg_(), weight)
    torch.cuda.synchronize()
    assert torch.equal(got, expected)
