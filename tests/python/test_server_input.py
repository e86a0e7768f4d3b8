"""Bad and odd request bodies, sent to a tiny model with SmolLM2's tokenizer."""

import json
import threading
import urllib.parse

import httpx
import pytest
from harness.server import Server
from harness.tiny import write_config

pytestmark = pytest.mark.sanitize

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
GOOD = {
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    RESPONSES: {"input": "Hi"},
}
BOTH = (COMPLETIONS, CHAT)
TOOL = {"type": "function", "function": {"name": "f"}}
BROKEN_SCHEMAS = [
    {"type": "no such type"},
    {"$ref": "#/nowhere"},
    {"type": "integer", "minimum": 2, "maximum": 1},
    {"enum": ["x" * 2**20]},
    "{",
]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}

# For each field, values that both routes refuse.
BAD_ON_BOTH = {
    "model": [5],
    "max_tokens": [-1, 256, 2**31, 2**32 + 1, 10**30, 1.5, "5", True],
    "max_completion_tokens": [-1, 256],
    "n": [0, 2049, 2**32 + 1],
    "temperature": [-1, 1e300, "hot"],
    "top_k": [-2, 2**32],
    "top_p": [0, 1.5],
    "min_p": [-0.1, 2],
    "repetition_penalty": [0, 1e-60],
    "presence_penalty": [3],
    "frequency_penalty": [-3, []],
    "seed": [2**64, 0.5, "x"],
    "stop": [5, ["x"] * 65, "x" * 1025],
    "stop_token_ids": [[49152], [-1], "x", [1] * 1025],
    "logit_bias": [[], {"x": 1}, {"49152": 1}, {"4294967297": 1}, {"1": 101}],
    "ignore_eos": [1],
    "stream_options": [True],
    "response_format": [
        "json",
        {"type": "structural_tag"},
        *({"type": "json_schema", "json_schema": {"schema": bad}} for bad in BROKEN_SCHEMAS),
    ],
    "guided_json": BROKEN_SCHEMAS,
    "guided_regex": ["(", 5],
    "guided_choice": [[], "a"],
    "guided_grammar": ["root ::= missing", ""],
    "best_of": [2],
    "min_tokens": [-1, 2],
    "prompt_logprobs": [-1, 21],
    "truncate_prompt_tokens": [0, -2],
    "allowed_token_ids": [[], [49152], [1] * 49153],
    "bad_words": ["x", ["x"] * 1025],
    "priority": [0.5],
    "cache_salt": [5, "x" * 1025],
    "use_beam_search": [True],
}
BAD_PROMPTS = [None, "", [], [[]], 5, [49152], [-1], [2**32 + 1], [1.5], [1, "x"], [1] * 256]
BAD_PROMPTS += ["word " * 300, "x" * 10**6, ["fine", [49152]], ["x"] * 2049]
BAD_MESSAGES = [
    (None, "messages"),
    ([], "messages"),
    (["Hi"], "messages[0]"),
    ([{"content": "Hi"}], "messages[0].role"),
    ([{"role": "robot", "content": "Hi"}], "messages[0].role"),
    ([{"role": "user"}], "messages[0].content"),
    ([{"role": "user", "content": [IMAGE]}], "messages[0].content[0].type"),
    ([{"role": "assistant", "tool_calls": [{}]}], "messages[0].tool_calls[0].name"),
    ([{"role": "user", "content": "word " * 300}], "messages"),
    ([{"role": "user", "content": "x" * 10**6}], "messages"),
]
BAD = [
    *((path, {k: v}, k) for path in BOTH for k, values in BAD_ON_BOTH.items() for v in values),
    *((COMPLETIONS, {"prompt": prompt}, "prompt") for prompt in BAD_PROMPTS),
    *((CHAT, {"messages": messages}, param) for messages, param in BAD_MESSAGES),
    (COMPLETIONS, {"prompt": ["x", None]}, "prompt[1]"),
    (COMPLETIONS, {"prompt": [1] * 8193, "n": 2048}, "n"),
    (COMPLETIONS, {"logprobs": 21}, "logprobs"),
    (COMPLETIONS, {"suffix": "x"}, "suffix"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (COMPLETIONS, {"allowed_token_ids": list(range(9000)), "n": 2048}, "n"),
    (COMPLETIONS, {"bad_words": [" "]}, "bad_words[0]"),
    (COMPLETIONS, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
    (COMPLETIONS, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"chat_template_kwargs": []}, "chat_template_kwargs"),
    (
        CHAT,
        {"continue_final_message": True, "add_generation_prompt": True},
        "continue_final_message",
    ),
    (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type"),
    (
        CHAT,
        {"tools": [{"function": {"name": "f", "parameters": 5}}]},
        "tools[0].function.parameters",
    ),
    (CHAT, {"tools": [TOOL, TOOL]}, "tools"),
    (CHAT, {"functions": [{"name": ""}]}, "functions"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tools": [TOOL], "tool_choice": "sometimes"}, "tool_choice"),
    (CHAT, {"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
    *((RESPONSES, {"input": bad}, "input") for bad in (None, [], 5, "word " * 300, "x" * 10**6)),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "input[0].type"),
    (RESPONSES, {"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0].type"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"max_output_tokens": 256}, "max_output_tokens"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": "{"}}}, "text.format"),
    ("/tokenize", {}, "prompt"),
    ("/tokenize", {"messages": []}, "messages"),
    *(("/detokenize", {"tokens": bad}, "tokens") for bad in (None, [49152], [-1], [1] * 16385)),
]


@pytest.fixture(scope="module")
def client(warploom, tiny_chat):
    with (
        Server(warploom, tiny_chat, "--random-weights", "--max-model-len", "256") as server,
        httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client,
    ):
        yield client


def test_bad_fields_are_named_and_leave_neighbours_unchanged(client):
    body = {"prompt": "Once upon a time", "max_tokens": 24, "seed": 1, "logprobs": 2}
    alone = client.post(COMPLETIONS, json=body).json()["choices"]
    neighbours = []
    done = threading.Event()

    def keep_asking():
        while not done.is_set():
            neighbours.append(client.post(COMPLETIONS, json=body).json().get("choices"))

    thread = threading.Thread(target=keep_asking)
    thread.start()
    try:
        for path, fields, param in BAD:
            for stream in (False, True):
                response = client.post(path, json=GOOD.get(path, {}) | fields | {"stream": stream})
                case = f"{path} {str(fields)[:80]}: {response.text[:300]}"
                assert response.status_code == 400, case
                error = response.json()["error"]
                assert (error["param"], error["type"]) == (param, "invalid_request_error"), case
                assert len(error["message"]) < 400, case
    finally:
        done.set()
        thread.join()
    assert neighbours
    assert neighbours == [alone] * len(neighbours)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "Hi"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (rb'{"prompt": "\ud800"}', "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": 1e999}', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b"[" * 10**6, "64 levels"),
        (json.dumps(dict.fromkeys(range(2049))), "2048 keys"),
        (json.dumps([{"a": 0}] * 200_001), "200000 keys"),
        (b"[" + b"0," * 4_000_000 + b"0]", "4000000 values"),
        (b"[" + b'"",' * 500_000 + b"0]", "500000 strings, lists and objects"),
    ],
    ids=lambda value: repr(value[:40]),
)
def test_unreadable_bodies(client, body, message):
    response = client.post(COMPLETIONS, content=body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


@pytest.mark.parametrize("path", BOTH)
def test_nulls_unknown_fields_and_harmless_values_change_nothing(client, path):
    body = GOOD[path] | {"seed": -1, "max_tokens": 4}
    harmless = {"tools": [], "response_format": {"type": "text"}, "stop": [""], "max_tokens": 4.0}
    expected = client.post(path, json=body).json()["choices"]
    for other in (dict.fromkeys(BAD_ON_BOTH) | body, body | harmless | {"mood": {"a": [1]}}):
        assert client.post(path, json=other).json()["choices"] == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-30, "seed": 2**64 - 1},
        {"temperature": 1e38, "top_k": 2**31 - 1, "seed": -(2**63)},
        {"repetition_penalty": 1e-38, "top_p": 1e-30},
        {"repetition_penalty": 1e38, "top_k": -1},
        {"prompt": "\0"},
        {"priority": -(2**63), "cache_salt": "\0" * 1024, "min_tokens": 3},
        {"allowed_token_ids": list(range(49152)), "bad_words": [str(n) for n in range(1024)]},
        {"prompt": [1] * 1000, "truncate_prompt_tokens": -1, "stop": ["x" * 1024] * 64},
    ],
)
def test_extreme_legal_values(client, fields):
    body = {"prompt": "Hi", "max_tokens": 3, "ignore_eos": True, "logprobs": 20} | fields
    [choice] = client.post(COMPLETIONS, json=body).json()["choices"]
    assert [-9999 < value <= 0 for value in choice["logprobs"]["token_logprobs"]] == [True] * 3


def test_default_length_is_16_or_what_the_context_leaves(client):
    assert client.get("/v1/models").json()["data"][0]["max_model_len"] == 256
    for length, generated in ((5, 16), (250, 6)):
        reply = client.post(COMPLETIONS, json={"prompt": [100] * length, "ignore_eos": True}).json()
        assert reply["usage"]["completion_tokens"] == generated
        assert reply["choices"][0]["finish_reason"] == "length"
    refusal = client.post(COMPLETIONS, json={"prompt": [100] * 256}).json()["error"]
    assert refusal["code"] == "context_length_exceeded"


def test_usage_in_a_stream_needs_a_stream(client):
    response = client.post(CHAT, json=GOOD[CHAT] | {"stream_options": {"include_usage": True}})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "stream_options")


def test_a_model_is_found_by_a_name_with_slashes(client):
    [card] = client.get("/v1/models").json()["data"]
    assert client.get("/v1/models/" + urllib.parse.quote(card["id"], safe="")).json() == card
    assert client.get("/v1/models/other%").status_code == 404


@pytest.mark.parametrize("path", BOTH)
def test_random_bytes_are_the_same_text_streamed_or_not(client, path, tiny_chat):
    """The ids below 245 are special tokens and single bytes, which form characters only by luck."""
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(
        str(tiny_chat / "tokenizer.json")
    )
    body = GOOD[path] | {"max_tokens": 60, "n": 8, "seed": 0, "ignore_eos": True}
    body |= {"allowed_token_ids": list(range(245)), "return_token_ids": True}

    def text_of(choice):
        return choice.get("text", choice.get("message", choice.get("delta", {})).get("content"))

    whole = client.post(path, json=body).json()["choices"]
    assert [text_of(c) for c in whole] == [tokenizer.decode(c["token_ids"]) for c in whole]
    streamed = [""] * 8
    *events, done, _ = client.post(path, json=body | {"stream": True}).content.split(b"\n\n")
    for event in events:
        [choice] = json.loads(event.decode().removeprefix("data: "))["choices"]
        streamed[choice["index"]] += text_of(choice)
    assert (streamed, done) == ([text_of(choice) for choice in whole], b"data: [DONE]")


def test_a_text_of_far_too_many_tokens_is_refused_or_its_end_is_read(warploom, tmp_path, smollm):
    folder = write_config(tmp_path, vocab_size=49152, max_position_embeddings=4096)
    (folder / "tokenizer.json").symlink_to(smollm / "tokenizer.json")
    text = "a1" * 70_000  # Within the limit on bytes, with a token for each.
    with Server(warploom, folder, "--random-weights", "--device=cpu") as server:
        assert server.post("/tokenize", {"prompt": text[:134_000]}).json()["count"] == 134_000
        for path in (COMPLETIONS, "/tokenize"):
            error = server.post(path, {"prompt": text}).json()["error"]
            assert "over 135168 tokens" in error["message"]
            assert error["code"] == "context_length_exceeded"
        assert "over 135168 tokens" in server.post("/generate", {"inputs": text}).text
        [last] = server.post("/tokenize", {"inputs": text, "parameters": {"truncate": 1}}).json()
        assert (last["text"], last["stop"]) == ("1", len(text))
