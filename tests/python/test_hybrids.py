"""Recurrent states, and Gemma 4's unlike layers, keep their bits through every engine feature."""

import contextlib
import functools
import json
import subprocess

import pytest
from harness.checkpoints import write_tiny
from harness.draft_heads import Eagle3
from harness.families import write_family
from harness.gpu import half_on
from harness.updates import admin, served
from test_disaggregation import Fleet, bits, cached, offer, prompt, wait_for_no_page_in_use

HYBRID, EXPERTS = "qwen3_5-multimodal", "qwen3_next-dense-between-old"
GEMMA = "gemma4-multimodal-shared-keys"
SYSTEM = prompt(135)
PROMPTS = [SYSTEM + prompt(70), SYSTEM + prompt(75), SYSTEM + prompt(9), prompt(5), prompt(128)]
# Few tokens, so that drafts are often right. Each reply outgrows the page that is foreseen.
REPLY = {"logit_bias": {"0": 100, "1": 100}, "temperature": 5, "max_tokens": 130}
TIGHT = ["--max-num-seqs", 4, "--max-num-batched-tokens", 100, "--kv-cache-tokens", 448]
ADMIN = ["--enable-admin", "--enable-sleep-mode"]
FROM_HOST = "vllm:external_prefix_cache_hits_total"


@pytest.fixture(scope="module")
def cases(warploom, tmp_path_factory):
    """A checkpoint, and its replies to each prompt alone and without a cache."""

    @functools.cache
    def write(case, device, ranks=""):
        folder = write_family(tmp_path_factory.mktemp("model"), case)
        with contextlib.ExitStack() as stack:
            flags = ["--max-model-len", 448, "--dtype", half_on(device)]
            fleet = Fleet(stack, warploom).of(folder, *flags, device=device)
            server = fleet.single("--no-enable-prefix-caching", "--max-num-seqs", 1, ranks=ranks)
            return folder, served(server, PROMPTS, **REPLY)

    return write


@pytest.fixture
def start(warploom, cases, device):
    with contextlib.ExitStack() as stack:

        def fleet_of(case, ranks=""):
            folder, expected = cases(case, device, ranks)
            fleet = Fleet(stack, warploom).of(folder, "--dtype", half_on(device), device=device)
            return fleet, expected

        yield fleet_of


def ask(server, index, expected):
    """Returns how many of the prompt's tokens were cached."""
    body = {"ignore_eos": True, "seed": 1, "logprobs": 2, "return_token_ids": True} | REPLY
    answer = server.complete(prompt=PROMPTS[index], **body)
    [choice] = answer["choices"]
    assert (choice["token_ids"], choice["logprobs"]) == expected[index]
    return cached(answer)


@pytest.mark.parametrize(
    ("case", "hits"),
    [(EXPERTS, [0, 0, 128, 192, 192]), (GEMMA, [0, 128, 128, 192, 192])],
)
def test_hits_and_the_host_cache(start, case, hits):
    fleet, expected = start(case)
    server = fleet.single("--kv-cache-tokens", 1024, "--host-cache-gb", 0.05, *ADMIN)
    assert [ask(server, index, expected) for index in (0, 1, 2, 0, 1)] == hits
    assert server.metric(FROM_HOST) == 0
    admin(server, "/sleep")
    admin(server, "/wake_up")
    assert [ask(server, index, expected) for index in (2, 0)] == [128, 192]
    assert server.metric(FROM_HOST) == 192
    admin(server, "/reset_prefix_cache")
    assert ask(server, 0, expected) == 0


def test_samples_compute_their_prompt_once(start):
    fleet, expected = start(HYBRID)
    server = fleet.single(*TIGHT[:4], "--kv-cache-tokens", 1024)
    assert served(server, PROMPTS[:1] * 3, **REPLY) == expected[:1] * 3
    assert server.metric("vllm:prefix_cache_hits_total") == 2 * 192


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        ("", []),
        ("", ["--speculate", "ngram"]),
        ("tp2", ["--speculate", "ngram", "--host-cache-gb", 0.05]),
        ("pp2", ["--speculate", "ngram", "--host-cache-gb", 0.05]),
    ],
)
def test_batched_chunked_and_preempted(start, ranks, flags):
    fleet, expected = start(HYBRID, ranks if "tp" in ranks else "")
    server = fleet.single(*TIGHT, *flags, ranks=ranks)
    for _ in range(2):
        assert served(server, PROMPTS, **REPLY | {"ignore_eos": False}) == expected
    assert server.metric("vllm:num_preemptions_total") > 0
    if flags:
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 20
    if ranks:
        assert server.metric(FROM_HOST) > 0
    wait_for_no_page_in_use(server)


@pytest.mark.parametrize("kind", ["draft", "eagle3"])
def test_a_model_drafts(start, tmp_path, kind):
    fleet, expected = start(HYBRID)
    if kind == "draft":
        write_tiny(tmp_path / kind, "qwen3", num_hidden_layers=1)
    else:
        Eagle3(write_tiny(tmp_path / "like", "llama"), tmp_path / kind, "speculators")
    server = fleet.single(*TIGHT, "--speculate", kind, "--speculative-model", tmp_path / kind)
    assert served(server, PROMPTS, **REPLY) == expected
    assert server.metric("vllm:spec_decode_num_draft_tokens_total") > 0
    if kind == "draft":  # It shares the noise, and the head does not.
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 100


@pytest.mark.parametrize(
    ("giver", "taker", "flags"), [("pp2-n2", "", []), ("", "dp2", ["--no-enable-prefix-caching"])]
)
def test_the_decode_server_takes_the_state(start, giver, taker, flags):
    fleet, _ = start(HYBRID)
    prefill = fleet.prefill(*TIGHT, *flags, ranks=giver)
    decode = fleet.decode([prefill], *TIGHT, *flags, ranks=taker)
    for salt, tokens in enumerate([*PROMPTS, PROMPTS[0]]):
        body = {"prompt": tokens, "seed": 1, "logprobs": 2, "return_token_ids": True}
        answer = decode.complete(**offer(prefill, body))
        assert bits(answer) == bits(prefill.complete(**body, cache_salt=str(salt)))
        assert cached(answer) == (len(tokens) - 1) // 64 * 64
    assert decode.metric("warploom:kv_transfers_failed_total") == 0
    wait_for_no_page_in_use(prefill, decode)


def test_bench_step(warploom, cases, device):
    folder, _ = cases(HYBRID, device, "")
    command = [warploom, "bench", "step", folder, "--device", device, "--json"]
    command += ["--phase", "decode", "--batch", "3", "--length", "70"]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120).stdout
    assert json.loads(output)["batch"] == 3
