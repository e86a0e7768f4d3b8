"""Structured output and tools through the real `openai` client, on SmolLM2-135M-Instruct."""

import json
import re
from typing import Literal

import pytest

openai = pytest.importorskip("openai")
jsonschema = pytest.importorskip("jsonschema")
pydantic = pytest.importorskip("pydantic")
# The client marks /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
ASK = {"model": "smollm", "temperature": 0}


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    days: int = pydantic.Field(ge=1, le=7)


SCHEMA = Weather.model_json_schema() | {"additionalProperties": False}
TOOL = openai.pydantic_function_tool(Weather)


@pytest.fixture(scope="module")
def client(smollm_server):
    with openai.OpenAI(base_url=f"{smollm_server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def reply_to(client, extra, max_tokens=100):
    [choice] = client.chat.completions.create(
        messages=QUESTION, max_tokens=max_tokens, extra_body=extra, **ASK
    ).choices
    assert choice.finish_reason == "stop"
    return choice.message.content


def test_every_spelling_of_a_schema_gives_the_same_valid_json(client):
    spellings = [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "w", "schema": SCHEMA},
            }
        },
        {"response_format": {"type": "json_object", "value": SCHEMA}},
        {"structured_outputs": {"json": SCHEMA}},
        {"guided_json": json.dumps(SCHEMA)},
    ]
    [text] = {reply_to(client, extra) for extra in spellings}
    jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("regex", r"[0-9]{2} degrees", r"[0-9]{2} degrees"),
        ("choice", ['sun "☀"', "rain\n"], 'sun "☀"|rain\n'),
        ("grammar", 'root ::= "It is " ("hot" | "cold")', "It is (hot|cold)"),
    ],
)
def test_other_constraints(client, kind, value, pattern):
    assert re.fullmatch(pattern, reply_to(client, {"structured_outputs": {kind: value}}))
    completions = client.completions.create(
        prompt=["Rome:", "Oslo:"], n=2, extra_body={f"guided_{kind}": value}, **ASK
    )
    assert [bool(re.fullmatch(pattern, c.text)) for c in completions.choices] == [True] * 4


def test_any_json_object(client):
    [choice] = client.completions.create(
        prompt='{"a": 1}\n{"a": 2}\n',
        extra_body={"response_format": {"type": "json_object"}},
        **ASK,
    ).choices
    assert json.loads(choice.text) == {"a": 3}


def test_a_structural_tag_takes_over_at_its_trigger(client):
    structure = {"begin": "6=>", "schema": {"enum": [[True]]}, "end": "."}
    tag = json.dumps({"structures": [structure], "triggers": ["6"]})
    [choice] = client.completions.create(
        prompt="1, 2, 3, 4,", extra_body={"structured_outputs": {"structural_tag": tag}}, **ASK
    ).choices
    assert re.match(r" 5, 6=>\[\s*true\s*\]\.", choice.text)


def test_parse_gives_the_model_class(client):
    parsed = client.chat.completions.parse(messages=QUESTION, response_format=Weather, **ASK)
    response = client.responses.parse(input=QUESTION, text_format=Weather, **ASK)
    assert isinstance(response.output_parsed, Weather)
    assert parsed.choices[0].message.parsed == response.output_parsed


def test_a_required_call_is_valid_streamed_or_not_and_can_be_answered(client):
    fields = ASK | {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    [choice] = client.chat.completions.create(messages=QUESTION, **fields).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.type, call.function.name) == ("function", "Weather")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)

    with client.chat.completions.stream(messages=QUESTION, **fields) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.parsed_arguments == Weather.model_validate_json(
        call.function.arguments
    )

    result = {"role": "tool", "tool_call_id": call.id, "content": "Snow, -41 degrees"}
    messages = [*QUESTION, choice.message, result]
    reply = client.chat.completions.create(
        messages=messages, tools=[TOOL], max_tokens=1, extra_body={"return_token_ids": True}, **ASK
    )
    prompt = client.post(
        str(client.base_url.join("/detokenize")),
        body={"tokens": reply.prompt_token_ids},
        cast_to=object,
    )["prompt"]
    assert "Snow, -41 degrees" in prompt


def test_a_named_or_allowed_tool_is_the_one_called(client):
    parameters = {"type": "object", "properties": {}, "additionalProperties": False}
    clock = {"type": "function", "function": {"name": "clock", "parameters": parameters}}
    named = {"type": "function", "function": {"name": "clock"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in (named, allowed):
        reply = client.chat.completions.create(
            messages=QUESTION,
            tools=[TOOL, clock],
            tool_choice=choice,
            parallel_tool_calls=False,
            **ASK,
        )
        [call] = reply.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("clock", {})
