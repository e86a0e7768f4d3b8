"""`warploom inspect` says what a started engine then does."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from harness.checkpoints import latent_heads, write_tiny
from harness.families import write_family
from harness.server import Server
from harness.tiny import write_config
from test_hub import MODEL, hub, needed, shards  # noqa: F401

MODELS = Path(__file__).parents[2] / "bench/models"
H100_BYTES = 85_028_896_768
LOADED = re.compile(r"context (\d+) tokens, KV cache (\d+) tokens, (\d+) sequences and (\d+) tok")
MEMORY = re.compile(r"in bytes: weights (\d+), scratch (\d+), KV cache (\d+)")
SIZES = ["max_model_len", "kv_cache_tokens", "max_num_seqs", "max_num_batched_tokens"]
BYTES = ["weight_bytes", "scratch_bytes", "kv_cache_bytes"]
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def run(warploom, *arguments, **settings):
    command = [str(part) for part in (warploom, *arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **settings)


def inspect(warploom, *arguments, **settings):
    result = run(warploom, "inspect", *arguments, "--json", **settings)
    plan = json.loads(result.stdout)
    assert result.returncode == (0 if plan["runs"] else 1), result.stderr
    assert plan["runs"] or result.stderr.endswith(f"error: {plan['reason']}\n")
    return plan


def started(warploom, *arguments):
    with Server(warploom, *arguments) as server:
        numbers = LOADED.search(server.log).groups() + MEMORY.search(server.log).groups()
    return dict(zip(SIZES + BYTES, map(int, numbers), strict=True))


@pytest.fixture(scope="module")
def on_h100(warploom, tiny):
    def plan(folder, *flags):
        return inspect(warploom, folder, "--random-weights", "--gpu", "h100", *flags)

    if "this build has no GPU kernels" in plan(tiny).get("reason", ""):
        pytest.skip("this build cannot plan for a GPU")
    return plan


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    new = tmp_path_factory.mktemp
    return {
        "llama": write_tiny(new("llama"), "llama", intermediate_size=256),
        "latent": write_tiny(new("latent"), "deepseek_v2", **latent_heads(2), **EXPERTS),
        "hybrid": write_family(new("hybrid"), "qwen3_5-multimodal"),
    }


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("llama", ""),
        ("llama", "--quantization int4 --kv-cache-dtype fp8 --kv-cache-tokens 300"),
        ("llama", "--tensor-parallel-size 2 --data-parallel-size 2 --quantization int8"),
        ("llama", "--speculate draft --speculative-model FOLDER"),
        ("latent", "--max-num-seqs 3"),
        ("hybrid", "--max-num-seqs 4"),
    ],
)
def test_the_cpu_keeps_to_the_plan(warploom, folders, model, flags):
    folder = folders[model]
    flags = ["--device=cpu", *(folder if flag == "FOLDER" else flag for flag in flags.split())]
    plan = inspect(warploom, folder, *flags)
    assert (plan["format"], plan["from_config"]) == ("bfloat16", False)
    real = started(warploom, folder, *flags)
    assert {key: (plan | plan["ranks"][0])[key] for key in real} == real


@pytest.mark.parametrize(
    ("changes", "flags", "words"),
    [
        ({"model_type": "mamba"}, "", "supported type"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "", "bitsandbytes"),
        ({}, "--tensor-parallel-size 3", "--tensor-parallel-size"),
        ({}, "--max-model-len 512 --kv-cache-tokens 64 --data-parallel-size 2", "rank 0: "),
    ],
)
def test_a_refusal_is_that_of_serve(warploom, tmp_path, changes, flags, words):
    arguments = [write_config(tmp_path, **changes), "--random-weights", "--device=cpu"]
    arguments += flags.split()
    reason = inspect(warploom, *arguments)["reason"]
    assert words in reason
    assert run(warploom, "serve", "--port=0", *arguments).stderr.endswith(f"error: {reason}\n")


def test_an_id_is_planned_from_its_config(warploom, hub):  # noqa: F811
    result = run(warploom, "inspect", MODEL, "--device=cpu", env=hub.invocation()["env"])
    assert result.returncode == 0, result.stderr
    assert "by the config alone" in result.stdout
    assert "config.json" in hub.fetched()
    assert shards(hub.fetched()) == []


def test_an_unsupported_id_is_refused_before_its_weights(hub):  # noqa: F811
    config = json.loads(hub.files["config.json"]) | {"model_type": "mamba"}
    hub.files["config.json"] = json.dumps(config).encode()
    assert "supported type" in hub.run().stderr
    assert "config.json" in hub.fetched()
    assert shards(hub.fetched()) == []


def test_a_refused_option_still_describes_the_model(warploom, tiny):
    found = inspect(warploom, tiny, "--random-weights", "--device=cpu", "--max-num-seqs=0")
    assert (found["family"], "--max-num-seqs is 0" in found["reason"]) == ("llama", True)


def test_llama_8b_fills_its_share_of_an_h100(on_h100):
    plan = on_h100(MODELS / "llama-3.1-8b")
    [rank] = plan["ranks"]
    norms = 65 * 4096  # They are held in FP32, as are RoPE's 64 frequencies.
    assert rank["weight_bytes"] == 2 * 8_030_261_248 + 2 * norms + 4 * 64
    token_bytes = 32 * 2 * 8 * 128 * 2
    assert rank["kv_cache_bytes"] == plan["kv_cache_tokens"] * token_bytes
    assert 0 <= 0.95 * H100_BYTES - sum(rank.values()) < 64 * token_bytes


def test_llama_70b_needs_int4_or_two_h100s(on_h100):
    assert "does not fit" in on_h100(MODELS / "llama-3.1-70b")["reason"]
    assert on_h100(MODELS / "llama-3.1-70b", "--tensor-parallel-size=2")["runs"]
    assert on_h100(MODELS / "llama-3.1-70b-int4")["kv_cache_tokens"] >= 65536


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"head_dim": 32}, "head_dim of 64"),
        ({"intermediate_size": 100}, "multiples of 8"),
        ({"model_type": "gemma2", "head_dim": 64, "num_key_value_heads": 1}, "capped scores"),
    ],
)
def test_shapes_that_a_gpu_refuses(on_h100, tmp_path, changes, words):
    assert words in on_h100(write_config(tmp_path, **changes))["reason"]


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_a_gpu_has_at_least_the_planned_tokens(warploom, gpu, tmp_path):
    folder = write_config(tmp_path, num_hidden_layers=8, head_dim=128, num_attention_heads=8)
    flags = ["--random-weights", "--device=cuda", "--gpu-memory-utilization=0.2"]
    plan = inspect(warploom, folder, *flags)
    real = started(warploom, folder, *flags)
    assert plan["ranks"][0]["weight_bytes"] == real["weight_bytes"]
    assert plan["kv_cache_tokens"] <= real["kv_cache_tokens"] <= 1.02 * plan["kv_cache_tokens"]
