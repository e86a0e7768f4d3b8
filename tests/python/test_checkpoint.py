"""Loading, seen from outside: failures reach the user, and weights are held once."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from harness.checkpoints import edit_config, write_tiny
from harness.server import Server
from harness.tiny import write_config

MB = 10**6
BENCH_MODELS = Path(__file__).resolve().parents[2] / "bench/models"
TOKENIZER = Path(__file__).parents[1] / "text/data/byte_level/tokenizer.json"
GGUF = b"GGUF\3\0\0\0" + bytes(16)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def second_shard(folder):
    return next(folder.glob("model-00002-*.safetensors"))


def cut_shard(folder):
    shard = second_shard(folder)
    shard.write_bytes(shard.read_bytes()[:-1])


DAMAGE = {
    "cut": (cut_shard, r"model-00002-\S+ is cut short.*download"),
    "missing": (lambda folder: second_shard(folder).unlink(), r"model-00002-\S+ is missing"),
    "pointer": (
        lambda folder: second_shard(folder).write_text(POINTER),
        r"model-00002-\S+ is a Git LFS pointer.*git lfs pull",
    ),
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


def run(warploom, model):
    command = [warploom, "run", model, "Hello", "--max-tokens=16", "--seed=1", "--device=cpu"]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=60, check=False)


GGUF_REMEDY = "is a GGUF file.*made from"
PICKLE_REMEDY = "is not read, as a pickle.*save_pretrained"
OTHER_FORMATS = {
    "gguf": ("модель-Q4_K_M.gguf", lambda path: path.write_bytes(GGUF), GGUF_REMEDY),
    "pickle": ("pytorch_model.bin", lambda path: torch.save({}, path), PICKLE_REMEDY),
    "old-pickle": (
        "consolidated.00.pth",
        lambda path: torch.save({}, path, _use_new_zipfile_serialization=False),
        PICKLE_REMEDY,
    ),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("kind", OTHER_FORMATS)
def test_another_format_is_named(warploom, tmp_path, kind):
    def assert_names(file, model):
        result = run(warploom, model)
        assert result.returncode == 1
        assert re.search(f"{re.escape(str(file))} {remedy}", result.stderr), result.stderr

    name, write, remedy = OTHER_FORMATS[kind]
    file = tmp_path / name
    write(file)
    assert_names(file, file)
    assert_names(file, tmp_path)
    write_config(tmp_path)
    assert_names(file, tmp_path)
    assert_names(file.rename(tmp_path / "model.safetensors"), tmp_path)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("chat"), "llama", sharded=True, vocab_size=288)
    shutil.copy(TOKENIZER, folder)
    (folder / "generation_config.json").write_text('{\n"temperature": 0.5\n}\n')
    (folder / "tokenizer_config.json").write_text('{\n"bos_token": "<s>"\n}\n')
    template = "{{ bos_token }}\n{% for m in messages %}\n«{{ m.content }}»\n{% endfor %}\n😀:\n"
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


@pytest.mark.sanitize
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_files_saved_on_windows_give_the_same_reply(warploom, chat_model, tmp_path, encoding):
    folder = shutil.copytree(chat_model, tmp_path / "模型 نموذج (copy)")
    for file in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        file.write_text("\ufeff" + file.read_text("utf-8"), encoding, newline="\r\n")
    original, saved = run(warploom, chat_model), run(warploom, folder)
    assert saved.returncode == 0, saved.stderr
    assert saved.stdout == original.stdout
    assert re.search(r"\[\d+ prompt tokens", original.stderr)[0] in saved.stderr


FAMILIES = "llama mistral qwen2 qwen3 gpt2 qwen3_moe mixtral deepseek_v2 deepseek_v3 gpt_oss"
FAMILIES += " gemma2 gemma3_text gemma4_text gemma4_unified_text"
FAMILIES += " phi3 qwen3_next qwen3_5_text qwen3_5_moe_text"


@pytest.mark.parametrize("family", FAMILIES.split())
def test_absent_keys_take_the_defaults_of_transformers(warploom, tmp_path, family):
    sizes = {"vocab_size": 64, "num_hidden_layers": 4, "hidden_size": 128}
    sizes |= {"intermediate_size": 32, "moe_intermediate_size": 8}
    if family.startswith("deepseek"):
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    if family == "gemma4_text":
        sizes |= {"num_hidden_layers": 7, "vocab_size_per_layer_input": 64}
    if family == "phi3":
        sizes |= {"pad_token_id": 0}
    if family == "gpt2":
        sizes = {"vocab_size": 64, "n_layer": 2, "n_embd": 96}
    written = transformers.AutoConfig.for_model(family, **sizes).to_json_string(use_diff=False)
    request = {"prompt": [5, 6, 7], "max_tokens": 4, "seed": 0, "ignore_eos": True, "logprobs": 0}
    flags = ["--random-weights", "--device=cpu", "--dtype=float32", "--kv-cache-tokens=128"]
    runs = []
    for config in (written, json.dumps({"model_type": family} | sizes)):
        (tmp_path / "config.json").write_text(config)
        with Server(warploom, tmp_path, *flags) as server:
            runs.append(server.complete(**request)["choices"][0]["logprobs"])
    assert runs[0] == runs[1]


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
