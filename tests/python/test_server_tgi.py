"""TGI's routes through its two real clients, on SmolLM2-135M-Instruct."""

import importlib
import json
import re
import sys
from pathlib import Path

import httpx
import huggingface_hub
import jsonschema
import pytest
from harness.reference import Reference
from harness.server import Server
from transformers import AutoTokenizer

sys.path.append(str(Path(sys.prefix, "text-generation")))  # Where ./dev installs it.
text_generation = importlib.import_module("text_generation")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Of the old client.

CONTEXT = 128
TOLERANCE = 1e-3
PROMPT = "The sky looks blue by day because"
COUNTING = "1, 2, 3, 4, 5,"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SCHEMA = {
    "type": "object",
    "properties": {"blue": {"type": "boolean"}},
    "required": ["blue"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def server(warploom, smollm):
    flags = ("--served-model-name", "smol", "--max-model-len", CONTEXT, "--dtype", "float32")
    with Server(warploom, smollm, "--device", "cpu", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return text_generation.Client(server.url, timeout=120)


@pytest.fixture(scope="module")
def hub(server):
    with huggingface_hub.InferenceClient(server.url, token="none") as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return AutoTokenizer.from_pretrained(smollm)


def generate(server, inputs=PROMPT, **parameters):
    body = {"inputs": inputs, "parameters": {"max_new_tokens": 4, "details": True} | parameters}
    response = server.post("/generate", body)
    assert response.status_code == 200, response.text
    return response.json()


def both_ways(client, prompt, **parameters):
    """The reply, which must be the same streamed and unstreamed, and the sum of its tokens."""
    whole = client.generate(prompt, **parameters)
    *others, last = events = list(client.generate_stream(prompt, **parameters))
    assert all(event.generated_text is None and event.details is None for event in others)
    assert [event.token for event in events] == whole.details.tokens
    assert last.generated_text == whole.generated_text
    assert "".join(e.token.text for e in events if not e.token.special) == whole.generated_text
    assert last.details.finish_reason == whole.details.finish_reason
    assert last.details.generated_tokens == whole.details.generated_tokens == len(events)
    return whole


def test_tokens_and_logprobs_are_those_of_transformers(client, smollm, tokenizer):
    reference = Reference(smollm)
    prompt = tokenizer.encode(PROMPT)
    greedy = reference.greedy(prompt, 6)
    reply = client.generate(PROMPT, max_new_tokens=6, decoder_input_details=True, top_n_tokens=3)
    details = reply.details
    assert reply.generated_text == tokenizer.decode(greedy)
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 6, None)

    tokens = [*details.prefill, *details.tokens]
    assert [token.id for token in tokens] == prompt + greedy
    assert "".join(token.text for token in tokens) == PROMPT + reply.generated_text
    expected = [None, *reference.logprobs(prompt + greedy).tolist()]
    assert [token.logprob for token in tokens] == pytest.approx(expected, abs=TOLERANCE)
    rows = reference.distributions(prompt + greedy)[len(prompt) - 1 : -1]
    for top, row in zip(details.top_tokens, rows, strict=True):
        logprobs, ids = row.topk(3)
        assert [token.id for token in top] == ids.tolist()
        assert [token.logprob for token in top] == pytest.approx(logprobs.tolist(), abs=TOLERANCE)


def test_the_end_token_is_special_and_no_part_of_the_text(client, tokenizer):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    reply = both_ways(client, prompt, max_new_tokens=30, stop_sequences=["<|im_end|>"])
    last = reply.details.tokens[-1]
    assert (last.text, last.special) == ("<|im_end|>", True)
    assert reply.details.finish_reason == "eos_token"
    assert "Paris" in reply.generated_text


def test_a_stop_string_stays_in_the_text(client):
    reply = both_ways(client, COUNTING, stop_sequences=[", 7"])
    assert (reply.generated_text, reply.details.finish_reason) == (" 6, 7", "stop_sequence")
    within_a_token = both_ways(client, "The capital of France is", stop_sequences=["Par"])
    assert within_a_token.generated_text == " Par"


def test_a_stop_string_may_spell_a_special_token(client):
    turns = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n" * 3
    reply = both_ways(client, turns, stop_sequences=["<|im_start|>"])
    assert reply.details.tokens[-1].text == "<|im_start|>"
    assert reply.details.finish_reason == "stop_sequence"


def test_characters_that_span_tokens(client):
    grammar = text_generation.types.Grammar(type="regex", value="🦩東é")
    assert both_ways(client, PROMPT, grammar=grammar).generated_text == "🦩東é"
    assert both_ways(client, PROMPT, grammar=grammar, max_new_tokens=1).generated_text == "\ufffd"


def test_what_turns_sampling_on(client, server):
    sampled = both_ways(client, PROMPT, temperature=1.5, seed=2**64 - 1, max_new_tokens=6)
    assert sampled.details.seed == 2**64 - 1
    greedy = generate(server, max_new_tokens=6)["generated_text"]
    assert sampled.generated_text != greedy
    for on in {"do_sample": True}, {"top_k": 5}, {"top_p": 0.5}:
        assert generate(server, max_new_tokens=1, seed=3, **on)["details"]["seed"] == 3
    neutral = {"top_p": 1, "typical_p": 1, "watermark": False, "adapter_id": None, "other": 1}
    for off in neutral, {"do_sample": True, "temperature": 0}:
        reply = generate(server, max_new_tokens=6, **off)
        assert (reply["generated_text"], reply["details"]["seed"]) == (greedy, None)


def test_best_of_takes_the_highest_mean_logprob(client):
    reply = client.generate(PROMPT, best_of=3, do_sample=True, max_new_tokens=4)
    others = reply.details.best_of_sequences
    means = [
        sum(token.logprob for token in sample.tokens) / sample.generated_tokens
        for sample in (reply.details, *others)
    ]
    assert (len(means), max(means)) == (3, means[0])
    again = client.generate(PROMPT, seed=others[1].seed, do_sample=True, max_new_tokens=4)
    assert again.generated_text == others[1].generated_text


def test_truncate_keeps_the_last_tokens(server, tokenizer):
    inputs = "東京 " * 20 * CONTEXT + PROMPT  # Too long to tokenize whole.
    reply = generate(server, inputs, truncate=9, decoder_input_details=True, max_new_tokens=0)
    assert [token["id"] for token in reply["details"]["prefill"]] == tokenizer.encode(inputs)[-9:]
    assert (reply["generated_text"], reply["details"]["tokens"]) == ("", [])
    [last] = server.post("/tokenize", {"inputs": inputs, "parameters": {"truncate": 1}}).json()
    assert (last["text"], last["stop"]) == (" because", len(inputs.encode()))


@pytest.mark.parametrize(
    ("kind", "value"),
    [("json", SCHEMA), ("json_object", json.dumps(SCHEMA)), ("json_schema", {"schema": SCHEMA})],
)
def test_json_grammars(hub, kind, value):
    grammar = {"type": kind, "value": value}
    text = hub.text_generation(PROMPT, grammar=grammar, return_full_text=False, max_new_tokens=100)
    jsonschema.validate(json.loads(text), SCHEMA)


def test_inference_client(hub, tokenizer):
    assert hub.text_generation(COUNTING, max_new_tokens=3) == COUNTING + " 6,"
    assert list(hub.text_generation(COUNTING, max_new_tokens=3, stream=True)) == [" ", "6", ","]
    settings = {"max_new_tokens": 3, "details": True, "top_n_tokens": 2, "return_full_text": False}
    whole = hub.text_generation(COUNTING, **settings)
    events = list(hub.text_generation(COUNTING, stream=True, **settings))
    assert [event.index for event in events] == [1, 2, 3]
    assert [event.top_tokens for event in events] == whole.details.top_tokens
    assert events[-1].generated_text == whole.generated_text == " 6,"
    assert events[-1].details.input_length == len(tokenizer.encode(COUNTING))


def test_inference_client_chats(hub):
    settings = {"temperature": 0, "max_tokens": 12}
    text = hub.chat_completion(QUESTION, **settings).choices[0].message.content
    assert "Paris" in text
    chunks = hub.chat_completion(QUESTION, stream=True, **settings)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    schema = {"type": "json_schema", "json_schema": {"name": "sky", "schema": SCHEMA}}
    reply = hub.chat_completion(QUESTION, response_format=schema, temperature=0, max_tokens=60)
    jsonschema.validate(json.loads(reply.choices[0].message.content), SCHEMA)


def test_info_and_health(server, smollm):
    client = huggingface_hub.InferenceClient(server.url, provider="hf-inference", token="none")
    assert client.health_check()
    info = client.get_endpoint_info()
    assert (info["model_id"], info["model_sha"]) == ("smol", smollm.name)
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (CONTEXT - 1, CONTEXT)
    for path in "/", "/ping":
        assert httpx.get(server.url + path, trust_env=False).status_code == 200


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (["--quantize", "fp8", "--kv-cache-dtype", "fp8_e4m3fn"], {}),
        ([], {"QUANTIZE": "fp8", "KV_CACHE_DTYPE": "fp8_e4m3fn"}),
    ],
    ids=["flags", "variables"],
)
def test_the_launchers_fp8_settings(warploom, tiny, flags, env):
    flags = ["--model-id", tiny, "--random-weights", "--device", "cpu", *flags]
    with Server(warploom, None, *flags, env=env) as server:
        info = server.get("/info").json()
    precision = info["model_dtype"], info["quantization"], info["kv_cache_dtype"]
    assert precision == ("bfloat16", "fp8", "float8_e4m3fn")


def test_each_route_has_its_shape_and_headers(server, tokenizer):
    inputs = "Zoë counts: " + COUNTING
    body = {"inputs": inputs, "parameters": {"max_new_tokens": 2}}
    response = server.post("/generate", body)
    assert response.json() == {"generated_text": " 6"}
    counts = "x-compute-characters", "x-prompt-tokens", "x-generated-tokens"
    expected = [len(inputs), len(tokenizer.encode(inputs)), 2]
    assert [int(response.headers[name]) for name in counts] == expected
    total, *parts = (
        int(response.headers[f"x-{name}-time"])
        for name in ("total", "validation", "queue", "inference")
    )
    assert min(parts) >= 0
    assert total - sum(parts) in range(len(parts))  # Each is rounded down.

    for path in "/", "/invocations":
        assert server.post(path, body).json() == [{"generated_text": inputs + " 6"}]
    stream = server.post("/generate_stream", body)
    assert stream.headers["x-accel-buffering"] == "no"
    _, last = map(json.loads, re.findall("data:(.*)", stream.text))  # No [DONE].
    assert (last["generated_text"], last["details"]) == (" 6", None)


def test_invocations_takes_openais_bodies_too(server):
    for body, kind in (
        ({"messages": QUESTION}, "chat.completion"),
        ({"prompt": PROMPT}, "text_completion"),
    ):
        assert server.post("/invocations", body | {"max_tokens": 1}).json()["object"] == kind


def spans(tokenizer, text):
    encoded = tokenizer(text, return_offsets_mapping=True)
    return [
        {
            "id": token,
            "text": text[a:b],
            "start": len(text[:a].encode()),
            "stop": len(text[:b].encode()),
        }
        for token, (a, b) in zip(encoded.input_ids, encoded.offset_mapping, strict=True)
    ]


def test_tokenize_gives_the_spans_of_transformers_in_bytes(server, tokenizer):
    text = "Grüße  aus 東京 🙂<|im_end|>\n"
    assert server.post("/tokenize", {"inputs": text}).json() == spans(tokenizer, text)
    chat = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    assert server.post("/chat_tokenize", {"messages": QUESTION}).json() == {
        "tokenize_response": spans(tokenizer, chat),
        "templated_text": chat,
    }


BAD_INPUTS = [None, "", ["a"], "word " * CONTEXT, "a" * 100 * CONTEXT]
BAD_PARAMETERS = [
    {"max_new_tokens": -1},
    {"max_new_tokens": CONTEXT},
    {"temperature": -1},
    {"top_p": 0},
    {"top_k": -1},
    {"repetition_penalty": 0},
    {"frequency_penalty": 3},
    {"seed": "one"},
    {"stop": "end"},
    {"stop": ["end"] * 65},
    {"truncate": 0},
    {"best_of": 17},
    {"top_n_tokens": 21},
    {"typical_p": 0.9},
    {"watermark": True},
    {"adapter_id": "lora"},
    {"grammar": {"type": "regex", "value": "(a"}},
    {"grammar": {"type": "json", "value": "{"}},
    {"grammar": {"type": "json_schema", "value": {}}},
    {"grammar": {"type": "xml", "value": ""}},
]
BAD_IN_A_STREAM = [{"best_of": 2}, {"decoder_input_details": True}, {"max_new_tokens": 0}]


def assert_refused(response, field):
    assert response.status_code == 422, response.text
    assert response.json()["error_type"] == "validation"
    assert re.match(f"Input validation error: .*{field}", response.json()["error"])


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_bad_input_is_a_422_that_names_the_field(server, path):
    for inputs in BAD_INPUTS:
        assert_refused(server.post(path, {"inputs": inputs}), "inputs")
    assert_refused(server.post(path, {"inputs": PROMPT, "parameters": 5}), "parameters")
    assert_refused(server.post(path, [PROMPT]), "JSON object")
    for parameters in BAD_PARAMETERS + (BAD_IN_A_STREAM if "stream" in path else []):
        [field] = parameters
        assert_refused(server.post(path, {"inputs": PROMPT, "parameters": parameters}), field)


def test_the_clients_raise_their_own_errors(client, hub):
    settings = {"max_new_tokens": CONTEXT}
    for call in client.generate, client.generate_stream:
        with pytest.raises(text_generation.errors.ValidationError, match="max_new_tokens"):
            list(call(PROMPT, **settings))
    for stream in False, True:
        with pytest.raises(huggingface_hub.errors.ValidationError, match="max_new_tokens"):
            hub.text_generation(PROMPT, stream=stream, **settings)


def test_a_large_limit_ends_with_an_ample_context(warploom, tiny_chat):
    with Server(warploom, tiny_chat, "--random-weights", "--max-model-len", 1030) as server:
        grammar = {"type": "regex", "value": "yes"}
        reply = generate(server, "Hi", max_new_tokens=10**6, grammar=grammar)
        assert reply["generated_text"] == "yes"
