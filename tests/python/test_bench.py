"""`warploom bench` on a tiny model: what it counts and what it refuses, never how fast it is."""

import json
import re
import subprocess

import pytest

pytestmark = pytest.mark.sanitize


@pytest.fixture
def bench(warploom, tiny):
    def run(arguments):
        command = [warploom, "bench", *arguments.split(), tiny, "--random-weights", "--device=cpu"]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    return run


def figures(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(("phase", "step_tokens"), [("decode", 3), ("prefill", 3 * 20)])
def test_step_counts_the_tokens_of_its_phase(bench, tiny, phase, step_tokens):
    got = figures(bench(f"step --phase {phase} --batch 3 --length 20 --json"))
    assert got["tokens_s"] * got["step_ms"] / 1000 == pytest.approx(step_tokens)
    assert (got["phase"], got["batch"], got["length"]) == (phase, 3, 20)
    assert (got["model"], got["dtype"]) == (str(tiny), "bfloat16")


def test_a_large_batch_raises_the_default_number_of_sequences(bench):
    assert figures(bench("step --phase prefill --batch 70 --length 1 --json"))["max_num_seqs"] == 70


def test_throughput_counts_tokens_and_steps(bench):
    got = figures(bench("throughput --input 20 --output 5 --requests 4 --max-num-seqs 2 --json"))
    assert got["tokens_s"] * got["seconds"] == pytest.approx(4 * 5)
    assert got["total_tokens_s"] * got["seconds"] == pytest.approx(4 * 25)
    assert got["seconds"] * 1000 / got["step_ms"] == pytest.approx(2 * 5)  # Two at a time.
    assert (got["input"], got["output"], got["requests"], got["preemptions"]) == (20, 5, 4, 0)


def test_throughput_counts_preemptions(bench):
    got = figures(
        bench("throughput --input 8 --output 150 --requests 2 --kv-cache-tokens 256 --json")
    )
    assert got["preemptions"] == 1  # Each comes to need three of the four pages.


def test_without_json_the_result_is_one_line(bench):
    line = r"prefill, batch 1, length 8: [\d.]+ tokens/s, [\d.]+ ms a step \(.+, bfloat16\)\n"
    result = bench("step --phase prefill --batch 1 --length 8")
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(line, result.stdout)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("step --batch 1 --length 8", 2, "--phase"),
        ("step --phase train --batch 1 --length 8", 2, "--phase"),
        ("step --phase decode --batch 0 --length 8", 2, "--batch"),
        ("throughput --input 8 --output 8 --requests 1048577", 2, "--requests"),
        ("step --phase prefill --batch 1 --length 8192", 1, "lower --length"),
        ("step --phase decode --batch 1 --length 8128", 1, "lower --length"),
        ("step --phase decode --batch 3 --length 8 --max-num-seqs 2", 1, "--max-num-seqs is 2"),
        ("step --phase decode --batch 3 --length 8 --max-num-batched-tokens 2", 1, "tokens is 2"),
        ("step --phase decode --batch 3 --length 8 --kv-cache-tokens 256", 1, "of 384 tokens"),
        ("throughput --input 8000 --output 193 --requests 1", 1, "lower --input"),
    ],
)
def test_refuses_what_it_cannot_measure(bench, arguments, status, cause):
    result = bench(arguments)
    assert (result.returncode, result.stdout) == (status, "")
    assert re.fullmatch(rf"error: .*{re.escape(cause)}.*", result.stderr.splitlines()[-1])
