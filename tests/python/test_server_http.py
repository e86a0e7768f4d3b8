"""Connections and the life of the process, on a tiny model that has only a config."""

import contextlib
import json
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from harness.parent import check_exit_with_parent
from harness.server import Server, wait_until
from harness.tiny import write_config
from harness.wire import ENDLESS, SHORT, TIMEOUT, ask, begin_stream, connect, head, receive, request

pytestmark = pytest.mark.sanitize

LONG_CONTEXT = 2**19  # To fill it takes far longer than TIMEOUT.


@pytest.fixture(scope="module")
def server(warploom, tiny):
    """With one slot, a request is answered only when those before it have ended."""
    with Server(warploom, tiny, "--random-weights", "--max-num-seqs", "1") as server:
        yield server


@pytest.fixture(scope="module")
def long_server(warploom, tmp_path_factory):
    model = write_config(tmp_path_factory.mktemp("long"), max_position_embeddings=LONG_CONTEXT)
    flags = ("--max-num-seqs", 1, "--max-num-batched-tokens", 16, "--device", "cpu")
    with Server(warploom, model, "--random-weights", *flags) as server:
        yield server


def test_without_a_tokenizer_only_token_ids_are_served(server):
    [choice] = server.complete(**SHORT, logprobs=0, echo=True, return_token_ids=True)["choices"]
    assert (choice["text"], len(choice["token_ids"])) == ("", 4)
    ids = [1, 2, 3, *choice["token_ids"]]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in ids]
    for fields in ({"prompt": "Hi"}, {"stop": "x"}):
        status, body = ask(server, request(SHORT | fields))
        assert status == 400
        assert "tokenizer.json" in json.loads(body)["error"]["message"]


def test_one_connection_serves_every_kind_of_answer(server):
    with connect(server) as connection:
        for data, status, ending in [
            (request(SHORT | {"stream": True}), 200, b"data: [DONE]\n\n"),
            (request(SHORT | {"n": 0}), 400, b"}"),
            (head(line="GET /nowhere HTTP/1.1"), 404, b"}"),
            (head(line="GET /v1/completions HTTP/1.1"), 405, b"}"),
            (head(line="HEAD /health HTTP/1.1"), 200, b""),
            (head("Upgrade: h2c", "Connection: Upgrade", line="GET /health?a HTTP/1.1"), 200, b"}"),
            (request(SHORT), 200, b"}"),
        ]:
            connection.sendall(data)
            got, body = receive(connection, data.split()[0].decode())
            assert got == status
            assert body.endswith(ending)


@pytest.mark.parametrize(
    "fields",
    [
        [],
        ["Content-Type: application/x-www-form-urlencoded"],
        ["content-type: text/plain;charset=UTF-8", "Accept-Encoding: gzip, br"],
        ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAAAAIAAAAB"],
        ["Expect: 100-continue"],
        ["Authorization: Bearer no-key-is-asked-for"],
    ],
    ids=["bare", "curl", "fetch", "java", "impatient", "sdk"],
)
def test_the_habits_of_real_clients(server, fields):
    with connect(server) as connection:
        for data in (request(SHORT, *fields) + b"\r\n", request(SHORT, *fields)):
            connection.sendall(data)
            status, body = receive(connection)
            assert (status, json.loads(body)["usage"]["completion_tokens"]) == (200, 4)


def test_pipelined_requests_are_answered_in_order(server):
    with connect(server) as connection, connection.makefile("rb") as answers:
        connection.sendall(request(SHORT) + head("Connection: close", line="GET /no HTTP/1.1"))
        assert re.findall(rb"HTTP/1.1 (\d+)", answers.read()) == [b"200", b"404"]


def test_chunked_body_after_100_continue(server):
    data = json.dumps(SHORT).encode()
    with connect(server) as connection:
        connection.sendall(head("Transfer-Encoding: chunked", "Expect: 100-continue"))
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        for part in (data[:10], data[10:], b""):
            connection.sendall(b"%x\r\n%s\r\n" % (len(part), part))
        status, body = receive(connection)
    assert (status, json.loads(body)["usage"]["completion_tokens"]) == (200, 4)


def test_http_1_0_streams_without_chunks(server):
    line = "POST /v1/completions HTTP/1.0"
    status, body = ask(server, request(SHORT | {"stream": True}, line=line))
    assert status == 200
    assert re.fullmatch(rb"(data: \{.*\}\n\n)+data: \[DONE\]\n\n", body)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        pytest.param(head(f"Content-Length: {2**25 + 1}"), 413, id="announced"),
        pytest.param(head(f"Content-Length: {2**25 + 1}") + bytes(2**25 + 1), 413, id="sent"),
        pytest.param(head("Transfer-Encoding: chunked") + b"2000001\r\n", 413, id="chunked"),
        pytest.param(head("Cookie: " + "x" * 200_000), 431, id="header"),
        pytest.param(head("Transfer-Encoding: chunked") + b"1;" + b"x" * 10**6, 400, id="chunk"),
        pytest.param(b"hello there\r\n\r\n", 400, id="not-http"),
    ],
)
def test_unreadable_requests_are_refused(server, data, status):
    got, body = ask(server, data)
    assert (got, json.loads(body)["error"]["type"]) == (status, "invalid_request_error")


def test_the_body_limit_is_exact_and_can_be_set(warploom, tiny):
    data = json.dumps(SHORT).encode()
    with Server(warploom, tiny, "--random-weights", "--payload-limit", len(data)) as server:
        answers = [
            server.request("POST", "/v1/completions", content=data + extra) for extra in (b"", b" ")
        ]
    assert [answer.status_code for answer in answers] == [200, 413]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefilling", "decoding"])
def test_a_client_that_leaves_stops_its_work_and_frees_its_pages(long_server, phase, stream):
    def change(name):
        return long_server.metrics()[f"vllm:{name}"] - before[f"vllm:{name}"]

    before = long_server.metrics()
    endless = SHORT | {"max_tokens": LONG_CONTEXT - 3, "stream": stream}
    long_prompt = endless | {"prompt": [7] * (LONG_CONTEXT - 1), "max_tokens": 1}
    with connect(long_server) as first, connect(long_server) as second:
        first.sendall(request(long_prompt if phase == "prefilling" else endless))
        wait_until(lambda: change("kv_cache_usage_perc") > 0)
        if phase == "queued":
            second.sendall(request(endless))
            wait_until(lambda: change("num_requests_waiting") == 1)
            second.close()
            wait_until(lambda: change("num_requests_waiting") == 0)
            assert change("num_requests_running") == 1
        if phase == "decoding":
            wait_until(lambda: change("generation_tokens_total") > 0)
    leavers = 2 if phase == "queued" else 1
    wait_until(lambda: change('request_success_total{finished_reason="abort"}') == leavers)
    assert (change("num_requests_running"), change("kv_cache_usage_perc")) == (0, 0)
    assert phase != "prefilling" or change("generation_tokens_total") == 0


def test_a_slow_reader_holds_up_no_one_and_loses_nothing(server):
    with begin_stream(server, SHORT | {"logprobs": 20, "max_tokens": 500, "n": 20}) as slow:
        assert ask(server, request(SHORT))[0] == 200
        _, body = receive(slow)
    assert len(body) > 8 * 2**20, "the sockets' buffers could hold the stream"
    *chunks, done = body.removesuffix(b"\n\n").split(b"\n\n")
    scores = [json.loads(chunk[6:])["choices"][0]["logprobs"] for chunk in chunks]
    assert (sum(len(score["tokens"]) for score in scores), done) == (10_000, b"data: [DONE]")


def test_1000_open_streams_take_no_more_threads(warploom, tiny):
    with contextlib.ExitStack() as stack:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))  # The server must raise it.
        flags = ("--random-weights", "--max-num-seqs", 1)
        server = stack.enter_context(Server(warploom, tiny, *flags))
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))

        tasks = Path(f"/proc/{server.process.pid}/task")
        server.complete(**SHORT)
        threads = len(list(tasks.iterdir()))
        with connect(server) as blocker:
            blocker.sendall(request(ENDLESS))
            wait_until(lambda: server.metrics()["vllm:num_requests_running"])
            streams = [stack.enter_context(begin_stream(server, SHORT)) for _ in range(1000)]
            assert len(list(tasks.iterdir())) == threads
            assert server.get("/health").status_code == 200
        assert all(receive(stream)[1].endswith(b"[DONE]\n\n") for stream in streams)


def test_sigterm_refuses_new_requests_and_finishes_the_others(warploom, tiny):
    flags = ("--random-weights", "--max-num-seqs", 1, "--shutdown-timeout", 600)
    with Server(warploom, tiny, *flags) as server, contextlib.ExitStack() as stack:
        idle, kept, blocker = (stack.enter_context(connect(server)) for _ in range(3))
        blocker.sendall(request(ENDLESS))
        wait_until(lambda: server.metrics()["vllm:num_requests_running"])
        stream = stack.enter_context(begin_stream(server, SHORT))
        server.process.terminate()
        wait_until(lambda: "stopping" in server.log)
        with pytest.raises(ConnectionRefusedError):
            connect(server)
        kept.sendall(request(SHORT))
        assert receive(kept)[0] == 503
        blocker.close()
        assert receive(stream)[1].endswith(b"[DONE]\n\n")
        assert server.process.wait(TIMEOUT) == 0
        assert idle.recv(1) == b""


@pytest.mark.parametrize(
    ("grace", "signals"),
    [(0.1, [signal.SIGTERM]), (600, [signal.SIGINT]), (600, [signal.SIGTERM] * 2)],
    ids=["grace-ends", "sigint", "second-signal"],
)
def test_requests_that_cannot_finish_are_told_so(warploom, tiny, grace, signals):
    flags = ("--random-weights", "--max-num-seqs", 1, "--shutdown-timeout", grace)
    with Server(warploom, tiny, *flags) as server, connect(server) as whole:
        whole.sendall(request(ENDLESS))
        wait_until(lambda: server.metrics()["vllm:num_requests_running"])
        with begin_stream(server, SHORT) as stream:
            for number in signals:
                server.process.send_signal(number)
                wait_until(lambda: "stopping" in server.log)
            last_event = receive(stream)[1].split(b"data: ")[-1]
        assert "shutting down" in json.loads(last_event)["error"]["message"]
        assert receive(whole)[0] == 503
        assert server.process.wait(TIMEOUT) == 0


def test_exits_with_its_parent_but_not_with_the_thread_that_started_it(warploom, tmp_path):
    (parent := tmp_path / "parent").write_text(
        f"#!{sys.executable}\n"
        "import subprocess, sys, threading, time\n"
        f"command = [{str(warploom)!r}, *sys.argv[1:]]\n"
        "threading.Thread(target=lambda: (subprocess.Popen(command), time.sleep(0.3))).start()\n"
        "time.sleep(300)\n"
    )
    parent.chmod(0o755)
    check_exit_with_parent(parent)


def test_a_port_in_use_is_reported_before_the_model_is_opened(warploom, server, tmp_path):
    port = str(urlsplit(server.url).port)
    command = [warploom, "serve", tmp_path, "--port", port]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 1
    assert re.fullmatch(rf"error: .*{port}.*in use.*--port\n", result.stderr)
