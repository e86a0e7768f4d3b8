"""The Messages API through the real `anthropic` client."""

import json
from contextlib import contextmanager

import anthropic
import httpx
import jsonschema
import pydantic
import pytest
from harness.scripted import write_scripted
from harness.server import Server
from transformers import AutoTokenizer

CONTEXT = 512
KEY = "secret"
END_OF_TURN = 2
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"name": "weather", "description": "Today's weather.", "input_schema": CITY},
    {"name": "clock", "description": "The time.", "input_schema": CITY},
]
# SmolLM2's template knows neither tools nor reasoning. This one has both, in Qwen's markers.
TEMPLATE = """\
{% if tools %}<|im_start|>system
Call a tool as <tool_call>
{"name": ..., "arguments": ...}
</tool_call>
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% endif %}{% endif %}"""
SCRIPT = [
    "<think>\nI should",
    " look it up.",
    "\n</think>\n\nOne",
    " moment, please.",
    '\n<tool_call>\n{"name": "weather", "arguments": {"ci',
    'ty": "Paris"}}\n</tool_call>',
    '\n<tool_call>\n{"name": "clock", "arguments": {"city": "Rome"}}\n</tool_call>',
]


class Client:
    def __init__(self, server, sdk):
        self.server = server
        self.messages = sdk.messages

    def ask(self, messages=QUESTION, **fields):
        """The greedy reply, which must be the same streamed and unstreamed."""
        defaults = {"model": "claude-any", "max_tokens": 24, "extra_body": {"temperature": 0}}
        fields = defaults | {"messages": messages} | fields
        whole = self.messages.create(**fields)
        with self.messages.stream(**fields) as stream:
            streamed = stream.get_final_message()
        assert essence(streamed) == essence(whole)
        return whole

    def count(self, messages, **fields):
        return self.messages.count_tokens(model="smol", messages=messages, **fields).input_tokens

    def post(self, body, key=KEY):
        url = f"{self.server.url}/v1/messages"
        return httpx.post(url, json=body, headers={"x-api-key": key}, trust_env=False, timeout=60)


def blocks(message):
    keys = {"type", "text", "thinking", "name", "input"}
    return [tuple(v for k, v in sorted(b.to_dict().items()) if k in keys) for b in message.content]


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens


def essence(message):
    usage = message.usage
    counts = prompt_tokens(usage), usage.output_tokens, usage.output_tokens_details.thinking_tokens
    return blocks(message), message.stop_reason, message.stop_sequence, counts


@contextmanager
def serve(warploom, folder):
    flags = ("--served-model-name", "smol", "--max-model-len", CONTEXT, "--api-key", KEY)
    with (
        Server(warploom, folder, "--device", "cpu", *flags) as server,
        # The SDK then checks every answer against its own types.
        anthropic.Anthropic(
            base_url=server.url, api_key=KEY, max_retries=0, _strict_response_validation=True
        ) as sdk,
    ):
        yield Client(server, sdk)


@pytest.fixture(scope="module")
def client(warploom, smollm):
    with serve(warploom, smollm) as client:
        yield client


@pytest.fixture(scope="module")
def scripted(warploom, smollm, tmp_path_factory):
    folder = write_scripted(tmp_path_factory.mktemp("scripted"), smollm, SCRIPT, END_OF_TURN)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with serve(warploom, folder) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return AutoTokenizer.from_pretrained(smollm)


def rendered(tokenizer, messages, **settings):
    settings = settings or {"add_generation_prompt": True}
    return tokenizer.apply_chat_template(messages, return_dict=False, **settings)


def completion(client, tokens, max_tokens):
    response = httpx.post(
        f"{client.server.url}/v1/completions",
        json={"prompt": tokens, "max_tokens": max_tokens, "temperature": 0},
        headers={"authorization": f"Bearer {KEY}"},
        trust_env=False,
        timeout=60,
    )
    return response.json()["choices"][0]["text"]


def text(*parts):
    return [{"type": "text", "text": part} for part in parts]


def test_a_reply_ends_its_turn(client, tokenizer):
    reply = client.ask()
    [block] = reply.content
    assert "Paris" in block.text
    assert (reply.model, reply.stop_reason, reply.stop_sequence) == ("smol", "end_turn", None)
    assert prompt_tokens(reply.usage) == len(rendered(tokenizer, QUESTION))
    assert reply.usage.output_tokens == len(tokenizer.encode(block.text)) + 1
    assert reply._request_id == reply.id


def test_blocks_and_repeated_roles_make_the_prompt_of_transformers(client, tokenizer):
    source = {"type": "text", "media_type": "text/plain", "data": "Zoë owns 7 goats."}
    system = text("Be brief.", "Use digits.")
    system[0]["cache_control"] = {"type": "ephemeral"}
    messages = [
        {"role": "user", "content": [{"type": "document", "title": "Farm", "source": source}]},
        {"role": "user", "content": "How many goats?"},
    ]
    plain = [
        {"role": "system", "content": "Be brief.\nUse digits."},
        {"role": "user", "content": "Farm\nZoë owns 7 goats.\nHow many goats?"},
    ]
    tokens = rendered(tokenizer, plain)
    assert client.count(messages, system=system) == len(tokens)
    reply = client.ask(messages, system=system, max_tokens=8)
    assert reply.content[0].text == completion(client, tokens, 8)


def test_goes_on_with_the_assistants_words(client, tokenizer):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    reply = client.ask(messages, max_tokens=1)
    assert (reply.content[0].text, reply.stop_reason) == (" Paris", "max_tokens")
    tokens = rendered(tokenizer, messages, continue_final_message=True)
    assert prompt_tokens(reply.usage) == len(tokens)
    assert client.count([*QUESTION, {"role": "assistant", "content": ""}]) == client.count(QUESTION)


def test_a_stop_sequence_is_named_and_left_out(client):
    whole = client.ask().content[0].text
    reply = client.ask(stop_sequences=["never", "ce is"])
    assert reply.content[0].text == whole[: whole.index("ce is")]
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "ce is")


def test_max_tokens_0_fills_the_cache(client):
    fields = {"model": "smol", "messages": QUESTION, "system": "Stay calm and be exact. " * 14}
    first = client.messages.create(max_tokens=0, **fields)
    assert (first.content, first.stop_reason, first.usage.output_tokens) == ([], "max_tokens", 0)
    start, *_, delta, _ = client.messages.create(max_tokens=1, stream=True, **fields)
    for usage in start.message.usage, delta.usage:
        assert usage.cache_read_input_tokens > first.usage.cache_read_input_tokens
        assert prompt_tokens(usage) == prompt_tokens(first.usage)


def test_structured_output(client):
    class Capital(pydantic.BaseModel):
        is_paris: bool

    reply = client.messages.parse(
        model="smol", messages=QUESTION, max_tokens=64, output_format=Capital
    )
    assert isinstance(reply.parsed_output, Capital)
    answer = "Zürich 東京 🙂"  # Its characters span tokens.
    schema = {"type": "json_schema", "schema": {"const": answer}}
    reply = client.ask(output_config={"format": schema}, max_tokens=64)
    assert (json.loads(reply.content[0].text), reply.stop_reason) == (answer, "end_turn")


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "any", "disable_parallel_tool_use": True}, ["weather", "clock"]),
        ({"type": "tool", "name": "clock"}, ["clock"]),
    ],
)
def test_tool_choice_forces_a_valid_call(client, choice, names):
    reply = client.ask(tools=TOOLS, tool_choice=choice, max_tokens=100)
    [call] = reply.content
    assert (call.type, reply.stop_reason) == ("tool_use", "tool_use")
    assert call.name in names
    jsonschema.validate(call.input, CITY)


def test_calls_and_results_make_the_prompt_of_transformers(scripted, tokenizer):
    arguments = {"city": "Rome"}
    used = [
        {"type": "thinking", "thinking": "Two tools can help.", "signature": "any"},
        {"type": "redacted_thinking", "data": "opaque"},
        *text("One moment."),
        {"type": "tool_use", "id": "a", "name": "weather", "input": arguments},
        {"type": "tool_use", "id": "b", "name": "clock", "input": arguments},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": text("Sunny")},
        {"type": "tool_result", "tool_use_id": "b", "content": "Stopped", "is_error": True},
        *text("Is it sunny?"),
    ]
    messages = [
        *QUESTION,
        {"role": "assistant", "content": used},
        {"role": "user", "content": results},
    ]
    calls = [{"function": {"name": name, "arguments": arguments}} for name in ("weather", "clock")]
    plain = [
        *QUESTION,
        {
            "role": "assistant",
            "reasoning_content": "Two tools can help.",
            "content": "One moment.",
            "tool_calls": calls,
        },
        {"role": "tool", "content": "Sunny"},
        {"role": "tool", "content": "Error: Stopped"},
        {"role": "user", "content": "Is it sunny?"},
    ]
    function = {"name": "weather", "description": "Today's weather.", "parameters": CITY}
    for thinking in "disabled", "adaptive":
        tokens = rendered(
            tokenizer,
            plain,
            tools=[{"type": "function", "function": function}],
            chat_template=TEMPLATE,
            add_generation_prompt=True,
            enable_thinking=thinking == "adaptive",
        )
        count = scripted.count(messages, tools=TOOLS[:1], thinking={"type": thinking})
        assert count == len(tokens)


THOUGHT = ("I should look it up.", "thinking")
SAID = ("One moment, please.", "text")
CALLS = [({"city": "Paris"}, "weather", "tool_use"), ({"city": "Rome"}, "clock", "tool_use")]
THINK = {"type": "enabled", "budget_tokens": 1024}


def test_thinking_text_and_calls_are_blocks(scripted):
    reply = scripted.ask(tools=TOOLS, thinking=THINK)
    assert (blocks(reply), reply.stop_reason) == ([THOUGHT, SAID, *CALLS], "tool_use")
    assert reply.content[0].signature
    assert reply.content[2].id != reply.content[3].id
    assert 0 < reply.usage.output_tokens_details.thinking_tokens < reply.usage.output_tokens

    hidden = scripted.ask(tools=TOOLS, thinking=THINK | {"display": "omitted"})
    assert blocks(hidden) == [("", "thinking"), SAID, *CALLS]
    one = {"type": "auto", "disable_parallel_tool_use": True}
    single = scripted.ask(tools=TOOLS, thinking=THINK, tool_choice=one)
    assert blocks(single) == [THOUGHT, SAID, CALLS[0]]


def test_a_call_that_is_cut_short_has_no_input(scripted):
    reply = scripted.ask(tools=TOOLS, thinking=THINK, max_tokens=5)
    assert blocks(reply) == [THOUGHT, SAID, ({}, "weather", "tool_use")]
    assert reply.stop_reason == "max_tokens"


def test_events_open_and_close_each_block_in_turn(scripted):
    body = {"messages": QUESTION, "max_tokens": 24, "tools": TOOLS, "thinking": THINK}
    order = []
    for lines in scripted.post(body | {"stream": True}).text.strip().split("\n\n"):
        name, data = (line.partition(": ")[2] for line in lines.split("\n"))
        event = json.loads(data)
        assert name == event["type"]
        step = event.get("index"), event.get("delta", {}).get("type", name)
        if step not in order[-1:]:
            order.append(step)
    deltas = [["thinking_delta", "signature_delta"], ["text_delta"], *2 * [["input_json_delta"]]]
    assert order == [
        (None, "message_start"),
        *(
            (index, step)
            for index, steps in enumerate(deltas)
            for step in ("content_block_start", *steps, "content_block_stop")
        ),
        (None, "message_delta"),
        (None, "message_stop"),
    ]


def test_a_reply_ends_with_the_context(scripted):
    def padded(words):
        return [{"role": "user", "content": "a" + " a" * words}]

    messages = padded(CONTEXT - 2 - scripted.count(padded(0), thinking=THINK))
    reply = scripted.ask(messages, thinking=THINK, max_tokens=4096)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("model_context_window_exceeded", 2)


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


UNANSWERED = [{"type": "tool_use", "id": "a", "name": "clock", "input": {}}]
BAD = [
    ("max_tokens", {"max_tokens": None}),
    ("max_tokens", {"max_tokens": -1}),
    ("messages", {"messages": []}),
    ("messages", user("word " * CONTEXT)),
    ("messages", user([])),
    ("messages", {"messages": [*QUESTION, {"role": "assistant", "content": UNANSWERED}]}),
    ("messages[0].role", {"messages": [{"role": "tool", "content": "Hi"}]}),
    ("messages[0].content", user(None)),
    ("messages[0].content[0].type", user([{"type": "image", "source": {}}])),
    ("messages[0].content[0].type", user(UNANSWERED)),
    ("content[0].source.type", user([{"type": "document", "source": {"type": "base64"}}])),
    ("content[0].tool_use_id", user([{"type": "tool_result"}])),
    ("system", {"system": 5}),
    ("temperature", {"temperature": -1}),
    ("top_p", {"top_p": 2}),
    ("stop_sequences", {"stop_sequences": "end"}),
    ("stop_sequences", {"stop_sequences": ["end"] * 65}),
    ("tools[0].type", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
    ("tools[0].input_schema", {"tools": [{"name": "clock", "input_schema": 5}]}),
    ("tool_choice", {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}),
    ("tool_choice.type", {"tool_choice": {"type": "required"}}),
    ("thinking.type", {"thinking": {"type": "deep"}}),
    (
        "format.schema",
        {"output_config": {"format": {"type": "json_schema", "schema": {"type": 5}}}},
    ),
    ("mcp_servers", {"mcp_servers": [{"type": "url"}]}),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("field", "change"), BAD)
def test_bad_input_is_a_400_that_names_the_field(scripted, field, change, stream):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        scripted.messages.create(
            model="smol", messages=QUESTION, max_tokens=1, stream=stream, extra_body=change
        )
    error = anthropic.types.ErrorResponse.model_validate(refusal.value.body).error
    assert error.type == "invalid_request_error"
    assert field in error.message


def test_other_refusals_have_their_types(scripted):
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        scripted.messages.count_tokens(model="other", messages=QUESTION)
    response = scripted.post({"messages": QUESTION, "max_tokens": 1}, key="wrong")
    assert (response.status_code, response.json()["error"]["type"]) == (401, "authentication_error")
