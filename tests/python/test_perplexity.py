"""What 8 bits cost a real model, on English documentation."""

import math
import statistics
from pydoc_data.topics import topics

import pytest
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
