"""The families with experts agree with transformers, and with themselves in any batch."""

import copy
import functools
import random

import pytest
import torch
from harness.checkpoints import TINY, edit_config, heads, latent_heads, rope, write_tiny
from harness.gpu import half_on
from harness.parity import Run, check_float32, check_half, run_tiny
from harness.quantized import DEEPSEEK, Format, write_float8, write_mxfp4
from harness.reference import Reference
from harness.routing import expert_loads
from harness.server import Server
from safetensors.torch import load_file, save_file


def yarn(theta, **settings):
    return rope("yarn", theta, factor=8.0, original_max_position_embeddings=64, **settings)


def groups(count, kept):
    return {"n_group": count, "topk_group": kept}


# These run on every back end. A case that names MXFP4 is stored so.
CASES = {
    "qwen3_moe-dense-between-old": {
        **heads(4, 2, 128),
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "hidden_size": 168,
        "moe_intermediate_size": 72,
        "num_experts": 20,
        "num_experts_per_tok": 5,
        "norm_topk_prob": True,
        "old_config": True,
    },
    "mixtral-window-sharded": {
        "intermediate_size": 264,
        "sliding_window": 100,
        "stored": "float16",
        "sharded": True,
    },
    "deepseek_v2-yarn-groups-old": {
        **latent_heads(3),
        **yarn(1e4, mscale=0.707, mscale_all_dim=0.707),
        **groups(4, 2),
        "q_lora_rank": None,
        "hidden_size": 168,
        "moe_intermediate_size": 88,
        "first_k_dense_replace": 1,
        "n_routed_experts": 12,
        "num_experts_per_tok": 4,
        "topk_method": "group_limited_greedy",
        "routed_scaling_factor": 2.0,
        "old_config": True,
    },
    "deepseek_v3-yarn-low-rank-queries": {
        **latent_heads(4),
        **yarn(1e4, mscale=1.0, mscale_all_dim=0.5),
        **groups(4, 2),
        "q_lora_rank": 72,
        "moe_intermediate_size": 136,
        "first_k_dense_replace": 0,
        "n_routed_experts": 16,
        "num_experts_per_tok": 3,
    },
    "gpt_oss-mxfp4-old": {
        **heads(8, 1, 64),
        **yarn(1.5e5, truncate=False),
        "hidden_size": 160,
        "intermediate_size": 224,
        "sliding_window": 40,
        "num_local_experts": 8,
        "old_config": True,
    },
    "gpt_oss-unquantized": {
        **yarn(1.5e5),
        "hidden_size": 136,
        "layer_types": ["full_attention", "sliding_attention"],
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
    },
}
ODD_DEEPSEEK = {
    **latent_heads(3, rank=37, rotary=10, plain=21, value=13),
    "hidden_size": 75,
    "moe_intermediate_size": 27,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "first_k_dense_replace": 1,
    "attention_bias": True,
    "rms_norm_eps": 1e-2,
}
CPU_CASES = {
    "qwen3_moe-every-other-window": {
        "num_hidden_layers": 3,
        "decoder_sparse_step": 2,
        "moe_intermediate_size": 33,
        "num_experts": 3,
        "num_experts_per_tok": 3,
        "use_sliding_window": True,
        "sliding_window": 50,
        "max_window_layers": 48,
    },
    "deepseek_v2-odd-biases": {
        **ODD_DEEPSEEK,
        **latent_heads(3, rank=38, rotary=10, plain=22, value=13),  # Its RoPE needs even offsets.
        "q_lora_rank": None,
        "mlp_bias": True,
    },
    "deepseek_v3-odd-nothing-shared": {
        **ODD_DEEPSEEK,
        **groups(1, 1),
        "q_lora_rank": 19,
        "n_shared_experts": 0,
        "norm_topk_prob": False,
    },
    "gpt_oss-odd": {
        **yarn(1.5e5),
        "hidden_size": 75,
        "intermediate_size": 67,
        "num_local_experts": 3,
        "num_experts_per_tok": 1,
        "attention_bias": False,
    },
}
# FP16 runs the same code on other types, so a case for each kind of product and attention does.
HALF_CASES = [
    *((case, "bfloat16") for case in CASES),
    ("deepseek_v3-yarn-low-rank-queries", "float16"),
    ("gpt_oss-mxfp4-old", "float16"),
]


def write_case(folder, case, **changes):
    """Returns the folder to serve, and that of the same model for transformers."""
    settings = copy.deepcopy((CASES | CPU_CASES)[case] | changes)
    source = write_tiny(folder / "source", case.split("-")[0], **settings)
    return write_mxfp4(source, folder / "mxfp4") if "mxfp4" in case else source, source


def run_case(warploom, folders, device, dtype):
    served, source = folders
    reference = functools.partial(Reference, source, device=device)
    return run_tiny(warploom, served, device, dtype, reference)


@pytest.mark.parametrize("case", CASES | CPU_CASES)
def test_float32(warploom, tmp_path, case, report):
    check_float32(run_case(warploom, write_case(tmp_path, case), "cpu", "float32"), report)


@pytest.mark.parametrize(("case", "dtype"), HALF_CASES)
def test_half_precision(warploom, tmp_path, device, case, dtype, report):
    """In the first layer with experts, one starves and another takes every token."""
    dtype = half_on(device, dtype)
    served, source = write_case(tmp_path, case, decisive=True)
    loads = expert_loads(source, list(range(TINY["vocab_size"])))
    assert (min(loads[0]), max(loads[0])) == (0, TINY["vocab_size"])
    assert sum(load > 0 for load in loads[-1]) > len(loads[-1]) / 2
    check_half(run_case(warploom, (served, source), device, dtype), dtype, report)


# The heads of DeepSeek-V2-Lite, and one group of gpt-oss's.
LONG_CASES = {
    "deepseek_v2-yarn-groups-old": latent_heads(16) | {"hidden_size": 176},
    "gpt_oss-mxfp4-old": {},
}


@pytest.mark.parametrize("case", LONG_CASES)
def test_a_prompt_of_several_segments_and_steps(warploom, tmp_path, device, case, report):
    changes = LONG_CASES[case] | {"max_position_embeddings": 4096, "decisive": True}
    served, source = write_case(tmp_path, case, **changes)
    flags = ["--max-num-seqs", 4, "--max-num-batched-tokens", 1000, "--kv-cache-tokens", 4096]
    dtype = half_on(device)
    server = Server(warploom, served, "--device", device, "--dtype", dtype, *flags)
    reference = functools.partial(Reference, source, device=device)
    check_half(Run(server, reference, TINY["vocab_size"], [2200, 200]), dtype, report)


# Keys that published configs may lack, or that only their own code reads.
EDITS = {
    "mixtral-window-sharded": {"without": ["sliding_window", "rope_parameters", "rms_norm_eps"]},
    "gpt_oss-unquantized": {
        "without": ["layer_types", "sliding_window", "rope_parameters", "rms_norm_eps"],
        "experts_per_token": 4,
        "swiglu_limit": 7.0,
    },
    "deepseek_v3-yarn-low-rank-queries": {
        "without": ["norm_topk_prob", "routed_scaling_factor", "n_shared_experts", "kv_lora_rank"],
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
    },
}


@pytest.mark.parametrize("case", EDITS)
def test_edited_config(warploom, tmp_path, case, report):
    folders = write_case(tmp_path, case)
    edit_config(folders[0], **EDITS[case])
    check_float32(run_case(warploom, folders, "cpu", "float32"), report)


def test_a_draft_layer_is_skipped(warploom, tmp_path, report):
    folder, _ = write_case(tmp_path, "deepseek_v3-odd-nothing-shared")
    tensors = load_file(folder / "model.safetensors")
    for name in ("eh_proj.weight", "self_attn.o_proj.weight", "shared_head.norm.weight"):
        tensors[f"model.layers.2.{name}"] = torch.ones(3, 5)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    check_float32(run_tiny(warploom, folder, "cpu", "float32"), report)


class RenormalizingReference(Reference):
    """DeepSeek-V2's own code renormalizes in place of scaling. transformers ignores the key."""

    def __init__(self, folder, dtype):
        super().__init__(folder, dtype)
        self._model.model.layers[1].mlp.gate.register_forward_hook(
            lambda _, __, out: (out[0], out[1] / out[1].sum(-1, keepdim=True), out[2])
        )


def test_deepseek_v2_renormalizes_as_its_authors_do(warploom, tmp_path, report):
    changes = {"norm_topk_prob": True, "routed_scaling_factor": 3.0}
    folder, _ = write_case(tmp_path, "deepseek_v2-odd-biases", **changes)
    reference = functools.partial(RenormalizingReference, folder)
    check_float32(run_tiny(warploom, folder, "cpu", "float32", reference), report)


def complete(server, prompts):
    """Each prompt's new tokens and their logprobs."""
    choices = server.complete(
        prompt=prompts,
        max_tokens=90,
        temperature=0,
        ignore_eos=True,
        stop_token_ids=[0],  # A request of fixed length would wait for room, and not be preempted.
        logit_bias={"0": -100},
        logprobs=0,
        return_token_ids=True,
    )["choices"]
    return [(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in choices]


SAME_BITS_CASES = {
    "qwen3_moe": ("qwen3_moe-dense-between-old", None),
    "mixtral": ("mixtral-window-sharded", None),
    "deepseek_v2": ("deepseek_v2-yarn-groups-old", None),
    "deepseek_v3-fp8": ("deepseek_v3-yarn-low-rank-queries", Format(DEEPSEEK, "block")),
    "gpt_oss-mxfp4": ("gpt_oss-mxfp4-old", None),
}


@pytest.mark.parametrize("name", SAME_BITS_CASES)
def test_the_same_bits_however_a_request_is_served(warploom, tmp_path, device, name):
    case, float8 = SAME_BITS_CASES[name]
    # At this width, gate and up keep their blocks.
    folder, source = write_case(
        tmp_path, case, **({"moe_intermediate_size": 192} if float8 else {})
    )
    if float8:
        write_float8(source, folder := tmp_path / "fp8", float8)
    serve = functools.partial(Server, warploom, folder, "--device", device, "--max-num-seqs", 4)
    draw = random.Random(0)
    prompts = [draw.choices(range(TINY["vocab_size"]), k=length) for length in (150, 5, 60, 120)]

    with serve("--no-enable-prefix-caching", "--kv-cache-tokens", 2048) as server:
        alone = [complete(server, [prompt])[0] for prompt in prompts]
        assert complete(server, prompts) == alone
        next_turn = prompts[0] + alone[0][0] + prompts[1]
        next_turn_alone = complete(server, [next_turn])

    with serve("--max-num-batched-tokens", 24, "--kv-cache-tokens", 512) as server:
        for _ in range(2):  # In chunks, and then after a hit.
            assert complete(server, prompts[:1]) == alone[:1]
        assert server.metric("vllm:prefix_cache_hits_total") == 128
        assert complete(server, [next_turn]) == next_turn_alone
        assert complete(server, prompts) == alone
        assert server.metric("vllm:num_preemptions_total") > 0
