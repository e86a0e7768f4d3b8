"""Loading, seen from outside: failures reach the user, and weights are held once."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness.checkpoints import edit_config, write_tiny
from harness.server import Server

MB = 10**6
BENCH_MODELS = Path(__file__).resolve().parents[2] / "bench/models"


def second_shard(folder):
    return next(folder.glob("model-00002-*.safetensors"))


def cut_shard(folder):
    shard = second_shard(folder)
    shard.write_bytes(shard.read_bytes()[:-1])


DAMAGE = {
    "cut": (cut_shard, r"model-00002-\S+ is cut short.*download"),
    "missing": (lambda folder: second_shard(folder).unlink(), r"model-00002-\S+ is missing"),
    "other-family": (
        lambda folder: edit_config(folder, model_type="llama"),
        r"k_proj\.bias is left over",
    ),
    "other-size": (
        lambda folder: edit_config(folder, intermediate_size=256),
        r"gate_proj\.weight has shape \[200, 128\].*\[256, 128\]",
    ),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named(warploom, tmp_path, damage):
    spoil, message = DAMAGE[damage]
    spoil(write_tiny(tmp_path, "qwen2", sharded=True))
    command = [warploom, "serve", tmp_path, "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 1
    assert re.search(message, result.stderr), result.stderr


def test_random_weights_need_only_the_config_and_are_seeded(warploom, tmp_path):
    (write_tiny(tmp_path, "qwen3") / "model.safetensors").unlink()
    request = {"prompt": [5, 6, 7], "max_tokens": 8, "seed": 0, "ignore_eos": True, "logprobs": 0}
    runs = []
    for threads in (1, 2):
        flags = ["--random-weights", "--device", "cpu", "--threads", threads]
        with Server(warploom, tmp_path, *flags) as server:
            runs.append(server.complete(**request)["choices"][0]["logprobs"]["token_logprobs"])
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 8
    assert all(-9 < logprob < -5 for logprob in runs[0])  # Near log(1 / 1003), which is -6.9.


@pytest.mark.parametrize(
    ("model", "experts", "top_k"),
    [("qwen3-30b-a3b", 128, 8), ("gpt-oss-20b", 32, 4), ("deepseek-v2-lite", 64, 6)],
)
def test_random_weights_spread_tokens_over_experts(
    warploom, tmp_path, model, experts, top_k, report
):
    """At the model's depth, one prompt's tokens touch nearly as many as independent draws would."""
    shutil.copy(BENCH_MODELS / model / "config.json", tmp_path)
    widths = {"hidden_size": 256, "intermediate_size": 32, "moe_intermediate_size": 32}
    edit_config(tmp_path, vocab_size=4096, num_attention_heads=8, **widths)
    tokens = 16
    flags = ["--random-weights", "--device=cpu", "--json", "--phase=prefill", "--batch=1"]
    command = [warploom, "bench", "step", tmp_path, *flags, f"--length={tokens}"]
    result = subprocess.run(command, capture_output=True, timeout=300, check=True)
    share = json.loads(result.stdout)["experts_touched"] / (
        experts * (1 - (1 - top_k / experts) ** tokens)
    )
    report(share=share)
    assert share >= 0.9


@pytest.mark.parametrize(
    ("model", "dtype", "weight_bytes"),
    [("smollm", "bfloat16", 2 * 134_515_008), ("gpt2", "float32", 4 * 124_439_808)],
)
def test_weights_are_never_resident_twice(request, warploom, model, dtype, weight_bytes, report):
    folder = request.getfixturevalue(model)
    with Server(warploom, folder, "--device", "cpu", "--dtype", dtype) as server:
        server.complete(prompt="Once upon a time", max_tokens=8)
        process = Path("/proc") / str(server.process.pid)
        if "libasan" in (process / "maps").read_text():
            pytest.skip("a sanitizer's shadow memory counts as resident")
        peak = 1024 * int(re.search(r"VmHWM:\s+(\d+) kB", (process / "status").read_text())[1])
    report(peak_mb_over_weights=(peak - weight_bytes) / MB)
    assert peak <= weight_bytes + 150 * MB
