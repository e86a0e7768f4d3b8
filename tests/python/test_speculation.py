"""Drafts change no bit of a reply, on SmolLM2-135M-Instruct."""

import pytest
from harness.server import Server, StartError

CODE = """def area(width, height):
    if width < 0:
        raise ValueError(width)
    return width * height
"""
COPY = f"{CODE}\n# The same function again:\ndef size(width, height):\n    if width"
PAIRS = {
    "type": "array",
    "minItems": 6,
    "maxItems": 6,
    "items": {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}, "days": {"enum": [1, 2]}},
        "required": ["city", "days"],
        "additionalProperties": False,
    },
}
REQUESTS = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.5, "seed": 3, "n": 2},
    "stopped among drafts": {"temperature": 0, "stop": "Error("},
    "grammar": {"seed": 1, "max_tokens": 120, "structured_outputs": {"json": PAIRS}},
}
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"


def answer(server, changes):
    got = server.complete(**{"prompt": COPY, "max_tokens": 40, "logprobs": 2} | changes)
    return got["choices"], got["usage"]["completion_tokens"]


def test_the_same_bits_as_without_drafts(warploom, smollm):
    with Server(warploom, smollm) as server:
        expected = {name: answer(server, changes) for name, changes in REQUESTS.items()}
        assert server.metric("vllm:spec_decode_num_drafts_total") == 0
    with Server(warploom, smollm, "--speculate", "ngram") as server:
        for name, changes in REQUESTS.items():
            before = server.metric(ACCEPTED)
            assert answer(server, changes) == expected[name], name
            assert server.metric(ACCEPTED) > before, name


def test_tgis_flag_gives_the_number_of_drafts(warploom, tiny):
    with Server(warploom, tiny, "--random-weights", "--speculate", 2) as server:
        server.complete(prompt=[5] * 8, max_tokens=8, logit_bias={"5": 100})
        assert server.metric("vllm:spec_decode_num_drafts_total") == 2
        assert server.metric(ACCEPTED) == 4


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--speculate", "medusa"], "--speculate"),
        (["--num-speculative-tokens", 3], "needs --speculate"),
        (["--speculate", "ngram", "--num-speculative-tokens", 16], "must be from 1 to 15"),
    ],
)
def test_a_bad_flag_is_named(warploom, tiny, flags, cause):
    with pytest.raises(StartError, match=cause), Server(warploom, tiny, "--random-weights", *flags):
        pass
