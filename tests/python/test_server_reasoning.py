"""The shapes of reasoning and tool calls in chats and responses, from a scripted model."""

import json

import pytest
from harness.scripted import write_scripted
from harness.server import Server

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.sanitize

SCRIPT = [
    "<think>Two",
    " cities.",
    "</think>Look",
    "ing.",
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Ro',
    'me"}}\n</tool_call>',
    '\n<tool_call>\n{"name": "weather", "arguments": {"city": "Os',
    'lo"}}\n</tool_call>',
]
ARGUMENTS = ['{"city": "Rome"}', '{"city": "Oslo"}']
TEMPLATE = """
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for message in messages %}[{{ message.role }}]
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}
{%- endfor %}[assistant]{{ mood }}
{%- if enable_thinking is false %}<think></think>{% endif %}"""
END = 2
FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
QUESTION = [{"role": "user", "content": "Rome or Oslo?"}]
CHAT = {"model": "m", "messages": QUESTION, "tools": [{"type": "function", "function": FUNCTION}]}
RESPONSE = {"model": "m", "input": QUESTION, "tools": [{"type": "function"} | FUNCTION]}


@pytest.fixture(scope="module")
def server(warploom, tmp_path_factory, smollm):
    folder = write_scripted(tmp_path_factory.mktemp("script"), smollm, SCRIPT, END)
    config = folder / "tokenizer_config.json"
    config.unlink()  # It links to SmolLM2's.
    config.write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": TEMPLATE}))
    with Server(warploom, folder, "--device", "cpu", "--served-model-name", "m") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_a_chat_has_reasoning_text_and_calls(client):
    whole = client.chat.completions.create(**CHAT)
    with client.chat.completions.stream(**CHAT) as stream:
        streamed = stream.get_final_completion()
    for [choice] in (whole.choices, streamed.choices):
        message = choice.message
        assert (message.reasoning, message.reasoning_content) == ("Two cities.", "Two cities.")
        assert (message.content, choice.finish_reason) == ("Looking.", "tool_calls")
        assert [call.function.arguments for call in message.tool_calls] == ARGUMENTS
        assert [call.function.name for call in message.tool_calls] == ["weather"] * 2
        assert len({call.id for call in message.tool_calls}) == 2
    assert whole.usage.completion_tokens_details.reasoning_tokens == 3
    type(whole).model_validate(whole.to_dict())

    hidden = client.chat.completions.create(extra_body={"include_reasoning": False}, **CHAT)
    assert "cities" not in hidden.to_json()


def test_functions_give_one_function_call(client):
    fields = {"model": "m", "messages": QUESTION, "functions": [FUNCTION]}
    with client.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion()
    for [choice] in (client.chat.completions.create(**fields).choices, streamed.choices):
        assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
        call = choice.message.function_call
        assert (call.name, call.arguments) == ("weather", ARGUMENTS[0])


def test_a_response_has_an_item_for_each_part(client):
    events = list(client.responses.create(stream=True, **RESPONSE))
    for event in events:
        type(event).model_validate(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))

    def item(kind):
        texts = [f"{kind}.delta", f"{kind}.delta", f"{kind}.done"]
        if kind != "function_call_arguments":
            texts = ["content_part.added", *texts, "content_part.done"]
        return ["output_item.added", *texts, "output_item.done"]

    kinds = ["reasoning_text", "output_text", *["function_call_arguments"] * 2]
    assert [event.type.removeprefix("response.") for event in events] == [
        "created",
        "in_progress",
        *(name for kind in kinds for name in item(kind)),
        "completed",
    ]
    with client.responses.stream(**RESPONSE) as stream:
        helped = stream.get_final_response()
    whole = client.responses.create(**RESPONSE)
    for response in (whole, events[-1].response, helped):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text) == ("Two cities.", "Looking.")
        assert [call.arguments for call in calls] == ARGUMENTS
        assert response.usage.output_tokens_details.reasoning_tokens == 3


def test_earlier_turns_make_one_prompt_in_every_spelling(server, client):
    def prompt(**body):
        return server.post("/detokenize", server.post("/tokenize", body).json()).json()["prompt"]

    function = {"name": "weather", "arguments": ARGUMENTS[0]}
    call = {"id": "a", "type": "function", "function": function}
    modern = [
        {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "Sun"}]},
    ]
    legacy = [
        {"role": "assistant", "reasoning_content": "Hm", "function_call": function},
        {"role": "function", "name": "weather", "content": "Sun"},
    ]
    for turns in (modern, legacy):
        assert prompt(messages=QUESTION + turns) == (
            f"[user]Rome or Oslo?[assistant]<think>Hm</think>{SCRIPT[4]}{SCRIPT[5]}"
            "[tool]Sun[assistant]"
        )
    assert prompt(
        messages=QUESTION, reasoning_effort="none", chat_template_kwargs={"mood": "!"}
    ).endswith("[assistant]!<think></think>")

    first = client.responses.create(**RESPONSE)
    message = client.chat.completions.create(**CHAT).choices[0].message
    items = [*QUESTION, *first.output]
    items += [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}
        for call in first.output[2:]
    ]
    messages = [*QUESTION, message]
    messages += [
        {"role": "tool", "tool_call_id": c.id, "content": "Sun"} for c in message.tool_calls
    ]
    response = client.responses.create(model="m", input=items)
    chat = client.chat.completions.create(model="m", messages=messages)
    assert response.usage.input_tokens == chat.usage.prompt_tokens
