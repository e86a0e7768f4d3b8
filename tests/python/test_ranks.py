"""A model on several ranks agrees with transformers, keeps its bits, and ends when a rank does."""

import functools
import json
import os
import random
import shutil
import signal
import subprocess
import time

import httpx
import pytest
import test_parity_experts as experts
import test_parity_random as dense
import torch
from harness.checkpoints import TINY
from harness.gpu import half_on
from harness.parity import (
    FLOAT32_TOLERANCE,
    PROMPT_LENGTHS,
    TINY_FLAGS,
    Run,
    check_float32,
    check_half,
)
from harness.ranks import MPIRUN, layout
from harness.reference import Reference
from harness.server import Server, StartError, wait_until
from harness.tiny import write_config

SECONDS_TO_END = 10


def serve(warploom, folder, ranks, *flags, device="cpu"):
    launcher, parallel = layout(ranks, device)
    if device == "cuda":
        parallel += ["--overlap-min-tokens", 128]  # So that a prompt has steps of both kinds.
    return Server(warploom, folder, "--device", device, *parallel, *flags, launcher=launcher)


def write_case(folder, case, **changes):
    if case in dense.CASES:
        return [dense.write_case(folder, case)] * 2
    return experts.write_case(folder, case, **changes)


def run(warploom, folders, ranks, dtype, device="cpu"):
    server = serve(warploom, folders[0], ranks, "--dtype", dtype, *TINY_FLAGS, device=device)
    reference = functools.partial(Reference, folders[1], device=device)
    return Run(server, reference, TINY["vocab_size"], PROMPT_LENGTHS)


@pytest.mark.parametrize(
    ("case", "ranks"),
    [
        ("llama-llama3-tied", "tp4-n4"),  # Two ranks share a KV head and its three query heads.
        ("llama-linear-biases-old", "tp2-pp2-n2"),
        ("mistral-window-sharded", "tp4"),
        ("qwen2-yarn-late-window-old", "tp3-pp2"),
        ("qwen3-mixed-layers", "pp3-n3"),
        ("gpt2-tied", "tp2-pp2-n4"),
        ("qwen3_moe-dense-between-old", "tp2-n2"),
        ("qwen3_moe-dense-between-old", "tp2-pp3-ep"),
        ("mixtral-window-sharded", "tp4-ep-n4"),
        ("deepseek_v2-yarn-groups-old", "dp2-ep-n2"),
        ("deepseek_v3-yarn-low-rank-queries", "tp2-dp2-ep-n4"),
        ("deepseek_v2-odd-biases", "tp2-dp2"),
        ("gpt_oss-mxfp4-old", "tp4"),
        ("gpt_oss-odd", "tp2"),
        ("gpt_oss-unquantized", "pp2-dp3-ep"),
    ],
)
def test_float32(warploom, tmp_path, case, ranks, report):
    check_float32(run(warploom, write_case(tmp_path, case), ranks, "float32"), report)


@pytest.mark.parametrize(
    ("case", "ranks"),
    [("llama-llama3-tied", "tp2-pp2-n4"), ("deepseek_v3-yarn-low-rank-queries", "tp2-ep-n2")],
)
def test_half_precision(warploom, tmp_path, case, ranks, report):
    folders = write_case(tmp_path, case, decisive=True)
    check_half(run(warploom, folders, ranks, "bfloat16"), "bfloat16", report)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "ranks", "dtype"),
    [
        ("llama-llama3-tied", "tp2-pp2", "bfloat16"),
        ("llama-linear-biases-old", "tp2", "float16"),
        ("mistral-window-sharded", "tp4", "bfloat16"),
        ("gpt2-tied", "tp2", "bfloat16"),
        ("qwen3_moe-dense-between-old", "pp3", "bfloat16"),
        ("mixtral-window-sharded", "tp4-ep", "bfloat16"),
        ("deepseek_v2-yarn-groups-old", "tp2-dp2-ep", "bfloat16"),
        ("deepseek_v3-yarn-low-rank-queries", "tp2", "bfloat16"),
        ("gpt_oss-mxfp4-old", "tp4", "bfloat16"),
        ("gpt_oss-mxfp4-old", "dp4-ep", "bfloat16"),
        ("llama-llama3-tied", "tp2-n2", "float16"),
        ("deepseek_v3-yarn-low-rank-queries", "tp2-pp2-n4", "bfloat16"),
        ("mixtral-window-sharded", "tp2-ep-n2", "bfloat16"),
        ("deepseek_v2-yarn-groups-old", "tp2-dp2-ep-n4", "bfloat16"),
        ("qwen3_moe-dense-between-old", "tp2-dp2-ep-n2", "bfloat16"),  # Both kinds of link.
    ],
)
def test_on_a_gpu(warploom, gpu, tmp_path, case, ranks, dtype, report):
    dtype = half_on("cuda", dtype)
    folders = write_case(tmp_path, case, decisive=True)
    check_half(run(warploom, folders, ranks, dtype, "cuda"), dtype, report)


# NCCL gives the bits of peer memory, but for whole experts, whose sums it rounds on each rank.
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("first", "second"),
    [("tp4", "tp4-n4"), ("pp2", "pp2-n2"), ("tp2-dp2-ep", "tp2-ep"), ("dp2-ep-n2", "dp2-ep-n2")],
)
def test_gpus_give_the_same_bits_in_any_batch(warploom, gpu, tmp_path, first, second):
    folder, _ = write_case(tmp_path, "mixtral-window-sharded")
    request = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}

    def logprobs(server, batch):
        choices = server.complete(prompt=batch, **request)["choices"]
        return [choice["logprobs"]["token_logprobs"] for choice in choices]

    start = functools.partial(serve, warploom, folder, device="cuda")
    with start(first, *TINY_FLAGS) as server:
        alone = [logprobs(server, [prompt])[0] for prompt in prompts()]
    with start(second, *TINY_FLAGS) as server:
        assert logprobs(server, prompts()) == alone


@pytest.mark.parametrize(
    ("case", "ranks"),
    [
        ("SumsOverTwoRanks", "tp2-n2"),
        ("SumsOverFourRanks", "tp4-n4"),
        ("SendsRowsToTheExpertsOfTwoReplicas", "dp2-ep-n2"),
        ("SendsRowsToTheExpertsOfFourReplicas", "dp4-ep-n4"),
        ("SendsRowsToTheExpertsOfBoth", "tp2-dp2-ep-n4"),
        ("SharesColumnsAndHandsRowsToTheNextStage", "tp2-pp2-n4"),
    ],
)
def test_collectives_between_processes(warploom, device, case, ranks):
    launcher, _ = layout(ranks, device)
    target = {"cpu": "avx2", "cuda": "cuda"}[device]
    cases = f"--gtest_filter=*PeersTest.{case}/*{target}_{half_on(device)}"
    command = [*launcher, warploom.parent / "backend_test", cases, "--gtest_color=no"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("[  PASSED  ] 1 test") == int(ranks[-1])


def test_a_real_model_with_a_kv_head_on_each_rank(warploom, smollm, report):
    request = {"prompt": "The sky is blue because", "max_tokens": 16, "temperature": 0}
    with serve(warploom, smollm, "tp3-n3", "--dtype", "float32") as server:
        choice = server.complete(**request, logprobs=0, return_token_ids=True)["choices"][0]
    prompt, generated = choice["prompt_token_ids"], choice["token_ids"]
    reference = Reference(smollm)
    assert generated == reference.greedy(prompt, 16)
    expected = reference.logprobs(prompt + generated)[len(prompt) - 1 :]
    error = (torch.tensor(choice["logprobs"]["token_logprobs"]) - expected).abs().max().item()
    report(max_error=error)
    assert error <= FLOAT32_TOLERANCE


def prompts():
    draw = random.Random(0)
    return [draw.choices(range(TINY["vocab_size"]), k=length) for length in (150, 5, 60, 120)]


@pytest.mark.parametrize("ranks", ["tp2-n2", "tp2-pp2-ep-n4"])
def test_the_same_bits_in_any_batch(warploom, tmp_path, ranks):
    folder, _ = write_case(tmp_path, "deepseek_v2-yarn-groups-old")
    with serve(warploom, folder, ranks, "--no-enable-prefix-caching") as server:
        alone = [experts.complete(server, [prompt])[0] for prompt in prompts()]
    tight = ["--max-num-batched-tokens", 24, "--kv-cache-tokens", 512]
    with serve(warploom, folder, ranks, *tight) as server:
        assert experts.complete(server, prompts()) == alone
        assert server.metric("vllm:num_preemptions_total") > 0


@pytest.mark.parametrize("ranks", ["pp2-n2", "dp3", "pp2-dp2-ep-n4"])
def test_only_tensor_ranks_change_the_bits_of_one_rank(warploom, tmp_path, ranks):
    folder, _ = write_case(tmp_path, "deepseek_v2-yarn-groups-old")
    with serve(warploom, folder, "") as server:
        expected = experts.complete(server, prompts())
    with serve(warploom, folder, ranks) as server:
        assert experts.complete(server, prompts()) == expected
        assert experts.complete(server, prompts()[:1]) == expected[:1]  # Other replicas are idle.


def test_stages_embed_from_a_tied_head_in_8_bits(warploom, tmp_path):
    folder, _ = write_case(tmp_path, "llama-llama3-tied")
    answers = []
    for ranks in "", "pp2":
        with serve(warploom, folder, ranks, "--quantization", "int8") as server:
            answers.append(experts.complete(server, prompts()[1:2]))
    assert answers[0] == answers[1]


@pytest.fixture
def two_heads(tmp_path):
    return write_config(tmp_path, num_attention_heads=2, num_hidden_layers=2)


@pytest.mark.parametrize(
    ("victim", "fate"), [(1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGSTOP)]
)
def test_a_lost_rank_ends_them_all(warploom, two_heads, victim, fate):
    request = {"prompt": [1], "max_tokens": 8000, "ignore_eos": True, "stream": True}
    server = serve(warploom, two_heads, "tp2-n2", "--random-weights")
    server.expects_failure = True
    with server, httpx.Client(trust_env=False, timeout=SECONDS_TO_END) as client:
        lines = []
        try:
            with client.stream("POST", f"{server.url}/v1/completions", json=request) as response:
                for line in response.iter_lines():
                    if not lines:
                        os.kill(server.ranks()[victim], fate)
                        deadline = time.monotonic() + SECONDS_TO_END
                    lines.append(line)
        except httpx.RemoteProtocolError:
            pass
        assert not any('"finish_reason":"length"' in line for line in lines)
        if fate == signal.SIGSTOP:
            assert any("process 1 has been silent" in line for line in lines)
        assert server.process.wait(deadline - time.monotonic()) != 0
        assert server.ranks() == {}


def test_no_rank_outlives_mpirun(warploom, two_heads):
    server = serve(warploom, two_heads, "pp2-n2", "--random-weights")
    server.expects_failure = True
    with server:
        assert len(server.ranks()) == 2
        server.process.kill()
        wait_until(lambda: not server.ranks())


@pytest.mark.parametrize(
    ("ranks", "flags", "cause"),
    [
        ("tp4", [], "--tensor-parallel-size is 4, but the model has only 2 heads"),
        ("pp3", [], "--pipeline-parallel-size is 3, but the model has only 2 layers"),
        ("tp2-ep", [], "--enable-expert-parallel needs a model with experts"),
        ("dp0", [], "--data-parallel-size is 0"),
        ("tp2-dp500", [], "the product of the parallel sizes is 1000"),
        ("tp2", ["--devices", "0,0"], "--devices names GPUs"),
        ("tp2", ["--overlap-min-tokens", -1], "--overlap-min-tokens is -1"),
        ("tp2-n3", [], "mpirun started 3 processes for 2 ranks"),
        ("tp2-n2", ["--enable-admin"], "under mpirun the model cannot change"),
        ("tp2-n2", ["--kv-cache-tokens", 2**30], "rank 0: --kv-cache-tokens is"),
    ],
)
def test_what_cannot_run_is_refused(warploom, two_heads, ranks, flags, cause):
    with (
        pytest.raises(StartError, match=cause),
        serve(warploom, two_heads, ranks, "--random-weights", *flags),
    ):
        pass


def test_a_folder_that_one_host_lacks_is_named(warploom, two_heads):
    def command(folder):
        sizes = ["--input", "4", "--output", "4", "--requests", "1", "--tensor-parallel-size", "2"]
        return ["-n", "1", warploom, "bench", "throughput", folder, "--random-weights", *sizes]

    both = [*MPIRUN, *command(two_heads), ":", *command(two_heads / "absent")]
    result = subprocess.run(both, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert "process 1 failed" in result.stderr
    assert "absent" in result.stderr


def test_a_batch_ends_all_ranks_also_when_it_was_done_before(warploom, two_heads):
    body = {"prompt": [1], "max_tokens": 2}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
    (two_heads / "in").write_text(json.dumps(line))
    launcher, flags = layout("pp2-n2")
    files = [two_heads, two_heads / "in", "-o", two_heads / "out"]
    command = [*launcher, warploom, "batch", *files, "--random-weights", "--device", "cpu", *flags]
    for _ in range(2):
        subprocess.run([str(word) for word in command], check=True, timeout=60)
    assert json.loads((two_heads / "out").read_text())["response"]["status_code"] == 200


# Two namespaces joined by a veth pair, inside a third that is thrown away with them. mpirun takes
# `enter` for its ssh, and so starts the second host's daemon in the other namespace.
TWO_HOSTS = """
set -e
mount -t tmpfs none /run
ip link set lo up
ip netns add second
ip link add one type veth peer name two netns second
ip addr add 192.0.2.1/24 dev one
ip link set one up
ip -n second addr add 192.0.2.2/24 dev two
ip -n second link set two up
ip -n second link set lo up
printf '#!/bin/sh\\nshift\\nexec ip netns exec second sh -c "$*"\\n' >/run/enter
chmod +x /run/enter
mpirun --allow-run-as-root --bind-to none --mca plm_rsh_agent /run/enter --mca pml ob1 \\
  --mca btl self,tcp --host 192.0.2.1,192.0.2.2 "$@"
awk '/one:/ { print "received", $2 > "/dev/stderr" }' /proc/net/dev
"""


def test_two_hosts(warploom, tiny_chat, tmp_path):
    isolated = ["unshare", "--map-root-user", "--net", "--mount"]
    probe = [*isolated, "ip", "link", "add", "one", "type", "veth", "peer", "name", "two"]
    if subprocess.run(probe, capture_output=True).returncode != 0:
        pytest.skip("this machine cannot make network namespaces with a veth pair")
    folder = shutil.copytree(tiny_chat, tmp_path / "model", symlinks=True)
    write_config(folder, vocab_size=49152, num_attention_heads=2)
    command = [warploom, "run", folder, "Hi", "--random-weights", "--device", "cpu"]
    command += [
        "--seed",
        "1",
        "--max-tokens",
        "20",
        "--tensor-parallel-size",
        "2",
        "--threads",
        "1",
    ]
    answer = functools.partial(subprocess.run, capture_output=True, timeout=60)
    apart = answer([*isolated, "sh", "-c", TWO_HOSTS, "sh", *command])
    assert apart.returncode == 0, apart.stderr
    assert apart.stdout == answer(command, check=True).stdout
    # Each token's logits come half from the second host.
    assert int(apart.stderr.split()[-1]) > 20 * 49152 // 2 * 4
