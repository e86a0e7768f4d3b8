"""Every family, on random checkpoints that transformers wrote, agrees with transformers."""

import copy
import functools
import shutil

import pytest
import torch
from harness.checkpoints import TINY, edit_config, heads, rope, write_tiny
from harness.gpu import require_dtype
from harness.parity import Run, check_float32, check_half, run_tiny
from harness.reference import Reference
from harness.server import Server

HALF_DTYPES = ["bfloat16", "float16"]


def llama3_rope(original):
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return rope("llama3", 5e5, factor=8.0, original_max_position_embeddings=original, **bands)


CASES = {
    "llama-llama3-tied": {
        **heads(6, 2, 64),
        **llama3_rope(original=128),
        "hidden_size": 168,
        "tie_word_embeddings": True,
    },
    "llama-linear-biases-old": {
        **heads(2, 2, 128),
        **rope("linear", 2e4, factor=2.5),
        "hidden_size": 256,
        "attention_bias": True,
        "mlp_bias": True,
        "rms_norm_eps": 1e-2,
        "stored": "float16",
        "old_config": True,
    },
    "mistral-window-sharded": {**heads(4, 1, 128), "sliding_window": 100, "sharded": True},
    "mistral-no-window-old": {
        **heads(8, 1, 64),
        **rope("default", 1e6),
        "sliding_window": None,
        "hidden_act": "gelu_pytorch_tanh",
        "stored": "float32",
        "old_config": True,
    },
    "qwen2-yarn-late-window-old": {
        **heads(7, 1, 64),
        **rope("yarn", 1e6, factor=4.0, original_max_position_embeddings=128),
        "hidden_size": 448,
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 1,
        "tie_word_embeddings": True,
        "old_config": True,
    },
    "qwen3-mixed-layers": {
        **heads(4, 2, 128),
        "num_hidden_layers": 3,
        "use_sliding_window": True,
        "sliding_window": 64,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "qwen3-yarn-biases-sharded": {
        **heads(5, 1, 64),
        **rope(
            "yarn",
            1e4,
            factor=8.0,
            original_max_position_embeddings=64,
            beta_fast=8,
            beta_slow=2,
            truncate=False,
            mscale=1.5,
            mscale_all_dim=0.5,
        ),
        "attention_bias": True,
        "stored": "float16",
        "sharded": True,
    },
    "gpt2-tied": {"stored": "float32"},
    "gpt2-untied-old": {
        "hidden_size": 256,
        "n_inner": 328,
        "tie_word_embeddings": False,
        "reorder_and_upcast_attn": True,
        "old_config": True,
    },
}

# Llama-3.1-8B but for its depth. The CPU takes the same path at a width that it finishes quickly.
LONG_PROMPT_TOKENS = 4300
LONG = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, **llama3_rope(original=8192)}
LONG_SIZES = {
    "cuda": {
        **heads(32, 8, 128),
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "vocab_size": 128256,
        "outlier_channels": [788, 1384, 2533, 4062],
    },
    "cpu": {**heads(1, 1, 128), "hidden_size": 128, "outlier_channels": [77]},
}


def write_case(folder, case):
    return write_tiny(folder, case.split("-")[0], **copy.deepcopy(CASES[case]))


@pytest.mark.parametrize("case", CASES)
def test_float32(warploom, tmp_path, case, report):
    check_float32(run_tiny(warploom, write_case(tmp_path, case), "cpu", "float32"), report)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_half_precision(warploom, tmp_path, device, dtype, case, report):
    require_dtype(device, dtype)
    check_half(run_tiny(warploom, write_case(tmp_path, case), device, dtype), dtype, report)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_long_prompt_with_outliers(warploom, tmp_path, device, dtype, report):
    require_dtype(device, dtype)
    settings = copy.deepcopy(LONG | LONG_SIZES[device])
    folder = write_tiny(tmp_path / "model", "llama", device=device, **settings)
    try:
        flags = ["--max-model-len", 4608, "--kv-cache-tokens", 8192, "--max-num-seqs", 4]
        server = Server(warploom, folder, "--device", device, "--dtype", dtype, *flags)
        vocabulary = (TINY | settings)["vocab_size"]
        reference = functools.partial(Reference, folder, device=device)
        run = Run(server, reference, vocabulary, [LONG_PROMPT_TOKENS, 200])
        check_half(run, dtype, report)
    finally:
        shutil.rmtree(folder)  # Gigabytes, which pytest would keep.
        torch.cuda.empty_cache()  # Other tests share the card.


# Configs that transformers reads but would not write.
EDITS = {
    "mistral-layer-types": {
        "sliding_window": 40,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen2-window-switched-off": {"sliding_window": 16, "max_window_layers": 0},
    "qwen3-yarn-added-by-hand": {
        "without": ["rope_parameters"],
        "rope_theta": 1000000,
        "original_max_position_embeddings": 128,
        "rope_scaling": {
            "type": "linear",
            "rope_type": "yarn",
            "factor": 4.0,
            "attention_factor": 1.3,
            "original_max_position_embeddings": 64,
        },
    },
    "llama-defaults": {"without": ["rope_parameters", "rms_norm_eps", "hidden_act", "dtype"]},
    "llama-tied-but-both-stored": {"tie_word_embeddings": True},
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_config(warploom, tmp_path, edit, report):
    edit_config(write_tiny(tmp_path, edit.split("-")[0]), **EDITS[edit])
    check_float32(run_tiny(warploom, tmp_path, "cpu", "float32"), report)
