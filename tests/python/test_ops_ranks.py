"""warploom.ops between processes, against PyTorch in FP64.

Every rank draws all ranks' inputs from the same seeds, so it knows what it must receive.
"""

import functools
import importlib
import os
import time

import pytest
import torch
import torch.distributed as dist
from harness.gpu import has_float8
from test_ops import BF16, DEVICE, SCALINGS, assert_close, captured, noise, operands

pytestmark = pytest.mark.gpu

HIDDEN, TOP_K, MAX_TOKENS = 384, 3, 1100
ROUNDS = 4


def draw_tokens(ranks, experts, most, turn):
    """For each rank x, its choices and their weights. One rank has none, and one expert many."""
    drawn = []
    for rank in range(ranks):
        count = 0 if rank == turn else most if rank == 0 else int(torch.randint(1, most, ()))
        scores = torch.rand(count, experts, device=DEVICE)
        scores[:, turn % experts] += 0.5
        indices = scores.topk(TOP_K).indices
        indices[torch.rand(count, TOP_K, device=DEVICE) < 0.1] = -1
        x = noise(count, HIDDEN, dtype=BF16)
        drawn.append((x, indices, torch.rand(count, TOP_K, device=DEVICE)))
    return drawn


def check_throughput_mode(ops, buffer, rank, ranks):
    held = 3
    for turn in range(ROUNDS):
        drawn = draw_tokens(ranks, held * ranks, MAX_TOKENS, turn)
        x, indices, weights = drawn[rank]
        all_x, all_indices, all_weights = map(torch.cat, zip(*drawn, strict=True))
        is_here = all_indices // held == rank
        comes = is_here.any(1)
        time.sleep(0.02 * (rank == turn % ranks))
        got = buffer.dispatch(
            ops.quantize(x) if turn % 2 else x, indices, weights, MAX_TOKENS, held * ranks
        )
        if turn % 2:
            codes, scales = ops.quantize(all_x[comes])
            assert torch.equal(got.x[0].float(), codes.float())
            assert torch.equal(got.x[1], scales)
        else:
            assert torch.equal(got.x, all_x[comes])
        assert torch.equal(got.topk_idx, (all_indices % held).where(is_here, -1)[comes])
        assert torch.equal(got.topk_weights, (all_weights * is_here)[comes])
        assert got.tokens_per_expert == [
            (all_indices == rank * held + i).sum() for i in range(held)
        ]

        out = buffer.combine(all_x[comes] * 2**rank, got.handle)
        factor = sum((indices // held == other).any(1) * 2**other for other in range(ranks))
        assert torch.equal(out, (x.double() * factor[:, None]).to(BF16))


def check_low_latency_mode(ops, buffer, rank, ranks):
    """A layer of experts, also as a graph that follows its inputs."""
    held, most = 4, 16
    experts = [ops.quantize(noise(HIDDEN, HIDDEN), per_row=True) for _ in range(held * ranks)]
    own = tuple(map(torch.stack, zip(*experts[rank * held :][:held], strict=True)))
    matrices = torch.stack([codes.double() * scales for codes, scales in experts])

    def layer(x, indices, weights):
        rows, counts, handle, hook = buffer.low_latency_dispatch(
            x, indices, most, held * ranks, return_recv_hook=True
        )
        with pytest.raises(ValueError, match="hook"):
            buffer.low_latency_dispatch(x, indices, most, held * ranks)
        hook()
        results = ops.grouped_gemm_masked(rows, own, counts, most)
        out, hook = buffer.low_latency_combine(results, weights, handle, return_recv_hook=True)
        hook()
        return out, counts

    def check(drawn, out, counts):
        x, indices, weights = drawn[rank]
        everyone = torch.cat([indices for _, indices, _ in drawn])
        assert counts.tolist() == [(everyone == rank * held + i).sum() for i in range(held)]
        codes, scales = ops.quantize(x)
        values = codes.double() * scales.repeat_interleave(128, 1)
        results = torch.einsum("tknh,th->tkn", matrices[indices], values)
        expected = (results * (weights * (indices >= 0))[..., None]).sum(1)
        chooses = (indices >= 0).any(1)
        assert not out[~chooses].any()
        if chooses.any():
            assert_close(out[chooses], expected[chooses], 2)

    for turn in range(ROUNDS):
        drawn = draw_tokens(ranks, held * ranks, most, turn)
        time.sleep(0.02 * (rank == turn % ranks))
        check(drawn, *layer(*drawn[rank]))

    drawn = draw_tokens(ranks, held * ranks, most, -1)
    graph, results = captured(functools.partial(layer, *drawn[rank]))
    for _, indices, _ in drawn:
        indices.copy_(indices.flip(0))
    graph.replay()
    check(drawn, *results)

    x, indices, weights = drawn[rank]
    rows, _, handle, _ = buffer.low_latency_dispatch(x, indices, most, held * ranks, use_fp8=False)
    out, _ = buffer.low_latency_combine(rows, torch.ones_like(weights), handle)
    assert torch.equal(out, (x.double() * (indices >= 0).sum(1, keepdim=True)).to(BF16))
    buffer.low_latency_dispatch(x, indices, most, held * ranks)
    with pytest.raises(ValueError, match="expired"):
        buffer.low_latency_combine(rows, weights, handle)


def rows_of(operand, rows):
    return tuple(part[rows] for part in operand) if isinstance(operand, tuple) else operand[rows]


def check_products(ops, buffer, rank, ranks):
    for scaling in SCALINGS:
        for own in 5, 1300:
            mine, n, k = slice(rank * own, (rank + 1) * own), 328, 640
            (a, a_values), (b, b_values) = operands(scaling, (ranks * own, k), (n, k))
            gathered = buffer.all_gather_gemm(rows_of(a, mine), b)
            assert_close(gathered, a_values @ b_values.T)
            assert torch.equal(gathered, ops.gemm(a, b))

            pairs = [list(operands(scaling, (ranks * own, k), (n, k))) for _ in range(ranks)]
            (a, _), (b, _) = pairs[rank]
            expected = sum(x[mine] @ weight.T for (_, x), (_, weight) in pairs)
            assert_close(buffer.gemm_reduce_scatter(a, b), expected, 2)


def check_grouped_products(ops, buffer, rank, ranks):
    experts, own, n, k = 5, 300, 320, 384
    tokens, mine = ranks * own, slice(rank * own, (rank + 1) * own)
    chosen = torch.rand(tokens, experts, device=DEVICE).topk(TOP_K).indices
    m_indices, places = [], torch.empty_like(chosen)
    for expert in range(experts):
        count = int((chosen == expert).sum())
        places[chosen == expert] = len(m_indices) + torch.randperm(count, device=DEVICE)
        m_indices += [expert] * count + [-1] * (-count % 128)
    m_indices = torch.tensor(m_indices, device=DEVICE)
    weights = torch.rand(tokens, TOP_K, device=DEVICE)

    def of_choices(rows, matrices):
        """[tokens, top_k, N] for rows [tokens, top_k, K]."""
        every = torch.einsum("tkh,gnh->tkgn", rows, matrices)
        return every.take_along_dim(chosen[..., None, None], 2)[:, :, 0]

    for scaling in SCALINGS:
        (a, a_values), (b, b_values) = operands(scaling, (tokens, k), (experts, n, k))
        got = buffer.all_gather_grouped_gemm(rows_of(a, mine), b, m_indices, places)
        assert_close(got[places], of_choices(a_values[:, None].expand(-1, TOP_K, -1), b_values))

        pairs = [
            list(operands(scaling, (len(m_indices), k), (experts, n, k))) for _ in range(ranks)
        ]
        (a, _), (b, _) = pairs[rank]
        results = sum(of_choices(x[places], weight) for (_, x), (_, weight) in pairs)
        got = buffer.grouped_gemm_reduce_scatter(a, b, m_indices, places, weights)
        assert_close(got, (results * weights[..., None]).sum(1)[mine], 2)


def check_refusals(ops, buffer, rank, ranks):
    x, indices = noise(4, HIDDEN, dtype=BF16), torch.zeros(4, 2, dtype=torch.int64, device=DEVICE)
    for arguments, cause in [
        ((x, indices, 3, ranks), "max_tokens is 3"),
        ((x, indices, 4, ranks + 1), "num_experts must be a multiple"),
        ((x, indices, 10**6, ranks), "raise num_bytes"),
        ((x, indices[:3], 4, ranks), "topk_idx must have shape"),
        ((x.float(), indices, 4, ranks), "x must be a tensor of bfloat16"),
        ((x, indices.cpu(), 4, ranks), "topk_idx is not on a GPU"),
    ]:
        with pytest.raises(ValueError, match=cause):
            buffer.low_latency_dispatch(*arguments)
    with pytest.raises(ValueError, match="M = 5, which must be a multiple"):
        buffer.gemm_reduce_scatter(noise(5, 64), noise(8, 64))
    weights = torch.ones(4, 2, device=DEVICE)
    with pytest.raises(ValueError, match="topk_weights must have topk_idx's shape"):
        buffer.dispatch(x, indices, weights[:, :1], 4, ranks)
    with pytest.raises(ValueError, match="the ranks differ in max_tokens"):
        buffer.dispatch(x, indices, weights, 4 + rank, ranks)
    with pytest.raises(ValueError, match="num_bytes must be the same"):
        ops.Buffer(None, 1024 + rank)
    with pytest.raises(ValueError, match="rank 1: the GPU has no room"):
        ops.Buffer(None, 1 << 50 if rank == 1 else 1024)


def run_rank(rank, ranks, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    torch.cuda.set_device(rank if ranks <= int(os.environ.get("WARPLOOM_TEST_GPUS", "1")) else 0)
    torch.manual_seed(0)
    ops = importlib.import_module("warploom.ops")
    with ops.Buffer(None, 32 << 20) as buffer:
        check_refusals(ops, buffer, rank, ranks)
        check_throughput_mode(ops, buffer, rank, ranks)
        if has_float8(DEVICE):
            check_low_latency_mode(ops, buffer, rank, ranks)
        check_products(ops, buffer, rank, ranks)
        check_grouped_products(ops, buffer, rank, ranks)
    with pytest.raises(ValueError, match="closed"):
        buffer.all_gather_gemm(noise(4, 64), noise(8, 64))
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_buffer(wl, gpu, tmp_path, ranks):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    torch.multiprocessing.spawn(run_rank, (ranks, tmp_path / "store"), ranks)
