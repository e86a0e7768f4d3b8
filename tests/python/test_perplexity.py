"""What 8 and 4 bits cost a real model, on English documentation."""

import math
import statistics
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from harness.quantized import rounded
from harness.server import Server

TOKENS = 2048
# Chapters of Python's language reference, without their line breaks.
TEXT = " ".join(" ".join(topics[name] for name in ("objects", "execmodel")).split())


def perplexity(warploom, model, *flags):
    with Server(warploom, model, "--device", "cpu", *flags) as server:
        tokens = server.post("/tokenize", {"prompt": TEXT}).json()["tokens"][:TOKENS]
        [choice] = server.complete(prompt=tokens, max_tokens=0, echo=True, logprobs=0)["choices"]
    logprobs = choice["logprobs"]["token_logprobs"][1:]
    assert len(logprobs) == TOKENS - 1
    return math.exp(-statistics.fmean(logprobs))


@pytest.fixture(scope="module")
def in_16_bits(warploom, smollm):
    return perplexity(warploom, smollm)


@pytest.mark.parametrize(
    ("flags", "most_percent"),
    [("--quantization int8", 1.5), ("--quantization fp8 --kv-cache-dtype fp8", 5)],
    ids=["int8", "fp8"],
)
def test_perplexity_barely_rises(warploom, smollm, in_16_bits, flags, most_percent, report):
    ours = perplexity(warploom, smollm, *flags.split())
    percent = 100 * (ours / in_16_bits - 1)
    report(perplexity=ours, in_16_bits=in_16_bits, rise_percent=percent)
    assert 0 < abs(percent) < most_percent


def as_q4_0(weight):
    """llama.cpp's rounding: in each 32 weights, the one of largest magnitude becomes -8 steps."""
    blocks = weight.unflatten(-1, (-1, 32))
    step = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    codes = ((blocks / step).nan_to_num() + 8.5).floor().clamp(max=15)
    return ((codes - 8) * step.half().float()).flatten(-2)


@torch.no_grad()
def test_int4_is_no_worse_than_q4_0(warploom, smollm, in_16_bits, report):
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype="float32")
    for name, weight in model.named_parameters():
        if weight.dim() == 2:  # The embedding is also the head, and in Q8_0.
            weight.copy_(as_q4_0(weight) if "_proj" in name else rounded(weight, "int8", 32))
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(smollm).encode(TEXT)[:TOKENS]])
    theirs = model(ids, labels=ids, use_cache=False).loss.exp().item()
    ours = perplexity(warploom, smollm, "--quantization", "int4")
    report(perplexity=ours, q4_0=theirs, rise_percent=100 * (ours / in_16_bits - 1))
    assert in_16_bits < ours <= theirs
