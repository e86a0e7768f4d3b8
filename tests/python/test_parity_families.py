"""Gemma, Phi and Qwen's hybrids agree with transformers, in the files that it writes and others."""

import functools
import json

import pytest
import torch
from harness.checkpoints import TINY, edit_config
from harness.families import CASES, write_family
from harness.parity import (
    PROMPT_LENGTHS,
    TINY_FLAGS,
    Run,
    check_float32,
    check_half,
    run_tiny,
)
from harness.reference import Reference
from harness.server import Server, StartError
from safetensors.torch import load_file, save_file


def run_with(warploom, folder, *flags, source=None):
    server = Server(warploom, folder, "--device", "cpu", "--dtype", "float32", *TINY_FLAGS, *flags)
    reference = functools.partial(Reference, source or folder)
    return Run(server, reference, TINY["vocab_size"], PROMPT_LENGTHS)


@pytest.mark.parametrize("case", CASES)
def test_float32(warploom, tmp_path, case, report):
    check_float32(run_with(warploom, write_family(tmp_path, case)), report)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision(warploom, tmp_path, device, dtype, case, report):
    if (device, dtype) == ("cpu", "float16") and "multimodal" not in case:
        pytest.skip("the CPU's two 16-bit types differ only in kernels that other cases cover")
    folder = write_family(tmp_path, case, every_expert=True)
    check_half(run_tiny(warploom, folder, device, dtype), dtype, report)


SPREAD = [
    ("gemma2-caps-old", "--tensor-parallel-size 2 --pipeline-parallel-size 2"),
    ("gemma4-multimodal-shared-keys", "--tensor-parallel-size 2"),
    ("gemma4_text-experts", "--tensor-parallel-size 2 --enable-expert-parallel"),
    ("phi3-mini-window-old", "--tensor-parallel-size 2"),
    ("qwen3_next-dense-between-old", "--tensor-parallel-size 2"),
    ("qwen3_5-multimodal", "--tensor-parallel-size 2 --pipeline-parallel-size 2"),
]


@pytest.mark.parametrize(("case", "flags"), SPREAD)
def test_over_ranks(warploom, tmp_path, device, case, flags, report):
    folder = write_family(tmp_path, case, every_expert=device == "cuda")
    if device == "cpu":
        check_float32(run_with(warploom, folder, *flags.split(), "--threads", 1), report)
        return
    ranks = ",".join("0" * 2 ** flags.count("size 2"))
    server = Server(warploom, folder, "--devices", ranks, *TINY_FLAGS, *flags.split())
    reference = functools.partial(Reference, folder, device=device)
    check_half(Run(server, reference, TINY["vocab_size"], PROMPT_LENGTHS), "bfloat16", report)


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
