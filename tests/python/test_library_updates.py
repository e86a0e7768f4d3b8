"""Weights from a trainer's tensors, through the Python package."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import test_adapters as adapters
import torch
from harness.checkpoints import write_tiny
from harness.updates import PROMPTS, SAMPLING, tensors_in, write_other
from test_server_updates import CASES

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/python/rollouts.py"
OPTIONS = {"max_num_seqs": 4, "kv_cache_tokens": 1024, "enable_sleep_mode": True}


def generated(wl, llm, **changes):
    outputs = llm.generate(PROMPTS, wl.SamplingParams(**SAMPLING | changes), use_tqdm=False)
    return [output.outputs for output in outputs]


def fresh(wl, folder, **options):
    with wl.LLM(folder, **OPTIONS, **options) as llm:
        return generated(wl, llm)


@pytest.mark.parametrize("case", CASES)
def test_tensors_one_module_at_a_time(wl, tmp_path, device, case):
    """So each part of a fused weight arrives alone, and so does each bias."""
    write, flags = CASES[case]
    options = {"device": device, "quantization": flags[1] if flags else None}
    old = write(tmp_path)
    new = write_other(old, tmp_path / "new")
    modules = {}
    for name, tensor in tensors_in(new).items():
        key = re.sub("_scale_inv$|_blocks$|_scales$", "", name)
        modules.setdefault(key, {})[name] = tensor.to(device)
    with wl.LLM(old, **OPTIONS, **options) as llm:
        generated(wl, llm)
        for tensors in modules.values():
            llm.update_weights(tensors, more_follow=True)
        with pytest.raises(RuntimeError, match="last part"):
            generated(wl, llm)
        llm.update_weights({}, version="step 7")
        assert llm.generate([1], use_tqdm=False)[0].weight_version == "step 7"
        assert generated(wl, llm) == fresh(wl, new, **options)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tied"), "qwen2", tie_word_embeddings=True)


def test_tensors_as_a_trainer_holds_them(wl, tied, tmp_path, device):
    new = write_other(tied, tmp_path / "new")
    tensors = {name: tensor.to(device).float() for name, tensor in tensors_in(new).items()}
    tensors = {n: t.t().contiguous().t().requires_grad_() for n, t in tensors.items()}
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    last = tensors.popitem()
    with wl.LLM(tied, device=device, **OPTIONS) as llm:
        llm.sleep(2)
        llm.wake_up(["weights"])
        llm.update_weights(iter(tensors.items()))
        assert llm.is_sleeping()
        llm.wake_up()
        with pytest.raises(RuntimeError, match=r"lack model.embed_tokens.weight \(1 "):
            generated(wl, llm)
        llm.update_weights([last])
        assert generated(wl, llm) == fresh(wl, new, device=device)


def test_a_bad_tensor_stops_the_whole_update(wl, tied):
    tensors = tensors_in(tied)
    norm, embedding = tensors["model.norm.weight"], tensors["model.embed_tokens.weight"]
    good = ("model.layers.0.mlp.up_proj.weight", torch.zeros(200, 128))
    faults = {
        "model.norm.weight": [("model.norm.weight", norm[1:])],
        "module.norm": [("module.norm", norm)],
        "given twice": [good],
        "must be bfloat16": [("model.norm.weight", norm.long())],
        "ties them": [("model.embed_tokens.weight", embedding), ("lm_head.weight", -embedding)],
    }
    with wl.LLM(tied, device="cpu", **OPTIONS) as llm:
        before = generated(wl, llm)
        for cause, given in faults.items():
            with pytest.raises(ValueError, match=cause):
                llm.update_weights([good, *given])
        with pytest.raises(TypeError, match=r"model\.norm\.weight"):
            llm.update_weights({"model.norm.weight": "ones"})
        with pytest.raises(ValueError, match="heap"):
            llm.sleep(tags=["heap"])
        assert generated(wl, llm) == before


def test_rescoring_gives_the_sampling_logprobs(wl, tied, device):
    with wl.LLM(tied, device=device, **OPTIONS) as llm:
        for prompt, [reply] in zip(PROMPTS, generated(wl, llm, max_tokens=100), strict=True):
            scoring = wl.SamplingParams(max_tokens=0, prompt_logprobs=2)
            [scored] = llm.generate(prompt + list(reply.token_ids), scoring, use_tqdm=False)
            assert scored.prompt_logprobs[len(prompt) :] == reply.logprobs


def test_an_adapter_outlasts_sleep_and_updates(wl, tied, tmp_path, device):
    adapters.write_adapter(tied, tmp_path)
    with wl.LLM(tied, device=device, enable_lora=True, **OPTIONS) as llm:
        llm.load_adapter("one", tmp_path)
        expected = generated(wl, llm, adapter="one")
        assert expected != generated(wl, llm)
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights()
        assert generated(wl, llm, adapter="one") == expected
        llm.unload_adapter("one")
        with pytest.raises(ValueError, match="no adapter named 'one'"):
            generated(wl, llm, adapter="one")


@pytest.mark.usefixtures("wl")
def test_the_example_samples_from_what_it_trains(smollm, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rollouts.py", str(smollm), "2"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    lines = re.findall(r"weights (\d+): .* by (\S+)", capsys.readouterr().out)
    assert [version for version, _ in lines] == ["0", "1"]
    assert all(float(gap) < 0.05 for _, gap in lines)
