"""Memory, the prefix cache and queues of a server under load."""

import json
import re
import select
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from harness.server import Server
from harness.tiny import write_config

PAGE_TOKENS = 64


def peak_resident_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) * 1024


def cached_tokens(server, prompt):
    usage = server.complete(prompt=prompt, max_tokens=1)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_resident_memory_is_weights_pages_in_use_and_150_mb(warploom, smollm, report):
    sequences, pages_each = 16, 2
    prompts = [list(range(100 * i, 100 * i + 120)) for i in range(1, sequences + 1)]
    with Server(warploom, smollm, "--device", "cpu") as server:
        server.complete(prompt=prompts, max_tokens=8, ignore_eos=True, logprobs=5, echo=True)
        peak = peak_resident_bytes(server)

    config = json.loads((smollm / "config.json").read_text())
    kv_width = (
        config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    )
    token_bytes = config["num_hidden_layers"] * 2 * kv_width * 2
    cache = sequences * pages_each * PAGE_TOKENS * token_bytes
    weights = (smollm / "model.safetensors").stat().st_size
    report(peak_mb=peak / 1e6, weights_mb=weights / 1e6, cache_mb=cache / 1e6)
    assert peak <= weights + cache + 150e6


def test_old_prefixes_do_not_pile_up_but_a_long_chat_keeps_its_own(warploom, tmp_path):
    # Little to compute for each byte of cache: 64 MiB are 16 pages.
    model = write_config(tmp_path, num_hidden_layers=16, num_attention_heads=8, head_dim=128)
    page_bytes, weights = 4 << 20, 10e6
    with Server(warploom, model, "--random-weights", "--device", "cpu") as server:
        for token in range(50):
            assert cached_tokens(server, [token] * PAGE_TOKENS) == 0
        assert peak_resident_bytes(server) <= weights + page_bytes + 150e6
        chat = [99] * 20 * PAGE_TOKENS
        assert cached_tokens(server, chat) == 0
        assert cached_tokens(server, [*chat, 1]) == len(chat)


@pytest.mark.parametrize(("flags", "cached"), [([], 128), (["--no-enable-prefix-caching"], 0)])
def test_prefix_caching_can_be_switched_off(warploom, tiny, flags, cached):
    with Server(warploom, tiny, "--random-weights", *flags) as server:
        assert [cached_tokens(server, list(range(150))) for _ in range(2)] == [0, cached]


@pytest.mark.parametrize("path", ["/health", "/metrics"])
def test_probes_do_not_queue_behind_long_prompts(smollm_server, path):
    body = json.dumps({"prompt": "a b " * 100_000})
    *asking, probe = (HTTPConnection(urlsplit(smollm_server.url).netloc) for _ in range(33))
    for connection in asking:
        connection.request("POST", "/v1/completions", body)
    sockets = [connection.sock for connection in asking]
    select.select(sockets, [], [], 60)  # By the first answer, all have been read.
    probe.request("GET", path)
    assert probe.getresponse().status == 200
    # In the same queue, it would have waited for all but the 8 that may run at once.
    assert len(select.select(sockets, [], [], 0)[0]) < len(asking) - 8
    for connection in [*asking, probe]:
        connection.close()
