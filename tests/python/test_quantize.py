"""`warploom quantize` writes what transformers loads, and never leaves half of it."""

import json
import re
import resource
import signal
import subprocess

import pytest
import torch
import transformers
from harness.checkpoints import TINY, heads, write_tiny
from harness.parity import PROMPT_LENGTHS, TINY_FLAGS, Run, check_half
from harness.quantized import QuantizedReference, Scheme
from harness.server import Server
from harness.updates import tensors_in
from safetensors.torch import save_file

# Of a matrix's norm. Rounding a bell curve to so many steps costs a little less.
MOST_ERROR = {"fp8": 0.03, "int8": 0.011, "int4": 0.11}
MODELS = {
    "llama": {"intermediate_size": 2048},  # So INT4 has both sizes of group.
    "qwen3_moe": {"moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2},
    "gemma3": {"intermediate_size": 200, **heads(2, 1, 64)},  # INT4 leaves down_proj as it is.
}


def quantize(warploom, source, output, kind="int4", *flags, **settings):
    command = [warploom, "quantize", source, "--quantization", kind, "--output", output, *flags]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=120, check=False, **settings
    )


def weights_in_transformers(folder, **settings):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **settings
    )
    assert not any(found.values()), found
    return dict(model.named_parameters())


def dequantized(folder):
    config = transformers.CompressedTensorsConfig(dequantize=True)
    with pytest.warns(UserWarning, match="already has a `quantization_config`"):
        return weights_in_transformers(folder, quantization_config=config)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {it: write_tiny(tmp_path_factory.mktemp(it), it, **MODELS[it]) for it in MODELS}


@pytest.mark.parametrize("kind", MOST_ERROR)
@pytest.mark.parametrize("family", MODELS)
def test_transformers_loads_it(warploom, originals, tmp_path, family, kind):
    source, output = originals[family], tmp_path / "new" / "folder"
    result = quantize(warploom, source, output, kind, "--max-shard-mb", "1")
    assert result.returncode == 0, result.stderr
    assert list(output.parent.iterdir()) == [output]
    generation = "generation_config.json"
    assert (output / generation).read_bytes() == (source / generation).read_bytes()
    stored = {name.removesuffix("_packed") for name in tensors_in(output)}
    assert stored >= set(tensors_in(source))

    loaded = dequantized(output)
    for name, weight in weights_in_transformers(source).items():
        converts = re.search(r"model\.layers\..*_proj(\.weight)?$", name) and "vision" not in name
        if converts and (kind != "int4" or weight.shape[-1] % 32 == 0):
            error = (loaded[name].float() - weight.float()).norm() / weight.float().norm()
            assert 0 < error < MOST_ERROR[kind], name
        else:
            assert torch.equal(loaded[name], weight), name


@pytest.mark.parametrize("kind", MOST_ERROR)
def test_it_means_the_same_to_both(warploom, originals, tmp_path, kind, report):
    source, output = originals["llama"], tmp_path / "out"
    quantize(warploom, source, output, kind, "--max-shard-mb", "1").check_returncode()
    assert (output / "model.safetensors.index.json").exists()
    weights = dequantized(output)
    meant = {it.removesuffix(".weight"): weights[it] for it in weights if it.endswith("j.weight")}

    def reference(dtype):
        rounded = "(?!)" if dtype == "float32" else "_proj$"
        scheme = Scheme("fp8" if kind == "fp8" else "int8", rounded, meant)
        return QuantizedReference(source, dtype, "cpu", scheme)

    server = Server(warploom, output, "--device", "cpu", *TINY_FLAGS)
    check_half(Run(server, reference, TINY["vocab_size"], PROMPT_LENGTHS), "bfloat16", report)
    assert f"{kind} weights" in server.log


def test_a_shard_with_only_a_tower_is_kept(warploom, originals, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    (source / "config.json").write_bytes((originals["gemma3"] / "config.json").read_bytes())
    tensors = tensors_in(originals["gemma3"])
    files = {it: "tower.safetensors" if "vision" in it else "text.safetensors" for it in tensors}
    for file in set(files.values()):
        save_file({it: tensors[it] for it in tensors if files[it] == file}, source / file)
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    quantize(warploom, source, tmp_path / "out", "fp8").check_returncode()
    assert set(tensors_in(tmp_path / "out")) > set(tensors)
    (source / "tower.safetensors").unlink()
    assert "tower.safetensors should hold" in quantize(warploom, source, tmp_path / "less").stderr


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def test_a_refusal_leaves_nothing(warploom, originals, tmp_path):
    done, parent = tmp_path / "done", tmp_path / "parent"
    quantize(warploom, originals["llama"], done).check_returncode()
    broken = write_tiny(tmp_path / "broken", "llama")
    tensors = tensors_in(broken)
    tensors["model.layers.1.self_attn.v_proj.weight"][5, 7] = torch.nan
    save_file({it: tensors[it].clone() for it in tensors}, broken / "new")
    (broken / "new").replace(broken / "model.safetensors")
    parent.mkdir()
    for source, kind, words, settings in [
        (done, "int8", "is quantized already", {}),
        (write_tiny(tmp_path / "gpt2", "gpt2"), "int4", "is stored transposed", {}),
        (broken, "int4", "v_proj.weight has a value that is not finite", {}),
        (broken, "fp8", "v_proj.weight has a value that is not finite", {}),
        (originals["llama"], "int4", "cannot write", {"preexec_fn": limit_file_size}),
    ]:
        result = quantize(warploom, source, parent / "out", kind, **settings)
        assert result.returncode == 1
        assert words in result.stderr
        assert not list(parent.iterdir())
    before = {path: path.read_bytes() for path in done.iterdir()}
    assert "exists already" in quantize(warploom, originals["llama"], done, "fp8").stderr
    assert before == {path: path.read_bytes() for path in done.iterdir()}
