"""Connections and the life of the process, on a tiny model that has only a config."""

import contextlib
import http.client
import json
import re
import select
import signal
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from harness.server import Server
from harness.tiny import CONTEXT

pytestmark = pytest.mark.sanitize

SHORT = {"prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": True, "temperature": 0}
ENDLESS = SHORT | {"n": 2048, "max_tokens": CONTEXT - 3}  # Far more work than TIMEOUT allows.
TIMEOUT = 60


@pytest.fixture(scope="module")
def server(warploom, tiny):
    """With one slot, a request is answered only when those before it have ended."""
    with Server(warploom, tiny, "--random-weights", "--max-num-seqs", "1") as server:
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.url).port), TIMEOUT)


def head(*fields, line="POST /v1/completions HTTP/1.1"):
    return "\r\n".join([line, "Host: localhost", *fields, "", ""]).encode()


def request(body, **line):
    data = json.dumps(body).encode()
    return head(f"Content-Length: {len(data)}", **line) + data


def receive(connection, method="POST"):
    with http.client.HTTPResponse(connection, method=method) as response:
        response.begin()
        return response.status, response.read()


def ask(server, data):
    with connect(server) as connection:
        connection.sendall(data)
        return receive(connection)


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


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_work(server, stream):
    with connect(server) as leaver, connect(server) as waiter:
        leaver.sendall(request(ENDLESS | {"stream": stream}))
        assert not stream or leaver.recv(1)
        # Ask until a request is stuck, which shows that the endless one is running.
        for _ in range(1000):
            waiter.sendall(request(SHORT))
            if not select.select([waiter], [], [], 0.5)[0]:
                break
            receive(waiter)
        else:
            pytest.fail("the endless request never ran")
        leaver.close()
        assert receive(waiter)[0] == 200


def test_a_slow_reader_holds_up_no_one_and_loses_nothing(server):
    with connect(server) as slow:
        slow.sendall(request(SHORT | {"stream": True, "logprobs": 20, "max_tokens": 500, "n": 20}))
        assert slow.recv(1, socket.MSG_PEEK)
        assert ask(server, request(SHORT))[0] == 200
        _, body = receive(slow)
    assert len(body) > 8 * 2**20, "the sockets' buffers could hold the stream"
    *chunks, done = body.removesuffix(b"\n\n").split(b"\n\n")
    scores = [json.loads(chunk[6:])["choices"][0]["logprobs"] for chunk in chunks]
    assert (sum(len(score["tokens"]) for score in scores), done) == (10_000, b"data: [DONE]")


def test_many_streams_take_no_more_threads(server):
    tasks = Path(f"/proc/{server.process.pid}/task")
    threads = len(list(tasks.iterdir()))
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(server)) for _ in range(200)]
        for connection in connections:
            connection.sendall(request(SHORT | {"stream": True}))
        assert all(receive(connection)[1].endswith(b"[DONE]\n\n") for connection in connections)
        assert len(list(tasks.iterdir())) == threads


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_busy_server_with_status_0(warploom, tiny, number):
    with Server(warploom, tiny, "--random-weights") as server, connect(server) as connection:
        connection.sendall(request(ENDLESS | {"stream": True}))
        assert connection.recv(1)
        server.process.send_signal(number)
        assert server.process.wait(TIMEOUT) == 0


def test_a_port_in_use_is_reported_before_the_model_is_opened(warploom, server, tmp_path):
    port = str(urlsplit(server.url).port)
    command = [warploom, "serve", tmp_path, "--port", port]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 1
    assert re.fullmatch(rf"error: .*{port}.*in use.*--port\n", result.stderr)
