"""The command line, and `warploom run`."""

import re
import signal
import subprocess
from pathlib import Path
from subprocess import PIPE

import pytest

TIMEOUT = 60
GREEDY = ("--temperature", "0", "--max-tokens", "20", "--device", "cpu")


def call(warploom, *arguments, **options):
    options = {"input": "", "stdout": PIPE, "stderr": PIPE} | options
    return subprocess.run([warploom, *arguments], text=True, timeout=TIMEOUT, **options)


def test_version_and_help(warploom):
    assert re.fullmatch(r"warploom \d+\.\d+\.\d+\n", call(warploom, "--version").stdout)
    assert call(warploom).returncode == 2


@pytest.mark.parametrize("command", ["run", "serve"])
def test_the_manual_names_every_flag(warploom, command):
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "usage.md").read_text() + (docs / "server.md").read_text()
    flags = set(re.findall(r"--[a-z-]+", call(warploom, command, "--help").stdout))
    assert flags - set(re.findall(r"--[a-z-]+", manual)) == {"--help", "--enable-prefix-caching"}


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("walk", 2, "walk"),
        ("run", 2, "MODEL"),
        ("run MODEL Hi --dtype int3", 2, "--dtype"),
        ("run MODEL Hi --quantization awq", 2, "--quantization"),
        ("run MODEL Hi --kv-cache-dtype fp8_e5m2", 2, "--kv-cache-dtype"),
        ("run MODEL Hi --quantization int8 --device cuda", 1, "only on the CPU"),
        ("run MODEL Hi --threads many", 2, "--threads"),
        ("run MODEL Hi --max-tokens 0", 2, "--max-tokens"),
        ("serve MODEL --port 70000", 2, "--port"),
        ("serve MODEL --max-queued-requests -1", 2, "--max-queued-requests"),
        ("serve MODEL --allowed-origins example.com", 1, "https://example.com"),
        ("serve MODEL --quantize awq", 1, "--quantize"),
        ("serve MODEL --num-shard 2", 1, "only 1 heads"),
        ("serve MODEL --ngrok", 1, "--ngrok"),
        ("serve MODEL --max-total-tokens many", 1, "--max-total-tokens"),
        ("serve MODEL --model-id other", 1, "--model-id"),
        ("run MODEL Hi --max-num-seqs 0", 1, "--max-num-seqs"),
        ("run MODEL Hi --max-model-len 8", 1, "shorten the prompt"),
        ("run MODEL Hi --temperature -1", 1, "temperature"),
        ("run MODEL --temperature -1", 1, "temperature"),
        ("run ./no/such/folder Hi", 1, "./no/such/folder"),
    ],
)
def test_an_error_is_one_line_that_names_its_cause(warploom, tiny_chat, arguments, status, cause):
    words = arguments.replace("MODEL", "MODEL --random-weights").split()
    result = call(warploom, *(tiny_chat if word == "MODEL" else word for word in words))
    assert (result.returncode, result.stdout) == (status, "")
    assert re.fullmatch(rf"error: .*{re.escape(cause)}.*\n", result.stderr)


def test_a_chat_says_what_the_server_says(warploom, smollm, smollm_server):
    turns = ["My name is Ada. Say hello.", "What is my name?"]
    messages, replies = [], []
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        body = {"messages": messages, "temperature": 0, "max_tokens": 20}
        [choice] = smollm_server.post("/v1/chat/completions", body).json()["choices"]
        messages.append(choice["message"])
        replies.append(choice["message"]["content"] + "\n")

    once = call(warploom, "run", smollm, turns[0], *GREEDY)
    assert (once.returncode, once.stdout) == (0, replies[0])
    assert re.fullmatch(r"\[\d+ prompt tokens .* tokens/s.*\]\n", once.stderr)

    chat = call(warploom, "run", smollm, *GREEDY, input=f"{turns[0]}\r\n\n{turns[1]}")
    assert (chat.returncode, chat.stdout) == (0, "".join(replies))

    lines = f"{turns[0]}\n{'word ' * 9000}\n{turns[1]}\n"
    refused = call(warploom, "run", smollm, *GREEDY, input=lines)
    assert (refused.returncode, refused.stdout) == (1, "".join(replies))
    assert "shorten the prompt" in refused.stderr


def test_a_model_without_a_template_continues_the_prompt(warploom, gpt2):
    result = call(warploom, "run", gpt2, "1, 2, 3, 4,", "--temperature", "0", "--max-tokens", "4")
    assert result.stdout == " 5, 6,\n"


def test_the_seed_decides_the_reply(warploom, smollm):
    command = ("run", smollm, "Tell a story.", "--temperature", "2", "--max-tokens", "8", "--seed")
    first, again, other = (call(warploom, *command, seed).stdout for seed in "112")
    assert first == again != other


@pytest.mark.sanitize
def test_a_chat_goes_on_after_a_turn_that_is_too_long(warploom, tiny_chat):
    flags = ("--random-weights", "--max-model-len", "256", *GREEDY)
    result = call(warploom, "run", tiny_chat, *flags, input=f"Hi\n{'word ' * 300}\nBye\n")
    assert result.returncode == 1
    assert re.findall("generated|shorten", result.stderr) == ["generated", "shorten", "generated"]


@pytest.mark.sanitize
def test_a_full_disk_is_an_error(warploom, tiny_chat):
    with Path("/dev/full").open("w") as full:
        result = call(warploom, "run", tiny_chat, "Hi", "--random-weights", *GREEDY, stdout=full)
    assert result.returncode == 1
    assert "standard output" in result.stderr


@pytest.mark.parametrize(("prompt", "status"), [(["1, 2, 3,"], 130), ([], 0)], ids=["once", "chat"])
def test_ctrl_c_stops_the_reply(warploom, gpt2, prompt, status):
    command = [warploom, "run", gpt2, *prompt, "--temperature", "0"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0) as process:
        process.stdin.write(b"1, 2, 3,\n")
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=TIMEOUT)
    assert process.returncode == status
    assert int(re.search(rb"(\d+) generated", errors)[1]) < 1000  # The context leaves 1,018.
