"""`warploom bench` on a tiny model: what it counts and what it refuses, never how fast it is."""

import json
import re
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness.server import Server
from harness.tiny import write_config

pytestmark = pytest.mark.sanitize


@pytest.fixture
def bench(warploom, tiny):
    def run(arguments, model=tiny):
        command = [warploom, "bench", *arguments.split(), model, "--random-weights", "--device=cpu"]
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
    assert "experts_touched" not in got


def test_experts_are_counted_for_each_layer_and_step(bench, warploom, tmp_path):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 3}
    model = write_config(tmp_path, model_type="mixtral", num_key_value_heads=1, **experts)

    def touched(arguments):
        return figures(bench(f"{arguments} --json", model))["experts_touched"]

    assert touched("step --phase decode --batch 1 --length 200") == 2  # The prompt does not count.
    assert 2 < touched("throughput --input 20 --output 5 --requests 8") <= 4
    assert (
        ", 2.0 experts a layer" in bench("step --phase prefill --batch 1 --length 1", model).stdout
    )

    with Server(warploom, model, "--random-weights", "--device", "cpu") as server:
        server.complete(prompt=[5], max_tokens=7, ignore_eos=True)
        metrics = server.metrics()
    assert metrics["warploom:expert_routings_total"] == 7 * 3
    assert metrics["warploom:experts_touched_total"] == 7 * 3 * 2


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
        bench("throughput --input 8 --output 150 --requests 9 --kv-cache-tokens 1536 --json")
    )
    assert got["preemptions"] == 1  # The cache is for eight, and the last is not left to run alone.


def test_throughput_takes_as_many_requests_as_fill_the_cache(bench):
    flags = "--cache-fills 3 --kv-cache-tokens 128 --quantization fp8 --kv-cache-dtype fp8"
    got = figures(bench(f"throughput --input 45 --output 5 {flags} --json"))
    assert (got["requests"], got["quantization"]) == (8, "fp8")
    assert got["kv_cache_dtype"].startswith(("fp8", "float8"))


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
        ("throughput --input 8 --output 8", 2, "--requests,--cache-fills"),
        ("throughput --input 8 --output 8 --cache-fills 0", 1, "takes 0 requests"),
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


@pytest.fixture
def load(warploom):
    def run(url, *flags, requests=3):
        sizes = ["--input=20", "--output=4", f"--requests={requests}"]
        command = [warploom, "bench", "serve", url, *sizes, *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    return run


def error_of(result):
    assert result.returncode == 1, result.stderr
    return result.stderr.splitlines()[-1]


def test_serve_agrees_with_our_server(warploom, tiny, load):
    with Server(warploom, tiny, "--random-weights", "--device=cpu", "--api-key=k") as server:
        got = figures(load(server.url, "--api-key=k", "--json", requests=260))
        assert (got["output_tokens"], got["failed"], got["concurrency"]) == (260 * 4, 0, 256)
        assert got["tokens_s"] * got["seconds"] == pytest.approx(260 * 4)
        for name in ("first_token_ms", "between_tokens_ms"):
            assert 0 <= got[name]["median"] <= got[name]["p99"]

        result = load(server.url + "/v1/", "--api-key=k")
        assert (result.returncode, result.stderr) == (0, "")
        assert re.match(
            r"output of 3 requests, 20 in, 4 out, 3 at once: [\d.]+ tokens/s .+\n"
            r"time to first token: median [\d.]+ ms, p99 [\d.]+ ms\ntime between tokens: ",
            result.stdout,
        )
        assert "HTTP 401 from /v1/models" in error_of(load(server.url))
        assert "HTTP 404" in error_of(load(server.url, "--api-key=k", "--model=other"))


def event(text, reason=None):
    choice = {"text": text, "finish_reason": reason}
    return f"data: {json.dumps({'choices': [choice], 'usage': None})}\n\n"


def chunked(text, size=1000):
    pieces = [text[i : i + size] for i in range(0, len(text), size)]
    body = "".join(f"{len(piece):x}\r\n{piece}\r\n" for piece in [*pieces, ""])
    return "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + body


OK = "HTTP/1.0 200 OK\r\n\r\n"
USAGE = 'data: {"choices":[],"usage":{"completion_tokens":4}}\n\n'
DONE = "data: [DONE]\n\n"
TOKENS = event("a") + event("") + event('"error": 1') + event("error", "length")
WHOLE = TOKENS + USAGE + DONE


class Mock(BaseHTTPRequestHandler):
    """Sends the server's `answers` as they are, and repeats the last. None is silence."""

    disable_nagle_algorithm = True

    def do_GET(self):
        self.wfile.write((OK + self.server.models).encode())

    def do_POST(self):
        bodies, answers = self.server.bodies, self.server.answers
        bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        answer = answers[min(len(bodies), len(answers)) - 1]
        if answer is None:
            self.rfile.read()
            return
        for i in range(0, len(answer), self.server.write_bytes):
            self.wfile.write(answer[i : i + self.server.write_bytes].encode())


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.models = '{"data": [{"id": "first"}, {"id": "second"}]}'
        server.bodies, server.answers, server.write_bytes = [], [chunked(WHOLE)], 4096
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_serve_sends_distinct_prompts_that_only_a_seed_repeats(mock, load):
    def prompts(*flags):
        mock.bodies.clear()
        figures(load(mock.url, "--json", "--concurrency=2", *flags, requests=20))
        return sorted(body.pop("prompt") for body in mock.bodies)

    seeded = prompts("--seed=0")
    assert len({prompt[0] for prompt in seeded}) == 20
    assert all(len(prompt) == 20 and 3 <= min(prompt) <= max(prompt) < 256 for prompt in seeded)
    assert prompts("--seed=0") == seeded
    assert prompts() != prompts()
    assert mock.bodies[0] == {
        "model": "first",
        "max_tokens": 4,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


HABITS = {
    "crlf": (chunked(WHOLE.replace("\n", "\r\n"), 7), 4, ""),
    "split": (chunked(WHOLE, 1), 4, ""),
    "comments": (chunked(": ping\n\n" + WHOLE.replace("data: ", ': "text": 1\ndata:')), 4, ""),
    "several tokens": (chunked(event("ab") * 2 + event("", "length") + USAGE + DONE), 2, ""),
    "no chunks or done": (OK + TOKENS + USAGE.strip(), 4, ""),
    "no usage": (chunked(TOKENS + DONE), 4, "3 answers had no usage"),
}


@pytest.mark.parametrize("habit", HABITS)
def test_serve_reads_other_servers(mock, load, habit):
    answer, events, warning = HABITS[habit]
    mock.answers, mock.write_bytes = [answer], 5
    result = load(mock.url, "--json")
    got = figures(result)
    assert (got["output_tokens"], got["events"]) == (3 * 4, 3 * events)
    assert warning in result.stderr if warning else not result.stderr


def test_serve_counts_short_answers_as_they_are(mock, load):
    mock.answers = [chunked(event("a", "stop") + USAGE.replace("4", "1") + DONE)]
    result = load(mock.url, "--json")
    got = figures(result)
    assert (got["output_tokens"], got["between_tokens_ms"]["p99"]) == (3, None)
    assert "3 answers were not 4 tokens long" in result.stderr


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("HTTP/1.0 503 Busy\r\n\r\ntoo\n\x1bbusy", "HTTP 503 from /v1/completions: too  busy"),
        (chunked(event("a") + 'data: {"error": "full"}\n\n' + DONE), 'event: {"error": "full"}'),
        (chunked(event("a") + "event: error\ndata: full\n\n" + DONE), "error event: full"),
        (chunked(event("a", "abort") + DONE), "abort"),
        (chunked(WHOLE)[:150], "cut during the answer"),
        (OK + event("a"), "cut before its finish_reason"),
        ("", "cut before the answer"),
        (OK + '{"choices": [{"text": "a"}]}', "no streamed completion"),
        ("Hello, this is not HTTP\r\n\r\n", "not valid HTTP"),
    ],
    ids=range(9),
)
def test_serve_reports_failures_and_counts_the_rest(mock, load, answer, cause):
    mock.answers = [answer, chunked(WHOLE), "HTTP/1.0 500 Later\r\n\r\n"]
    result = load(mock.url, "--json", "--concurrency=1")
    got = json.loads(result.stdout)
    assert (got["failed"], got["output_tokens"]) == (2, 4)
    assert cause in got["first_failure"]
    assert error_of(result) == f"error: 2 of 3 requests failed; the first: {got['first_failure']}"


def test_serve_gives_up_on_a_silent_server(mock, load):
    mock.answers = [None]
    assert "raise --timeout" in error_of(load(mock.url, "--timeout=1", "--model=m"))


def test_serve_refuses_what_it_cannot_load(mock, load):
    mock.models = '{"data": []}'
    assert "give --model" in error_of(load(mock.url))
    assert "https is not supported" in error_of(load(mock.url.replace("http", "https")))
    assert "--api-key" in error_of(load(mock.url, "--api-key=a\r\nb"))
    for url in (mock.url.removeprefix("http://"), mock.url + "x", mock.url + "/a b", "http://"):
        assert "http://HOST" in error_of(load(url))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert f"cannot connect to {address}" in error_of(load(f"http://{address}"))
