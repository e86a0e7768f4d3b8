"""After an update, a server gives the bits of one that started on the new weights."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import test_parity_experts as experts
from harness.checkpoints import TINY_LLAMA, edit_config, heads, write_tiny
from harness.families import write_family
from harness.quantized import DEEPSEEK, Format, write_float8
from harness.server import Server, wait_until
from harness.updates import PROMPTS, SMALL, admin, refusal, served, write_other

UPDATE = "/update_weights_from_disk"
FLAGS = [*SMALL, "--enable-admin", "--enable-sleep-mode"]


def dense(family, **settings):
    return lambda root: write_tiny(root / "model", family, **settings)


def sparse(case):
    return lambda root: experts.write_case(root, case)[0]


def of_family(case):
    return lambda root: write_family(root / "model", case)


def in_blocks(root):
    source = write_tiny(root / "source", "llama", intermediate_size=256, head_dim=64)
    write_float8(source, root / "model", Format(DEEPSEEK, "block"))
    return root / "model"


CASES = {
    "llama-sharded": (dense("llama", sharded=True), []),
    "qwen2-tied": (dense("qwen2", tie_word_embeddings=True), []),
    "gpt2": (dense("gpt2"), []),
    "to-fp8": (dense("qwen3"), ["--quantization", "fp8"]),
    "fp8-blocks": (in_blocks, []),
    "mixtral": (sparse("mixtral-window-sharded"), []),
    "deepseek": (sparse("deepseek_v3-yarn-low-rank-queries"), []),
    "gpt_oss-mxfp4": (sparse("gpt_oss-mxfp4-old"), []),
    "gemma4-stacked": (of_family("gemma4_text-experts"), []),
    "phi3-fused-to-fp8": (of_family("phi3-partial-tied"), ["--quantization", "fp8"]),
    "qwen3_next-to-fp8": (of_family("qwen3_next-dense-between-old"), ["--quantization", "fp8"]),
}
SPLIT_HEADS = heads(8, 4, TINY_LLAMA["head_dim"] // 2)  # The tensors keep their shapes.
RANKS = ["--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"]


def check_update(warploom, old, new, flags):
    with Server(warploom, new, *flags) as server:
        expected = served(server)
    with Server(warploom, old, *flags) as server:
        before = served(server)
        assert before != expected
        assert admin(server, UPDATE, model_path=str(new))["weight_version"] == "1"
        assert served(server) == expected
        # Nothing of the old weights is left to lean on.
        admin(server, "/sleep?level=2")
        admin(server, "/wake_up")
        admin(server, UPDATE, model_path=str(old))
        assert served(server) == before


@pytest.mark.parametrize("case", CASES)
def test_the_bits_of_a_fresh_start(warploom, tmp_path, device, case):
    write, flags = CASES[case]
    old = write(tmp_path)
    new = write_other(old, tmp_path / "new")
    check_update(warploom, old, new, [*FLAGS, "--device", device, *flags])


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("pair")
    old = write_tiny(root / "old", "llama")
    return old, write_other(old, root / "new")


@pytest.mark.parametrize("flag", RANKS)
def test_every_rank_gets_its_part(warploom, pair, flag):
    check_update(warploom, *pair, [*FLAGS, "--device", "cpu", flag, 2])


@pytest.mark.sanitize
def test_a_bad_update_changes_nothing(warploom, pair, tmp_path):
    old, _ = pair
    cut = write_other(old, tmp_path / "cut")
    file = cut / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    edit_config(
        other_rope := write_other(old, tmp_path / "rope"), rope_parameters={"rope_theta": 7}
    )
    faults = {
        tmp_path / "nowhere": "config.json is missing",
        cut: "cut short",
        other_rope: "other layers",
        write_tiny(tmp_path / "wide", "llama", intermediate_size=208): "other layers",
        write_tiny(tmp_path / "words", "llama", vocab_size=1004): "other layers",
        write_tiny(tmp_path / "heads", "llama", **SPLIT_HEADS): "other layers",
        write_tiny(tmp_path / "tied", "llama", tie_word_embeddings=True): "lm_head",
    }
    with Server(warploom, old, *FLAGS, "--device", "cpu") as server:
        before = served(server)
        for folder, cause in faults.items():
            answer = admin(server, UPDATE, 400, model_path=str(folder))
            assert answer["success"] is False
            assert cause in answer["message"]
        assert "model_path" in admin(server, UPDATE, 400)["message"]
        assert served(server) == before
        assert server.complete(prompt=[1])["metadata"] == {"weight_version": "0"}


@pytest.mark.sanitize
def test_each_reply_is_of_the_weights_that_it_names(warploom, pair):
    def ask(server):
        answer = server.complete(prompt=PROMPTS[0], max_tokens=40, seed=1, logprobs=0)
        return answer["metadata"]["weight_version"], answer["choices"][0]["logprobs"]

    def switch(server, index):
        admin(server, UPDATE, model_path=str(pair[index % 2]), weight_version=str(index % 2))

    with Server(warploom, pair[0], *FLAGS, "--device", "cpu") as server:
        expected = dict([ask(server)])
        switch(server, 1)
        expected.update([ask(server)])
        with ThreadPoolExecutor(4) as pool:
            replies = []
            for index in range(12):
                replies += [pool.submit(ask, server) for _ in range(3)]
                switch(server, index)
                replies[-3].result()
        for version, logprobs in (reply.result() for reply in replies):
            assert logprobs == expected[version]


def test_only_updates_without_a_version_count(warploom, pair):
    with Server(warploom, pair[0], *FLAGS, "--device", "cpu") as server:
        admin(server, UPDATE, model_path=str(pair[1]), weight_version="named")
        assert admin(server, UPDATE, model_path=str(pair[0]))["weight_version"] == "1"


def test_an_update_may_abort_what_runs(warploom, pair):
    with (
        Server(warploom, pair[0], *FLAGS, "--device", "cpu") as server,
        ThreadPoolExecutor(1) as pool,
    ):
        body = {"prompt": [1], "n": 128, "max_tokens": 500, "ignore_eos": True}
        reply = pool.submit(server.complete, **body)
        wait_until(lambda: server.metric("vllm:num_requests_running") > 0)
        admin(server, UPDATE, model_path=str(pair[1]), abort_all_requests=True)
        assert reply.result()["choices"][-1]["finish_reason"] == "abort"


def test_dropped_weights_must_come_back_first(warploom, pair, device):
    with Server(warploom, pair[0], *FLAGS, "--device", device) as server:
        before = served(server)
        admin(server, "/sleep?level=2")
        assert "wake" in admin(server, UPDATE, 503, model_path=str(pair[1]))["message"]
        assert admin(server, "/wake_up?tags=weights")["tags"] == ["kv_cache"]
        admin(server, "/wake_up?tags=kv_cache")
        assert "the weights lack" in refusal(server, 503)
        admin(server, "/collective_rpc", 400, method="eval")
        admin(server, "/collective_rpc", method="reload_weights")
        assert served(server) == before
