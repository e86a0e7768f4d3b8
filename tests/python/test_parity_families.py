"""Gemma, Phi and Qwen's hybrids agree with transformers, in the files that it writes and others."""

import functools
import json
import shutil

import pytest
import torch
from harness.checkpoints import TINY, edit_config, write_tiny
from harness.families import CASES, write_family
from harness.gpu import half_on, require_dtype
from harness.parity import (
    PROMPT_LENGTHS,
    TINY_FLAGS,
    Run,
    check_float32,
    check_half,
    run_tiny,
)
from harness.ranks import layout
from harness.reference import Reference
from harness.server import Server, StartError
from safetensors.torch import load_file, save_file


def run_with(warploom, folder, *flags, source=None, device="cpu"):
    dtype = "float32" if device == "cpu" else half_on(device)
    server = Server(warploom, folder, "--device", device, "--dtype", dtype, *TINY_FLAGS, *flags)
    reference = functools.partial(Reference, source or folder, device=device)
    return Run(server, reference, TINY["vocab_size"], PROMPT_LENGTHS)


@pytest.mark.parametrize("case", CASES)
def test_float32(warploom, tmp_path, case, report):
    check_float32(run_with(warploom, write_family(tmp_path, case)), report)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision(warploom, tmp_path, device, dtype, case, report):
    require_dtype(device, dtype)
    if (device, dtype) == ("cpu", "float16") and "multimodal" not in case:
        pytest.skip("the CPU's two 16-bit types differ only in kernels that other cases cover")
    folder = write_family(tmp_path, case, every_expert=True)
    check_half(run_tiny(warploom, folder, device, dtype), dtype, report)


SPREAD = [
    ("gemma2-caps-old", "tp2-pp2"),
    ("gemma4-multimodal-shared-keys", "tp2"),
    ("gemma4_text-experts", "tp2-ep"),
    ("phi3-mini-window-old", "tp2"),
    ("qwen3_next-dense-between-old", "tp2"),
    ("qwen3_5-multimodal", "tp2-pp2"),
]


@pytest.mark.parametrize(("case", "ranks"), SPREAD)
def test_over_ranks(warploom, tmp_path, device, case, ranks, report):
    folder = write_family(tmp_path, case, every_expert=device == "cuda")
    run = run_with(warploom, folder, *layout(ranks, device)[1], device=device)
    check_float32(run, report) if device == "cpu" else check_half(run, half_on(device), report)


@pytest.mark.parametrize(
    "case", ["gemma4-multimodal-shared-keys", "gemma2-caps-old", "qwen3_5_moe-multimodal-sharded"]
)
def test_fp8_weights_and_cache_stay_near(warploom, tmp_path, device, case, report):
    """FP8 has 4 bits fewer than BF16, so it may err 16 times as much. A fault errs far more."""
    folder = write_family(tmp_path, case, every_expert=True)
    flags = ["--quantization", "fp8", "--kv-cache-dtype", "fp8"]
    run = run_with(warploom, folder, *flags, device=device)
    theirs = (run.reference_logprobs("bfloat16") - run.exact).abs().mean().item()
    report(error=run.errors.mean().item(), ratio=run.errors.mean().item() / theirs)
    assert run.errors.mean() <= 16 * theirs


def test_gemma4_unified_under_a_doubled_prefix(warploom, tmp_path, report):
    settings = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 48}
    source = write_tiny(tmp_path / "source", "gemma4_unified", global_head_dim=128, **settings)
    folder = shutil.copytree(source, tmp_path / "doubled")
    tensors = load_file(folder / "model.safetensors")
    doubled = {
        name.replace("language_model.", "language_model." * 2): tensors[name] for name in tensors
    }
    assert doubled.keys() != tensors.keys()
    save_file(doubled, folder / "model.safetensors")
    check_float32(run_with(warploom, folder, source=source), report)


def test_a_short_context_takes_the_short_factors(warploom, tmp_path, report):
    write_family(tmp_path, "phi3-partial-tied", original_max_position_embeddings=400)
    check_float32(run_with(warploom, tmp_path, "--max-model-len", 400), report)


def test_experts_load_both_stacked_and_one_by_one(warploom, tmp_path, report):
    source = write_family(tmp_path / "source", "gemma4_text-experts")
    folder = write_family(tmp_path / "apart", "gemma4_text-experts")
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        module, _, stack = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for index, expert in enumerate(tensors.pop(name)):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{module}.{index}.{part}.weight"] = weight.clone()
    save_file(tensors, folder / "model.safetensors")
    check_float32(run_with(warploom, folder, source=source), report)


def test_gemma4_as_first_published(warploom, tmp_path, report):
    """Global heads have keys of their own in the config, and shared layers unused weights."""
    folder = write_family(tmp_path, "gemma4-multimodal-shared-keys")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    for key in ("per_layer_config", "rope_parameters", "head_dim", "hidden_activation"):
        del text[key]
    edit_config(folder, text_config=text | {"global_head_dim": 512})
    tensors = load_file(folder / "model.safetensors")
    tensors["model.language_model.layers.4.self_attn.k_norm.weight"] = torch.ones(512)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    check_float32(run_with(warploom, folder), report)


@pytest.mark.parametrize(
    ("case", "flags", "message"),
    [
        ("gemma4-multimodal-shared-keys", "--pipeline-parallel-size 2", "late layers read"),
        ("gemma4_text-experts", "--tensor-parallel-size 3", "splits them all evenly"),
        ("qwen3_next-dense-between-old", "--pipeline-parallel-size 2", "only recurrent layers"),
        ("qwen3_next-dense-between-old", "--tensor-parallel-size 4", "2 recurrent key heads"),
    ],
)
def test_a_split_that_cannot_work_is_refused(warploom, tmp_path, case, flags, message):
    server = Server(warploom, write_family(tmp_path, case), "--device", "cpu", *flags.split())
    with pytest.raises(StartError, match=message), server:
        pass
