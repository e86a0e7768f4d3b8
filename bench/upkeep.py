"""Sleep, updates, adapters, drafts and the host cache on a GPU, with the installed wheel.

    python bench/upkeep.py bench/models/llama-3.1-8b [PART...] [--rounds N]

Weights are random. Times are medians, and it stops if a reply's bits change.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from warploom import LLM, SamplingParams

ADAPTERS, RANK, BATCH = 32, 16, 64
# How each differs from the model. The draft model has Llama-3.2-1B's sizes.
DRAFTERS: dict[str, dict[str, Any]] = {
    "none": {},
    "ngram": {},
    "eagle3": {"num_hidden_layers": 1, "draft_vocab_size": 32000},
    "draft": {
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "head_dim": 64,
    },
}


def prompt(tokens: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(1000, 30000), k=tokens)


def reply(llm: LLM, ids: list[int], **fields: Any) -> Any:
    usual: dict[str, Any] = {"max_tokens": 1, "ignore_eos": True, "seed": 0, "logprobs": 1}
    return llm.generate(ids, SamplingParams(**usual | fields), use_tqdm=False)[0]


def timed(work: Callable[..., Any], *arguments: Any, **named: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work(*arguments, **named)
    return time.perf_counter() - start, result


def same(one: object, other: object) -> None:
    if one != other:
        raise SystemExit("the bits differ")


def used_gb() -> float:
    free, total = torch.cuda.mem_get_info()
    return float(total - free) / 1e9


def resident_gb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e9


def shapes_of(model: Path) -> dict[str, torch.Size]:
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(model)
        empty = transformers.AutoModelForCausalLM.from_config(config)
    return {name: tensor.shape for name, tensor in empty.state_dict().items()}


def noise(*shape: int) -> torch.Tensor:
    values = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    return values.mul_(0.02).add_(1 if len(shape) == 1 else 0)


def sleep(model: Path, rounds: int) -> None:
    with LLM(model, device="cuda", random_weights=True, enable_sleep_mode=True) as llm:
        expected = reply(llm, prompt(32)).outputs
        sleeps, wakes, used, resident = [], [], [], []
        for _ in range(rounds):
            sleeps.append(timed(llm.sleep)[0])
            used.append(used_gb())
            resident.append(resident_gb())
            waking, (answering, got) = timed(llm.wake_up)[0], timed(reply, llm, prompt(32))
            wakes.append(waking + answering)
            same(got.outputs, expected)
    print(
        f"sleep: {sleeps[0]:.2f} s, then {statistics.median(sleeps):.3f} s; to the first token "
        f"{statistics.median(wakes):.3f} s, at most {max(wakes):.3f} s; asleep, first and last of "
        f"{rounds}: GPU {used[0]:.3f} and {used[-1]:.3f} GB, host {resident[0]:.3f} and "
        f"{resident[-1]:.3f} GB"
    )


def update(model: Path, rounds: int) -> None:
    tensors = {name: noise(*shape) for name, shape in shapes_of(model).items()}
    options: dict[str, Any] = {"device": "cuda", "kv_cache_tokens": 8192}
    with LLM(model, random_weights=True, **options) as llm:
        times = [timed(llm.update_weights, tensors)[0] for _ in range(min(rounds, 9))]
        [rollout] = reply(llm, prompt(100), max_tokens=300).outputs
        whole = prompt(100) + list(rollout.token_ids)
        scored = reply(llm, whole, max_tokens=0, prompt_logprobs=1)
        same(scored.prompt_logprobs[100:], rollout.logprobs)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(model / "config.json", folder)
        save_file(tensors, Path(folder, "model.safetensors"))
        with LLM(folder, **options) as llm:
            same(reply(llm, prompt(100), max_tokens=300).outputs, [rollout])
    print(
        f"update: {times[0]:.3f} s, then {statistics.median(times):.3f} s; a fresh start and "
        "rescoring give the same bits"
    )


def write_adapter(model: Path, folder: Path) -> None:
    tensors = {}
    for name, shape in shapes_of(model).items():
        if name.endswith("_proj.weight"):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = noise(RANK, shape[1])
            tensors[f"{module}.lora_B.weight"] = noise(shape[0], RANK)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def step_seconds(llm: LLM, context: int, adapters: list[str | None]) -> float:
    """Of a decoding step around `context`: two lengths of reply differ by 128 such steps."""
    prompts = [prompt(context - 72, seed) for seed in range(len(adapters))]

    def seconds(tokens: int) -> float:
        params = [SamplingParams(max_tokens=tokens, ignore_eos=True, adapter=a) for a in adapters]
        return timed(llm.generate, prompts, params, use_tqdm=False)[0]

    seconds(1)  # Caches the prompts.
    return (seconds(136) - seconds(8)) / 128


def adapters(model: Path, _rounds: int) -> None:
    limits: dict[str, Any] = {"max_loras": ADAPTERS, "max_lora_rank": RANK}
    with (
        LLM(model, device="cuda", random_weights=True, **limits) as llm,
        tempfile.TemporaryDirectory() as folder,
    ):
        write_adapter(model, Path(folder))
        # Each is a copy of its own on the GPU.
        loads = [timed(llm.load_adapter, str(i), folder)[0] for i in range(ADAPTERS)]
        print(f"adapters: one loads in {statistics.median(loads):.2f} s")
        for batch, context in (BATCH, 1024), (BATCH, 128), (1, 1024):
            base = step_seconds(llm, context, [None] * batch)
            own = step_seconds(llm, context, [str(i % ADAPTERS) for i in range(batch)])
            print(
                f"adapters: batch {batch} at {context}: {1e3 * base:.2f} ms without, "
                f"{1e3 * own:.2f} ms with, {base / own:.1%}"
            )
        base, own = (timed(reply, llm, prompt(8192, 99), adapter=a)[0] for a in (None, "0"))
        print(f"adapters: a prompt of 8192: {base:.3f} s without, {own:.3f} s with")


def drafts(model: Path, _rounds: int) -> None:
    cases: dict[str, dict[str, Any]] = {
        "one token over and over": {"logit_bias": {5: 100}, "temperature": 0},
        # Any of a few tokens, at random: there is always a draft, and it is rarely right.
        "useless": {"allowed_token_ids": list(range(16)), "temperature": 100},
    }
    ids = prompt(1024) + [5] * 16
    plain: dict[str, tuple[float, int, Any]] = {}
    for kind, sizes in DRAFTERS.items():
        with tempfile.TemporaryDirectory() as folder:
            config = json.loads((model / "config.json").read_text())
            Path(folder, "config.json").write_text(json.dumps(config | sizes))
            drafter = folder if sizes else None
            llm = LLM(
                model, device="cuda", random_weights=True, speculate=kind, speculative_model=drafter
            )
        with llm:
            reply(llm, ids)
            for name, fields in cases.items():
                before = llm.stats().steps
                seconds, got = timed(reply, llm, ids, max_tokens=512, **fields)
                steps = llm.stats().steps - before
                old, old_steps, expected = plain.setdefault(name, (seconds, steps, got.outputs))
                same(got.outputs, expected)
                cost = seconds / steps / (old / old_steps)
                print(
                    f"drafts by {kind}, {name}: {seconds:.3f} s, {seconds / old:.3f} of plain; "
                    f"each of {steps} steps costs {cost:.3f} plain ones"
                )


def host_cache(model: Path, _rounds: int) -> None:
    """The GPU has room for one of the two prompts, so each displaces the other."""
    prompts = [prompt(16384 + 1, seed) for seed in range(2)]
    options: dict[str, Any] = {"kv_cache_tokens": 16384 + 128, "host_cache_gb": 6}
    with LLM(model, device="cuda", random_weights=True, **options) as llm:
        cold = [timed(reply, llm, ids) for ids in prompts]
        warm = [timed(reply, llm, ids) for ids in prompts * 3]
    same([got.outputs for _, got in warm], [got.outputs for _, got in cold] * 3)
    computed = min(seconds for seconds, _ in cold)
    copied = statistics.median(seconds for seconds, _ in warm)
    each = " ".join(f"{seconds:.3f}" for seconds, _ in cold + warm)
    print(
        f"host cache: {computed:.3f} s, {copied:.3f} s by copy, {computed / copied:.1f}x ({each})"
    )


PARTS = {part.__name__: part for part in (update, adapters, drafts, host_cache, sleep)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()
    for name in arguments.parts or PARTS:
        PARTS[name](arguments.model, arguments.rounds)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
