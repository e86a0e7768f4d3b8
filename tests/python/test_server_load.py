"""SmolLM2-135M-Instruct on the CPU, under load."""

import json
import re
import select
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from harness.server import Server

PAGE_TOKENS = 64


def test_resident_memory_is_weights_pages_in_use_and_150_mb(warploom, smollm, report):
    sequences, pages_each = 16, 2
    prompts = [list(range(100 * i, 100 * i + 120)) for i in range(1, sequences + 1)]
    with Server(warploom, smollm, "--device", "cpu") as server:
        server.complete(prompt=prompts, max_tokens=8, ignore_eos=True, logprobs=5, echo=True)
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) * 1024

    config = json.loads((smollm / "config.json").read_text())
    kv_width = (
        config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    )
    token_bytes = config["num_hidden_layers"] * 2 * kv_width * 2
    cache = sequences * pages_each * PAGE_TOKENS * token_bytes
    weights = (smollm / "model.safetensors").stat().st_size
    report(peak_mb=peak / 1e6, weights_mb=weights / 1e6, cache_mb=cache / 1e6)
    assert peak <= weights + cache + 150e6


def test_health_does_not_queue_behind_long_prompts(warploom, smollm):
    body = json.dumps({"prompt": "a b " * 100_000})
    with Server(warploom, smollm) as server:
        *asking, health = (HTTPConnection(urlsplit(server.url).netloc) for _ in range(33))
        for connection in asking:
            connection.request("POST", "/v1/completions", body)
        sockets = [connection.sock for connection in asking]
        select.select(sockets, [], [], 60)  # By the first answer, all have been read.
        health.request("GET", "/health")
        assert health.getresponse().status == 200
        # In the same queue, it would have waited for all but the 8 that may run at once.
        assert len(select.select(sockets, [], [], 0)[0]) < len(asking) - 8
        for connection in [*asking, health]:
            connection.close()
