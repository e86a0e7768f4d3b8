"""8-bit weights, inputs and cache agree with transformers when it rounds in the same places.

Rounding to 8 bits turns the least difference into a whole step now and then, and attention carries
it to the later tokens. So even in FP32 a sequence agrees closely only up to its first such step.
After it, it must still be far closer than a reference that does not round.
"""

import functools
import re
import shutil
from dataclasses import replace

import pytest
import torch
from harness.checkpoints import TINY, heads, latent_heads, write_tiny
from harness.gpu import half_on, has_float8
from harness.parity import TINY_FLAGS, Run, check_half
from harness.quantized import (
    DEEPSEEK,
    LAYER_MATRICES,
    Format,
    QuantizedReference,
    Scheme,
    write_float8,
    write_mxfp4,
)
from harness.ranks import layout
from harness.server import Server

CLOSE = 1e-4
MIN_CLOSE_SHARE = 0.03  # Of the tokens. By chance, ten times fewer are so close.
MAX_RATIO_TO_UNROUNDED = 0.5  # Of mean errors.
PROMPT_LENGTHS = [3, 5, 9, 70, 200]

INPUT_SCALES = {"_proj$": "_proj.input_scale"}


def compressed_tensors(weights, inputs, **settings):
    def scheme(given):
        return given and {"num_bits": 8, "type": "float", "symmetric": True} | given

    group = {"targets": ["Linear"], "weights": scheme(weights), "input_activations": scheme(inputs)}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
        "quantization_status": "compressed",
    } | settings


FORMATS = {
    "deepseek": Format(DEEPSEEK, "block"),
    "qwen3": Format(DEEPSEEK, "block", dtype=torch.bfloat16),
    "ue8m0": Format(DEEPSEEK | {"scale_fmt": "ue8m0"}, "block", dtype=torch.float8_e8m0fnu),
    "autofp8": Format(
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
        "tensor",
        "weight_scale",
        shape=(),
        unused=INPUT_SCALES | {"k_proj$": "kv_scale"},
    ),
    "compressed-tensor": Format(
        compressed_tensors(
            {"strategy": "tensor"},
            {"strategy": "tensor", "dynamic": False},
            format="naive-quantized",
            kv_cache_scheme={"num_bits": 8, "type": "float", "strategy": "tensor"},
        ),
        "tensor",
        "weight_scale",
        torch.bfloat16,
        shape=(1,),
        unused=INPUT_SCALES | {r"([kv])_proj$": r"\1_scale"},
    ),
    "compressed-channel": Format(
        compressed_tensors({"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
        "row",
        "weight_scale",
        torch.bfloat16,
    ),
    "compressed-block": Format(
        compressed_tensors(
            {"strategy": "block", "block_structure": [128, 128]},
            {"strategy": "group", "group_size": 128, "dynamic": True},
        ),
        "block",
        "weight_scale",
        torch.float16,
    ),
    "compressed-weights-only-old": Format(
        compressed_tensors({"strategy": "channel"}, None, format="naive-quantized"),
        "row",
        "weight_scale",
        key="compression_config",
    ),
    "modelopt-old": Format(
        {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}},
        "tensor",
        "weight_scale",
        shape=(),
        key=None,
        unused=INPUT_SCALES | {r"([kv])_proj$": r"\1_proj.\1_scale"},
    ),
    "modelopt-channel": Format(
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        "row",
        "weight_scale",
        shape=(-1,),
    ),
    "fbgemm": Format({"quant_method": "fbgemm_fp8"}, "row", "weight_scale"),
}

# No width is a multiple of 128. Qwen2's one head of keys puts the values in mid-block.
MODELS = {
    "qwen3": {**heads(4, 2, 128), "hidden_size": 328, "intermediate_size": 448},
    "qwen2": {**heads(3, 1, 64), "hidden_size": 192, "intermediate_size": 320},
    "llama": {**heads(4, 2, 64), "hidden_size": 168, "intermediate_size": 200},
    "qwen3_moe": {
        "hidden_size": 168,
        "moe_intermediate_size": 72,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
        "decisive": True,
    },
    "deepseek_v3": {
        **latent_heads(2),
        "q_lora_rank": 160,
        "hidden_size": 224,
        "intermediate_size": 320,
        "moe_intermediate_size": 192,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "decisive": True,
    },
    "gpt_oss": {
        "hidden_size": 160,
        "intermediate_size": 96,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "decisive": True,
    },
}
BUT_THE_EXPANSION = {"stored": LAYER_MATRICES, "modules": r"((?<!kv_b)_proj|_with_mqa)$"}
ALL_BUT_TWO = r"(?<!0\.mlp\.down)(?<!1\.self_attn\.o)_proj$"
WITH_HEAD = r"(_proj|lm_head)$"
NO_MODULE = r"(?!)"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Gives a family's model in BF16."""
    return functools.cache(
        lambda family: write_tiny(tmp_path_factory.mktemp(family), family, **MODELS[family])
    )


@pytest.fixture
def run(warploom, original, tmp_path):
    """`weights` is one of FORMATS or a value of --quantization. `family` may end in -mxfp4.

    `stored` are the modules that the file has in FP8, and `modules` those that run in 8 bits.
    """

    def start(
        device,
        dtype,
        family,
        weights,
        *,
        cache="auto",
        modules=LAYER_MATRICES,
        stored=None,
        ranks=None,
    ):
        family, _, mxfp4 = family.partition("-")
        folder = source = original(family)
        flags = ["--device", device, "--dtype", dtype, "--kv-cache-dtype", cache, *TINY_FLAGS]
        settings = {"modules": modules, "float8_cache": cache == "fp8"}
        settings["rounds_inputs"] = has_float8(device)
        if ranks:
            flags += layout(ranks, device)[1]
        if mxfp4:
            source = shutil.copytree(source, tmp_path / "source")
            folder = write_mxfp4(source, tmp_path / "mxfp4")
        if form := FORMATS.get(weights):
            folder = tmp_path / "fp8"
            meant = write_float8(source, folder, form, stored or modules)
            scheme = Scheme(stored=meant, by_blocks=form.shared_by == "block", **settings)
        else:
            flags += ["--quantization", weights]
            scheme = Scheme(weights, **settings)
        server = Server(warploom, folder, *flags)

        def reference(dtype, **changes):
            return QuantizedReference(source, dtype, device, replace(scheme, **changes))

        result = Run(server, reference, TINY["vocab_size"], PROMPT_LENGTHS)
        experts = ", mxfp4 experts" if mxfp4 else ""
        assert re.search(f"{scheme.kind} weights{experts}(, {cache} cache)?\\) on ", server.log)
        return result

    return start


def check_float32(run, report):
    unrounded = run.reference_logprobs("float32", modules=NO_MODULE, float8_cache=False)
    close = (run.errors <= CLOSE).float().mean().item()
    ratio = (run.errors.mean() / (unrounded - run.exact).abs().mean()).item()
    report(close=close, ratio=ratio)
    assert close >= MIN_CLOSE_SHARE
    assert ratio <= MAX_RATIO_TO_UNROUNDED


@pytest.mark.parametrize("form", FORMATS)
def test_each_format_in_float32(run, form, report):
    check_float32(run("cpu", "float32", "qwen2", form), report)


SETTINGS = {
    "converted-fp8": ("llama", "fp8", {"cache": "fp8"}),
    "converted-int8": ("llama", "int8", {"modules": WITH_HEAD}),
    "fp8-head": ("llama", "compressed-channel", {"modules": WITH_HEAD}),
    "ignored-modules": ("qwen2", "deepseek", {"modules": ALL_BUT_TWO}),
    # What cannot be stacked in FP8 is widened.
    "ignored-keys": (
        "llama",
        "compressed-tensor",
        {"stored": "(?<!k)_proj$", "modules": "(?<![qkv])_proj$"},
    ),
    "gate-ends-within-a-run": (
        "llama",
        "deepseek",
        {"stored": LAYER_MATRICES, "modules": "(?<!gate)(?<!up)_proj$"},
    ),
    "experts-blocks-latent": ("deepseek_v3", "deepseek", BUT_THE_EXPANSION),
    "experts-converted-fp8-latent": (
        "deepseek_v3",
        "fp8",
        {"modules": BUT_THE_EXPANSION["modules"]},
    ),
    # Cut between blocks, a rank's inputs have the scales that they have in the whole.
    "blocks-on-ranks": ("qwen3", "deepseek", {"cache": "fp8", "ranks": "tp2"}),
    "rows-on-ranks": ("qwen3", "compressed-channel", {"modules": WITH_HEAD, "ranks": "tp2-pp2"}),
    "experts-blocks-on-ranks": ("deepseek_v3", "deepseek", BUT_THE_EXPANSION | {"ranks": "tp2-ep"}),
    "experts-converted-int8": ("qwen3_moe", "int8", {"modules": WITH_HEAD}),
    "experts-mxfp4-beside-int8": ("gpt_oss-mxfp4", "int8", {"modules": r"([qkvo]_proj|lm_head)$"}),
    "experts-clamped-converted-fp8": ("gpt_oss", "fp8", {}),
    "one-expert-ignored": (
        "qwen3_moe",
        "compressed-tensor",
        {"stored": r"(?<!experts\.2\.down)_proj$", "modules": "(?<!down)_proj$"},
    ),
}


@pytest.mark.parametrize("case", SETTINGS)
def test_settings_in_float32(run, case, report):
    family, weights, settings = SETTINGS[case]
    check_float32(run("cpu", "float32", family, weights, **settings), report)


HALF_CASES = {
    "blocks-128": ("bfloat16", "qwen3", "qwen3", {}),
    "blocks-64-cache": ("float16", "qwen2", "deepseek", {"cache": "fp8", "modules": ALL_BUT_TWO}),
    "rows-64-head": ("bfloat16", "llama", "compressed-channel", {"modules": WITH_HEAD}),
    "tensors-64": ("float16", "llama", "modelopt-old", {}),
    "converted-128-cache": ("bfloat16", "qwen3", "fp8", {"cache": "fp8"}),
    "experts-blocks-latent": ("bfloat16", "deepseek_v3", "deepseek", BUT_THE_EXPANSION),
    "blocks-on-ranks": ("bfloat16", "qwen3", "deepseek", {"ranks": "tp2-pp2"}),
    "experts-blocks-on-ranks": (
        "bfloat16",
        "deepseek_v3",
        "deepseek",
        BUT_THE_EXPANSION | {"ranks": "dp2-ep"},
    ),
    "experts-converted": ("bfloat16", "qwen3_moe", "fp8", {}),
    "experts-mxfp4-beside-fp8-cache": (
        "bfloat16",
        "gpt_oss-mxfp4",
        "fp8",
        {"cache": "fp8", "modules": "[qkvo]_proj$"},
    ),
    "experts-clamped-converted": ("bfloat16", "gpt_oss", "fp8", {}),
}


@pytest.mark.parametrize("case", HALF_CASES)
def test_half_precision(run, device, case, report):
    dtype, family, weights, settings = HALF_CASES[case]
    dtype = half_on(device, dtype)
    check_half(run(device, dtype, family, weights, **settings), dtype, report)


def test_int8_in_half_precision(run, report):
    check_half(run("cpu", "bfloat16", "qwen3", "int8", modules=WITH_HEAD), "bfloat16", report)
