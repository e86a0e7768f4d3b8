"""gpt-oss's channels on every chat route, with its own vocabulary and template.

`transformers` is the oracle for prompts. OpenAI's library writes the model's replies, and reads
those that a grammar forces.
"""

import json
import re
import subprocess

import anthropic
import jsonschema
import openai
import pytest
from harness.harmony import write_tokenizer
from harness.scripted import write_timetabled
from harness.server import Server
from openai_harmony import Conversation, Message, RenderConversationConfig, Role

THOUGHT = "Zürich? 🦩 first."
ANSWER = "It rains in 東京."
PREAMBLE = "Let me look."
ARGUMENTS = '{"city": "Rome"}'
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTIONS = [
    {"name": "get_weather", "description": "Today's weather.", "parameters": CITY},
    {"name": "get_time", "description": "The time.", "parameters": CITY},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


def says(channel, text):
    return Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)


CALL = says("commentary", ARGUMENTS).with_recipient("functions.get_weather")
REPLIES = {
    "answer": [says("analysis", THOUGHT), says("final", ANSWER)],
    "call": [
        says("analysis", THOUGHT),
        says("commentary", PREAMBLE),
        CALL.with_content_type("<|constrain|>json"),
    ],
}


def question(reply):
    """The length of the prompt chooses the reply."""
    return [{"role": "user", "content": "Weather?" + " a" * 200 * list(REPLIES).index(reply)}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("harmony")


@pytest.fixture(scope="module")
def oracles(folder):
    return write_tokenizer(folder)


@pytest.fixture(scope="module")
def tokenizer(oracles):
    return oracles[0]


@pytest.fixture(scope="module")
def encoding(oracles):
    return oracles[1]


@pytest.fixture(scope="module")
def scripts(encoding):
    keep_all = RenderConversationConfig(auto_drop_analysis=False)
    whole = {
        name: encoding.render_conversation_for_training(Conversation(messages=messages), keep_all)
        for name, messages in REPLIES.items()
    }
    return {name: tokens[2:] for name, tokens in whole.items()}  # The prompt has the first role.


@pytest.fixture(scope="module")
def model(folder, tokenizer, scripts):
    def prompt(reply):
        options = {"tools": TOOLS, "add_generation_prompt": True, "return_dict": False}
        return tokenizer.apply_chat_template(question(reply), **options)

    by_length = {len(prompt(name)): tokens for name, tokens in scripts.items()}
    # Some conversions name the wrong end token.
    return write_timetabled(
        folder, by_length, len(tokenizer), tokenizer.convert_tokens_to_ids("<|end|>")
    )


@pytest.fixture(scope="module")
def server(warploom, model):
    with Server(warploom, model, "--device", "cpu", "--served-model-name", "m") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def chat(reply, **fields):
    return {"model": "m", "messages": question(reply), "tools": TOOLS, "max_tokens": 190} | fields


def whole_and_streamed(client, fields):
    with client.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion()
    return client.chat.completions.create(**fields).choices[0], streamed.choices[0]


def without_date(prompt):
    return re.sub(r"Current date: \S+", "", prompt)


def prompt_of(server, **body):
    response = server.post("/tokenize", body)
    assert response.status_code == 200, response.text
    return without_date(server.post("/detokenize", response.json()).json()["prompt"])


def expected_prompt(tokenizer, messages, **variables):
    options = {"add_generation_prompt": True, "tokenize": False}
    return without_date(tokenizer.apply_chat_template(messages, **options, **variables))


def test_analysis_is_reasoning_and_final_is_content(client, encoding, scripts):
    for choice in whole_and_streamed(client, chat("answer")):
        message = choice.message
        assert (message.reasoning, message.content, message.tool_calls) == (THOUGHT, ANSWER, None)
        assert choice.finish_reason == "stop"
    whole = client.chat.completions.create(**chat("answer"), extra_body={"return_token_ids": True})
    assert whole.choices[0].token_ids == scripts["answer"]
    markers = 2
    reasoning_tokens = whole.usage.completion_tokens_details.reasoning_tokens
    assert reasoning_tokens == len(encoding.encode(THOUGHT)) + markers


def test_commentary_to_a_function_is_a_call(client, scripts):
    for choice in whole_and_streamed(client, chat("call")):
        message = choice.message
        assert (message.reasoning, message.content) == (THOUGHT, PREAMBLE)
        [call] = message.tool_calls
        assert (call.function.name, call.function.arguments) == ("get_weather", ARGUMENTS)
        assert choice.finish_reason == "tool_calls"
    usage = client.chat.completions.create(**chat("call")).usage
    assert usage.completion_tokens == len(scripts["call"])


def test_no_limit_lets_a_marker_or_a_header_through(client, scripts):
    for limit in range(1, len(scripts["answer"])):
        [choice] = client.chat.completions.create(**chat("answer", max_tokens=limit)).choices
        assert choice.finish_reason == "length"
        assert ANSWER.startswith(choice.message.content.rstrip("\ufffd"))
        assert THOUGHT.startswith(getattr(choice.message, "reasoning", "").rstrip("\ufffd"))


def test_stop_strings_skip_headers(client):
    for choice in whole_and_streamed(client, chat("answer", stop=["final", "analysis", " in"])):
        assert (choice.message.reasoning, choice.message.content) == (THOUGHT, "It rains")


def test_a_response_has_an_item_for_each_message(client):
    tools = [{"type": "function"} | function for function in FUNCTIONS]
    fields = {"model": "m", "input": question("call"), "tools": tools}
    with client.responses.stream(**fields) as stream:
        streamed = stream.get_final_response()
    for response in (client.responses.create(**fields), streamed):
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text) == (THOUGHT, PREAMBLE)
        assert (call.name, call.arguments) == ("get_weather", ARGUMENTS)


def test_an_anthropic_message_has_a_block_for_each(server):
    tools = [
        {"name": f["name"], "description": f["description"], "input_schema": CITY}
        for f in FUNCTIONS
    ]
    fields = chat("call", tools=tools, thinking={"type": "adaptive"})
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        with client.messages.stream(**fields) as stream:
            streamed = stream.get_final_message()
        for message in (client.messages.create(**fields), streamed):
            thought, text, call = message.content
            assert (thought.thinking, text.text) == (THOUGHT, PREAMBLE)
            assert (call.name, call.input) == ("get_weather", json.loads(ARGUMENTS))
            assert message.stop_reason == "tool_use"
        [text] = client.messages.create(**chat("answer", tools=tools)).content
        assert text.text == ANSWER


def test_sagemakers_route_and_a_batch_answer_alike(server, warploom, model, tmp_path):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": chat("call")}
    given, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    given.write_text(json.dumps(line) + "\n")
    command = [warploom, "batch", model, given, "-o", results, "--device", "cpu"]
    subprocess.run(command, check=True, timeout=300)
    batched = json.loads(results.read_text())["response"]["body"]
    for body in (batched, server.post("/invocations", chat("call")).json()):
        message = body["choices"][0]["message"]
        assert (message["reasoning"], message["content"]) == (THOUGHT, PREAMBLE)
        assert message["tool_calls"][0]["function"]["arguments"] == ARGUMENTS


NAMED = {"type": "function", "function": {"name": "get_time"}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}


@pytest.mark.parametrize(
    ("fields", "recipients"),
    [
        ({"tool_choice": "required"}, {"functions.get_weather", "functions.get_time"}),
        ({"tool_choice": NAMED}, {"functions.get_time"}),
        ({"response_format": FORMAT}, {None}),
        ({"response_format": FORMAT, "tool_choice": "none"}, {None}),
    ],
)
def test_what_a_grammar_forces_is_harmony(client, encoding, fields, recipients):
    """The model wants to answer in prose, and knows nothing once it may not."""
    extra = {"return_token_ids": True}
    options = chat("answer", n=8, seed=1, temperature=1, extra_body=extra, **fields)
    for choice in client.chat.completions.create(**options).choices:
        tokens = choice.token_ids[:-1]
        thought, last = encoding.parse_messages_from_completion_tokens(tokens, Role.ASSISTANT)
        assert choice.message.reasoning == thought.content[0].text == THOUGHT
        assert last.recipient in recipients
        text = last.content[0].text
        jsonschema.validate(json.loads(text), CITY)
        if last.recipient is None:
            assert (last.channel, choice.message.content) == ("final", text)
            assert choice.finish_reason == "stop"
        else:
            [call] = choice.message.tool_calls
            assert (f"functions.{call.function.name}", last.channel) == (
                last.recipient,
                "commentary",
            )
            assert (call.function.arguments, choice.finish_reason) == (text, "tool_calls")


def test_tool_choice_none_leaves_the_model_no_call(client, encoding):
    fields = chat("call", tool_choice="none", seed=1, extra_body={"return_token_ids": True})
    [choice] = client.chat.completions.create(**fields).choices
    assert (choice.message.reasoning, choice.message.tool_calls) == (THOUGHT, None)
    channels = re.findall(r"<\|channel\|>(\w+)", encoding.decode(choice.token_ids))
    assert channels == ["analysis", "final"]


def test_later_turns_are_the_templates(server, client, tokenizer):
    reply = client.chat.completions.create(**chat("call")).choices[0].message.to_dict()
    result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": 'Sun "9°"'}
    call = {"name": "get_weather", "arguments": json.loads(ARGUMENTS)}
    turn = {"role": "assistant", "thinking": f"{THOUGHT}\n\n{PREAMBLE}", "tool_calls": [call]}
    first = [{"role": "system", "content": "Be brief."}, *question("answer")]
    answered = [{"role": "assistant", "content": ANSWER}, {"role": "user", "content": "Thanks"}]
    for later, keeps_reasoning in ([], True), (answered, False):
        prompt = prompt_of(server, messages=[*first, reply, result, *later], tools=TOOLS)
        assert prompt == expected_prompt(tokenizer, [*first, turn, result, *later], tools=TOOLS)
        assert (THOUGHT in prompt) == keeps_reasoning


def test_schemas_are_described_as_by_transformers(server, tokenizer):
    properties = {
        "unit": {"type": "string", "enum": ["C", "F"], "default": "C", "description": "Of heat."},
        "days": {"type": "integer", "default": 3},
        "note": {"type": ["string", "null"], "default": None},
        "items": {"type": "array", "items": CITY},
        "tags": {"type": "array", "items": {"type": "string"}, "nullable": True},
        "place": {"type": "object", "properties": {"items": {"type": "boolean"}, "x": {}}},
        "when": {"oneOf": [{"type": "string", "default": "now"}, {"type": "object"}]},
        "maybe": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    }
    schema = {"type": "object", "properties": properties, "required": ["days"]}
    functions = [
        {"name": "all", "description": "Üs.", "parameters": schema},
        {"name": "bare", "description": ""},
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    messages = question("answer")
    expected = expected_prompt(tokenizer, messages, tools=tools)
    assert prompt_of(server, messages=messages, tools=tools) == expected

    del functions[1]["description"]  # The template itself fails on these two.
    properties["days"]["enum"] = [3, 4]
    assert prompt_of(server, messages=messages, tools=tools) == expected


def test_the_effort_reaches_the_prompt_from_every_protocol(server, tokenizer):
    messages = question("answer")
    for given, known in ("none", "low"), ("high", "high"):
        expected = expected_prompt(tokenizer, messages, reasoning_effort=known)
        assert prompt_of(server, messages=messages, reasoning_effort=given) == expected
    for route, body in [
        ("/v1/chat/completions", chat("answer", reasoning_effort="huge")),
        ("/v1/responses", {"input": "Hi", "reasoning": {"effort": "huge"}}),
        ("/v1/messages", chat("answer", tools=[], output_config={"effort": "huge"})),
    ]:
        response = server.post(route, body)
        assert (response.status_code, "use low, medium or high" in response.text) == (400, True)
