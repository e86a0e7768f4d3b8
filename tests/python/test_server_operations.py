"""Metrics, health, the log, overload, and TGI's launcher flags."""

import re
from contextlib import ExitStack

import pytest
from harness.server import Server, StartError, wait_until
from harness.tiny import write_config
from harness.wire import ENDLESS, SHORT, begin_stream, connect, receive, request
from prometheus_client.parser import text_string_to_metric_families

pytestmark = pytest.mark.sanitize

NAME = 'a "model"\\n\nof mine'
COMPLETIONS = "/v1/completions"
LONG_CONTEXT = 2**19  # No reply fills it while a test runs.


@pytest.fixture(scope="module")
def server(warploom, tiny_chat, tmp_path_factory):
    model = tmp_path_factory.mktemp("long_chat")
    write_config(model, vocab_size=49152, max_position_embeddings=LONG_CONTEXT)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (model / name).symlink_to(tiny_chat / name)
    flags = ("--served-model-name", NAME, "--max-num-seqs", 1, "--max-queued-requests", 2)
    with Server(warploom, model, "--random-weights", "--device", "cpu", *flags) as server:
        yield server


def log_line(server, request_id):
    line = wait_until(lambda: re.search(rf"request (id={re.escape(request_id)} .*)", server.log))
    return dict(pair.split("=") for pair in line[1].split())


def test_metrics_count_what_was_served(warploom, tiny):
    prompt = list(range(150))
    with Server(warploom, tiny, "--random-weights", "--kv-cache-tokens", 640) as server:
        for _ in range(2):
            server.complete(**SHORT | {"prompt": prompt, "max_tokens": 10})
        assert server.post(COMPLETIONS, SHORT | {"prompt": []}).status_code == 400
        wait_until(lambda: server.metrics()["tgi_request_count_total"] == 3)
        got = server.metrics()
    expected = {
        "vllm:num_requests_running": 0,
        "vllm:num_requests_waiting": 0,
        "vllm:kv_cache_usage_perc": 0,
        'vllm:cache_config_info{block_size="64",num_gpu_blocks="10"}': 1,
        "vllm:prompt_tokens_total": 300,
        "vllm:generation_tokens_total": 20,
        "vllm:num_preemptions_total": 0,
        "vllm:prefix_cache_queries_total": 300,
        "vllm:prefix_cache_hits_total": 128,
        'vllm:request_success_total{finished_reason="length"}': 2,
        'vllm:request_success_total{finished_reason="stop"}': 0,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 18,
        'vllm:request_generation_tokens_bucket{le="5.0"}': 0,
        'vllm:request_generation_tokens_bucket{le="10.0"}': 2,
        'vllm:request_generation_tokens_bucket{le="+Inf"}': 2,
        "vllm:request_prompt_tokens_sum": 300,
        "tgi_queue_size": 0,
        "tgi_request_success_total": 2,
        'tgi_request_failure_total{err="validation"}': 1,
        "tgi_request_max_new_tokens_sum": 20,
    }
    assert {name: got.get(name) for name in expected} == expected
    phases = [got[f"vllm:request_{phase}_time_seconds_sum"] for phase in ("queue", "prefill")]
    phases += [got["tgi_request_validation_duration_sum"]]
    assert min(phases) > 0
    assert sum(phases) == pytest.approx(got["vllm:time_to_first_token_seconds_sum"])
    whole = sum(phases) + got["vllm:inter_token_latency_seconds_sum"]
    assert whole == pytest.approx(got["vllm:e2e_request_latency_seconds_sum"])


def test_any_model_name_is_a_valid_label(server):
    families = {f.name: f for f in text_string_to_metric_families(server.get("/metrics").text)}
    [sample] = families["vllm:num_requests_running"].samples
    assert sample.labels == {"engine": "0", "model_name": NAME}


def test_a_request_is_one_log_line_without_its_text(server):
    body = SHORT | {"prompt": "my secret words"}
    answer = server.post(COMPLETIONS + "?secret", body)
    line = log_line(server, answer.headers["x-request-id"])
    assert float(line.pop("queue_ms")) + float(line.pop("first_token_ms")) > 0
    assert float(line.pop("ms")) > 0
    assert line == {
        "id": answer.headers["x-request-id"],
        "method": "POST",
        "path": COMPLETIONS,
        "status": "200",
        "replies": "1",
        "prompt_tokens": str(answer.json()["usage"]["prompt_tokens"]),
        "cached_tokens": "0",
        "generated_tokens": "4",
        "finish": "length",
    }
    server.post(COMPLETIONS, body | {"n": "secret"}, headers={"X-Request-Id": "a status=200"})
    assert log_line(server, "a?status?200")["status"] == "400"
    with connect(server) as leaver:
        leaver.sendall(request(ENDLESS | {"n": 2}, "X-Request-Id: leaver"))
        wait_until(lambda: server.metrics()["vllm:num_requests_running"])
    assert log_line(server, "leaver").items() >= {("status", "499"), ("finish", "abort")}
    assert "secret" not in server.log
    assert "/metrics" not in server.log


def test_a_full_queue_is_refused_at_once_in_each_protocol(server):
    chat = {"model": NAME, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    with connect(server) as blocker:
        blocker.sendall(request(SHORT | {"max_tokens": LONG_CONTEXT - 3}))
        wait_until(lambda: server.metrics()["vllm:num_requests_running"])
        with begin_stream(server, SHORT) as first, begin_stream(server, SHORT) as second:
            answers = [
                server.post(COMPLETIONS, SHORT | {"stream": True}),
                server.post("/v1/messages", chat),
                server.post("/generate_stream", {"inputs": "Hi"}),
            ]
            assert {(a.status_code, a.headers["retry-after"]) for a in answers} == {(429, "1")}
            assert answers[1].json()["type"] == "error"
            assert answers[2].json()["error_type"] == "overloaded"
            assert server.get("/health").status_code == 200
            assert server.post("/tokenize", {"prompt": "Hi"}).status_code == 200
            blocker.close()
            assert all(receive(stream)[1].endswith(b"[DONE]\n\n") for stream in (first, second))
    # What the engine refuses must give its place back.
    for _ in range(4):
        assert server.post(COMPLETIONS, SHORT | {"prompt": [10**6]}).status_code == 400
    server.complete(**SHORT)


@pytest.mark.parametrize("path", ["/tokenize", "/v1/messages/count_tokens"])
def test_requests_that_wait_for_a_thread_are_limited_too(server, path):
    body = {"model": NAME, "messages": [{"role": "user", "content": "a b " * 25_000}]}
    data = request(body, line=f"POST {path} HTTP/1.1")
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(server)) for _ in range(48)]
        for part in (data[:-1], data[-1:]):  # So that all arrive together.
            for connection in connections:
                connection.sendall(part)
        assert {receive(connection)[0] for connection in connections} == {200, 429}
    assert server.post(path, body).status_code == 200


def test_the_root_is_the_page_or_else_health(server):
    assert (
        "text/html" in server.get("/", headers={"Accept": "text/html,*/*"}).headers["content-type"]
    )
    assert [server.get(path).json() for path in ("/", "/ping")] == [{"status": "ok"}] * 2


def test_health_fails_while_a_step_is_overdue(warploom, tiny):
    with Server(warploom, tiny, "--random-weights", "--stall-timeout", 0) as server:
        assert server.get("/health").status_code == 200
        with connect(server) as connection:
            connection.sendall(request(ENDLESS))
            error = wait_until(lambda: server.get("/health").json().get("message"))
            assert "finished no step" in error
            assert server.get("/health").status_code == 503
        wait_until(lambda: server.get("/health").status_code == 200)


def test_a_tgi_command_line_and_its_variables(warploom, tiny):
    line = (
        "--random-weights --hostname 127.0.0.1 --max-input-length 10 --max-total-tokens 100 "
        "--max-batch-prefill-tokens 50 --num-shard 1 --sharded false --revision main "
        "--trust-remote-code --max-best-of 4 --cors-allow-origin http://a.test,http://b.test"
    )
    env = {
        "MAX_TOTAL_TOKENS": "200",
        "MAX_BATCH_SIZE": "3",
        "MAX_CONCURRENT_REQUESTS": "5",
        "API_KEY": "k",
        "PORT": "never read",
    }
    headers = {"Authorization": "Bearer k", "Origin": "http://b.test"}
    with Server(warploom, None, "--model-id", tiny, *line.split(), env=env) as server:
        assert re.search("context 100 tokens.* 3 sequences and 50 tokens a step", server.log)
        assert "--max-best-of has no effect" in server.log
        assert server.get("/info", headers=headers).json()["max_concurrent_requests"] == 5
        assert server.post(COMPLETIONS, SHORT).status_code == 401
        for length, status in ((10, 200), (11, 400)):
            body = SHORT | {"prompt": [1] * length, "model": "any name, as at TGI"}
            assert server.post(COMPLETIONS, body, headers=headers).status_code == status


def test_max_concurrent_requests_counts_the_running_ones_too(warploom, tiny):
    flags = ("--random-weights", "--max-concurrent-requests", 2048)
    with Server(warploom, tiny, *flags) as server, connect(server) as connection:
        connection.sendall(request(ENDLESS))
        wait_until(lambda: server.metrics()["vllm:num_requests_running"])
        assert server.post(COMPLETIONS, SHORT).status_code == 429


def test_common_variables_count_only_beside_a_model_id(warploom, tiny):
    env = {"MODEL_ID": str(tiny), "HOSTNAME": "127.0.0.2", "QUANTIZE": "awq", "API_KEY": "k"}
    with Server(warploom, tiny, "--random-weights", env=env) as server:
        server.complete(**SHORT)
    with pytest.raises(StartError, match="QUANTIZE"), Server(warploom, None, env=env):
        pass
    with Server(warploom, None, "--random-weights", env=env | {"QUANTIZE": ""}) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.get("/health").status_code == 200
