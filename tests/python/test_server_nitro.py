"""A server that starts without a model, driven as Nitro's clients drive it."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from harness.server import Server, wait_until
from harness.tiny import CONTEXT, write_config
from harness.wire import ENDLESS, SHORT, TIMEOUT, begin_stream, connect, receive, request

pytestmark = pytest.mark.sanitize

NITRO = "/inferences/tensorrtllm"
SUCCESSOR = "/inferences/tensorrt-llm"
FLAGS = ("--enable-admin", "--random-weights", "--device", "cpu", "--max-num-seqs", 1)


@pytest.fixture
def server(warploom):
    with Server(warploom, None, *FLAGS) as server:
        yield server


def load(server, folder, **fields):
    answer = server.post(f"{NITRO}/loadmodel", {"engine_path": str(folder), "ngl": 100} | fields)
    assert (answer.status_code, answer.json()) == (200, {"message": "Model loaded successfully"})


def context(server):
    return server.get(f"{NITRO}/modelstatus").json()["model_data"]["ctx_len"]


def assert_empty(server):
    assert server.get("/healthz").text == "Nitro is alive!!!"
    assert server.get(f"{SUCCESSOR}/modelstatus").json() == {"model_loaded": False}
    assert server.get("/v1/models").json()["data"] == []
    assert server.get("/health").status_code == 503
    assert server.metrics() == {}
    for path in ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/generate"):
        answer = server.post(path, {})
        assert (answer.status_code, "no model is loaded" in answer.text) == (503, True)


def test_load_switch_and_unload(server, tiny):
    assert_empty(server)
    load(server, tiny, ctx_len=128)
    assert (context(server), server.get("/health").status_code) == (128, 200)
    server.complete(**SHORT)

    body = {"model_path": str(tiny), "ctx_len": 10 * CONTEXT, "model": "second", "n_parallel": 1}
    assert server.post(f"{SUCCESSOR}/loadmodel", body).status_code == 200
    assert context(server) == CONTEXT
    assert server.complete(**SHORT)["model"] == "second"

    assert server.post(f"{NITRO}/unloadmodel", {}).status_code == 200
    assert_empty(server)


def test_chat_streams_unasked_but_openais_sdk_still_works(server, tiny_chat):
    load(server, tiny_chat, ctx_len=64)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "model": "any", "max_tokens": 64}
    *events, done = server.post("/v1/chat/completions", chat).text.split("\n\n")[:-1]
    assert done == "data: [DONE]"
    deltas = [json.loads(event[6:])["choices"][0]["delta"] for event in events]
    text = "".join(delta.get("content") or "" for delta in deltas)

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        whole = client.chat.completions.create(**chat)
    assert whole.choices[0].message.content == text != ""  # Greedy by default.

    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    refusal = server.post("/v1/chat/completions", chat | {"messages": [image]})
    assert (refusal.status_code, "only text is served" in refusal.text) == (400, True)
    assert whole.usage.total_tokens == 64
    unstreamed = server.post("/v1/chat/completions", chat | {"stream": False})
    assert unstreamed.json()["object"] == "chat.completion"


def test_a_failed_load_names_its_cause_and_keeps_the_old_model(server, tiny, tmp_path):
    compiled, broken = (tmp_path / name for name in ("compiled", "broken"))
    for folder in (compiled, broken):
        folder.mkdir()
    (compiled / "rank0.engine").touch()
    # This one fails only after the old model has made way.
    (write_config(broken) / "tokenizer.json").write_text("{")
    load(server, tiny, ctx_len=128)
    for body, cause in [
        ({}, "engine_path"),
        ({"engine_path": str(tmp_path / "absent")}, "absent"),
        ({"model_path": str(compiled)}, "TensorRT engine"),
        ({"engine_path": str(tiny), "ctx_len": 0}, "ctx_len"),
        ({"engine_path": str(broken)}, "tokenizer.json"),
    ]:
        answer = server.post(f"{NITRO}/loadmodel", body)
        assert answer.status_code == 400
        assert cause in answer.json()["message"]
        assert context(server) == 128
        server.complete(**SHORT)


def test_a_switch_lets_accepted_requests_finish(server, tiny):
    load(server, tiny)
    with ThreadPoolExecutor() as pool, connect(server) as blocker:
        blocker.sendall(request(ENDLESS))
        wait_until(lambda: server.metrics()["vllm:num_requests_running"])
        with begin_stream(server, SHORT) as stream:
            switch = pool.submit(load, server, tiny, ctx_len=128)
            wait_until(lambda: server.get("/health").status_code == 503)
            assert not switch.done()
            blocker.close()
            assert receive(stream)[1].endswith(b"[DONE]\n\n")
        switch.result()
    assert context(server) == 128


@pytest.mark.parametrize("prefix", ["", "/inferences"])
def test_destroy_ends_a_busy_server(server, tiny, prefix):
    load(server, tiny)
    with connect(server) as connection:
        connection.sendall(request(ENDLESS))
        wait_until(lambda: server.metrics()["vllm:num_requests_running"])
        assert server.request("DELETE", f"{prefix}/processmanager/destroy").status_code == 200
        assert receive(connection)[0] == 503
    assert server.process.wait(TIMEOUT) == 0
