"""Sleep and wake, and the host cache: memory comes and goes, and no bit changes."""

import random
from pathlib import Path

import pytest
from harness.checkpoints import TINY, TINY_LLAMA, write_tiny
from harness.server import Server, StartError, wait_until
from harness.updates import PROMPTS, SMALL, admin, refusal, served

SLEEPS = ["--enable-admin", "--enable-sleep-mode"]
KV_WIDTH = TINY_LLAMA["num_key_value_heads"] * TINY_LLAMA["head_dim"]
FROM_HOST = "vllm:external_prefix_cache_hits_total"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"), "llama")


def is_sleeping(server):
    return server.get("/is_sleeping").json()["is_sleeping"]


def resident_megabytes(server):
    return int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]) * 4096 / 1e6


@pytest.mark.parametrize(
    ("sleep", "wake"),
    [("/sleep?level=1", "/wake_up"), ("/release_memory_occupation", "/resume_memory_occupation")],
)
def test_the_same_bits_after_each_wake(warploom, model, device, sleep, wake):
    with Server(warploom, model, *SMALL, *SLEEPS, "--device", device) as server:
        expected = served(server)
        for _ in range(10):
            for _ in range(2):
                admin(server, sleep)
            assert is_sleeping(server)
            assert "asleep" in refusal(server, 503)
            assert server.get("/health").status_code == 200
            for _ in range(2):
                admin(server, wake)
            assert not is_sleeping(server)
            assert served(server) == expected


def test_level_2_gives_the_weights_memory_back(warploom, smollm):
    with Server(warploom, smollm, *SLEEPS, "--device", "cpu") as server:
        expected = served(server)
        awake = resident_megabytes(server)
        admin(server, "/sleep?level=2")
        assert resident_megabytes(server) < awake - 260  # It has 269 MB of them.
        admin(server, "/wake_up")
        admin(server, "/collective_rpc", method="reload_weights")
        assert served(server) == expected


def test_an_idle_server_sleeps_and_a_request_wakes_it(warploom, model, device):
    with Server(warploom, model, *SMALL, "--idle-sleep", 0.1, "--device", device) as server:
        expected = served(server)
        for _ in range(3):
            wait_until(lambda: is_sleeping(server))
            assert served(server) == expected


@pytest.mark.sanitize
def test_refusals(warploom, model):
    with Server(warploom, model, *SMALL, "--enable-sleep-mode") as server:
        assert "--enable-admin" in admin(server, "/sleep", 403)["error"]["message"]
    with Server(warploom, model, *SMALL, "--enable-admin") as server:
        assert "--enable-sleep-mode" in admin(server, "/sleep", 400)["error"]["message"]
    with Server(warploom, model, *SMALL, *SLEEPS) as server:
        for query in ("level=3", "mode=keep", "tags=heap"):
            error = admin(server, f"/sleep?{query}", 400)["error"]
            assert error["param"] == query.partition("=")[0]
        assert "tags" in admin(server, "/release_memory_occupation", 400, tags="all")["message"]
        assert not is_sleeping(server)


@pytest.mark.parametrize(
    "flags",
    [
        ["--idle-sleep", 0],
        ["--host-cache-gb", 0],
        ["--host-cache-gb", 1e9],
        ["--host-cache-gb", 0.01, "--no-enable-prefix-caching"],
        ["--lora-modules", "nameless"],
    ],
)
def test_a_bad_flag_is_named(warploom, model, flags):
    with pytest.raises(StartError, match=flags[0]), Server(warploom, model, *flags):
        pass


def long_prompts(count):
    draw = random.Random(1)
    return [draw.choices(range(TINY["vocab_size"]), k=draw.randint(200, 400)) for _ in range(count)]


def test_evicted_prefixes_come_back_from_the_host(warploom, model, device):
    flags = [*SMALL, *SLEEPS, "--host-cache-gb", 0.02, "--device", device]
    with Server(warploom, model, *flags) as server:
        expected = served(server, PROMPTS[:1])
        served(server, long_prompts(8))
        assert server.metric(FROM_HOST) == 0
        assert served(server, PROMPTS[:1]) == expected
        assert server.metric(FROM_HOST) == 128
        admin(server, "/sleep")
        admin(server, "/wake_up")
        usage = server.complete(prompt=PROMPTS[0], max_tokens=1)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 128
        assert server.metric(FROM_HOST) == 256
        for path in ("/reset_prefix_cache", "/flush_cache"):
            admin(server, path)
            assert served(server, PROMPTS[:1]) == expected
        admin(server, "/collective_rpc", method="reload_weights")
        assert served(server, PROMPTS[:1]) == expected
        assert server.metric(FROM_HOST) == 256
        assert server.metric("vllm:prefix_cache_hits_total") == 0


def test_the_host_keeps_what_was_used_last(warploom, model):
    def cached(first):
        answer = server.complete(prompt=[first] * 129, max_tokens=1)
        admin(server, "/wake_up")  # It waits for the copies.
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    page_bytes = 2 * 2 * 64 * TINY["num_hidden_layers"] * KV_WIDTH
    flags = [*SMALL, *SLEEPS, "--host-cache-gb", 4.5 * page_bytes / 1e9, "--device", "cpu"]
    with Server(warploom, model, *flags) as server:
        assert [cached(first) for first in (1, 2, 1, 3)] == [0, 0, 128, 0]
        admin(server, "/sleep")
        admin(server, "/wake_up")
        assert [cached(first) for first in (1, 3, 2)] == [128, 128, 0]


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "flags",
    [
        ["--host-cache-gb", 0.002],  # It has to evict too.
        ["--host-cache-gb", 0.02, "--tensor-parallel-size", 2],
        ["--host-cache-gb", 0.02, "--pipeline-parallel-size", 2],
        ["--host-cache-gb", 0.02, "--data-parallel-size", 2, "--speculate", "ngram"],
    ],
)
def test_a_crowded_host_cache_changes_no_bit(warploom, model, flags):
    prompts = long_prompts(10)
    draw = random.Random(2)
    common = [*SMALL, "--device", "cpu"]
    with Server(warploom, model, *common, "--no-enable-prefix-caching", *flags[2:4]) as server:
        expected = served(server, prompts, max_tokens=100, ignore_eos=False)
    with Server(warploom, model, *common, *flags) as server:
        for _ in range(4):
            picks = draw.choices(range(len(prompts)), k=12)
            got = served(server, [prompts[i] for i in picks], max_tokens=100, ignore_eos=False)
            assert got == [expected[i] for i in picks]
        assert server.metric(FROM_HOST) > 0
        wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
