"""Tools and reasoning with the published templates of Gemma, Phi and Qwen.

`transformers` is the oracle for prompts. The templates write the models' replies, and `jsonschema`
judges those that a grammar forces.
"""

import contextlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import openai
import pytest
from harness.harmony import PACKAGES
from harness.scripted import write_timetabled
from harness.server import Server
from harness.tiny import write_config
from openai.lib.streaming.chat import ChatCompletionStreamState
from transformers import PreTrainedTokenizerFast
from transformers.cli.serving.utils import get_response_template

BYTES = Path(__file__).parents[1] / "text/data/byte_level/tokenizer.json"
WORD = {"type": "string", "maxLength": 4}
SCHEMA = {
    "type": "object",
    "properties": {
        "city": WORD | {"description": "Its name."},
        "Unit": {"type": "string", "enum": ["°C", "°F"]},
        "exact": {"type": "boolean"},
        "note": WORD | {"type": ["string", "null"]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
    },
    "required": ["city", "stops"],
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"at": WORD, "days": {"type": "integer", "minimum": 1, "maximum": 30}},
            "required": ["days"],
            "additionalProperties": False,
        }
    },
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "trip", "description": "Plan.", "parameters": SCHEMA},
    },
    {"type": "function", "function": {"name": "now"}},
]
ARGUMENTS = {"city": '"é}', "Unit": "°C", "exact": True, "stops": [{"at": "12", "days": 2}]}
CALLS = [("trip", ARGUMENTS), ("now", {})]
THOUGHT = "Hm."
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "Rome?"}
TURN = {
    "role": "assistant",
    "content": "",
    "reasoning_content": THOUGHT,
    "tool_calls": [
        {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in CALLS
    ],
}
RESULTS = [{"role": "tool", "tool_call_id": name, "content": "Fine"} for name, _ in CALLS]
LISTED_CALLS = json.dumps([{"name": n, "arguments": a} for n, a in CALLS], ensure_ascii=False)
PHI_CALLS = f"<|tool_call|>{LISTED_CALLS}<|/tool_call|>"
THINKING = {"enable_thinking": True}
# By template: the model's type, its special tokens, and that which ends a reply with calls.
FAMILIES = {
    "gemma4_v10": (
        "gemma4",
        ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
        "<|tool_response>",
    ),
    "qwen3_5_think": ("qwen3_5", [], "<|im_end|>"),
    "phi4_mini": ("phi3", ["<|tool_call|>", "<|/tool_call|>"], "<|im_end|>"),
}


def tokenizer_for(template, vocabulary, folder, special=()):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(vocabulary),
        bos_token="<s>",
        eos_token="<|im_end|>",
        extra_special_tokens=list(special),
        chat_template=(PACKAGES / f"trl/chat_templates/{template}.jinja").read_text(),
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def render(tokenizer, messages, **variables):
    options = {"add_generation_prompt": True, "tokenize": False} | variables
    return tokenizer.apply_chat_template(messages, **options)


def prompt_of(server, messages, tools=None, **variables):
    body = {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
    response = server.post("/chat_tokenize", body)
    assert response.status_code == 200, response.text
    return response.json()["templated_text"]


@pytest.fixture
def serve(warploom, tmp_path):
    """Gives a server of a random model with a template, and the tokenizer that renders it."""
    with contextlib.ExitStack() as stack:

        def start(template):
            tokenizer = tokenizer_for(template, shutil.copy(BYTES, tmp_path), tmp_path)
            write_config(tmp_path, vocab_size=len(tokenizer))
            server = Server(warploom, tmp_path, "--device", "cpu", "--random-weights")
            return stack.enter_context(server), tokenizer

        yield start


def for_phi(messages):
    """The system message that offers TOOLS, and `messages` with their calls as text."""
    form = '<|tool_call|>[{"name": "TOOL_NAME", "arguments": {"PARAMETER": VALUE}}]<|/tool_call|>'
    content = f"Be brief.\n\nWrite a call in this form:\n{form}\n\nYou can call these tools:"
    tools = json.dumps([tool["function"] for tool in TOOLS], ensure_ascii=False)
    as_text = [TURN | {"content": PHI_CALLS} if m is TURN else m for m in messages]
    return [SYSTEM | {"content": content, "tools": tools}, *as_text]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, warploom, smollm, tmp_path_factory):
    """Answers QUESTION with TURN. Any longer prompt gets tokens at random."""
    folder = tmp_path_factory.mktemp(request.param)
    model_type, special, end = FAMILIES[request.param]
    tokenizer = tokenizer_for(request.param, smollm / "tokenizer.json", folder, [*special, end])
    if model_type == "phi3":
        prompt, reply = render(tokenizer, for_phi([QUESTION])), PHI_CALLS + end
    else:
        prompt = render(tokenizer, [SYSTEM, QUESTION], tools=TOOLS, **THINKING)
        options = {"tools": TOOLS, "add_generation_prompt": False, **THINKING}
        whole = render(tokenizer, [SYSTEM, QUESTION, TURN], **options)
        reply = whole.removeprefix(prompt).strip()
    script = {len(tokenizer.encode(prompt)): tokenizer.encode(reply)}
    write_timetabled(folder, script, len(tokenizer), tokenizer.eos_token_id)
    with (
        Server(warploom, folder, "--device", "cpu", "--served-model-name", "m") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client,
    ):
        model = SimpleNamespace(config=SimpleNamespace(model_type=model_type))
        grammar = get_response_template(tokenizer, model)
        yield SimpleNamespace(
            server=server,
            chat=client.chat.completions,
            tokenizer=tokenizer,
            is_phi=model_type == "phi3",
            parsed=grammar and tokenizer.parse_response(reply, grammar, prefix=prompt, tools=TOOLS),
        )


def calls_of(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_reply_comes_apart_and_goes_back(family, tool_choice):
    fields = {"model": "m", "messages": [SYSTEM, QUESTION], "tools": TOOLS, "temperature": 0}
    fields |= {"tool_choice": tool_choice, "extra_body": {"chat_template_kwargs": THINKING}}
    whole = family.chat.create(**fields)
    stream = ChatCompletionStreamState()
    for chunk in family.chat.create(stream=True, **fields):
        stream.handle_chunk(chunk)
    for [choice] in (whole.choices, stream.get_final_completion().choices):
        assert choice.finish_reason == "tool_calls"
        assert not choice.message.content
        assert getattr(choice.message, "reasoning", None) == (None if family.is_phi else THOUGHT)
        assert calls_of(choice.message) == CALLS
    if not family.is_phi:  # For which `transformers` has no parser.
        parsed = [tuple(call["function"].values()) for call in family.parsed["tool_calls"]]
        assert calls_of(whole.choices[0].message) == parsed

    turn = whole.choices[0].message.to_dict()
    results = [RESULTS[0] | {"tool_call_id": call["id"]} for call in turn["tool_calls"]]
    messages = [QUESTION, TURN, *RESULTS]
    given = for_phi(messages) if family.is_phi else [SYSTEM, *messages]
    expected = render(family.tokenizer, given, tools=TOOLS, **THINKING)
    assert (
        prompt_of(family.server, [SYSTEM, QUESTION, turn, *results], TOOLS, **THINKING) == expected
    )


def test_a_named_call_fits_its_schema(family):
    reply = family.chat.create(
        model="m",
        messages=[SYSTEM, QUESTION | {"content": "Rome? " * 80}],
        tools=TOOLS,
        tool_choice=TOOLS[0],
        n=8,
        seed=1,
        extra_body={"chat_template_kwargs": {"enable_thinking": False}},
    )
    for choice in reply.choices:
        [(name, arguments)] = calls_of(choice.message)
        assert (name, choice.finish_reason) == ("trip", "tool_calls")
        jsonschema.validate(arguments, SCHEMA)


@pytest.mark.parametrize(
    "template",
    ["gemma4", "gemma4_v5", "qwen3_coder", "qwen3_coder_next", "qwen3_thinking_2507", "qwen3_8"],
)
def test_other_templates_with_tools_render_alike(serve, template):
    server, tokenizer = serve(template)
    messages = [SYSTEM, QUESTION, TURN, *RESULTS, {"role": "assistant", "content": "Go."}, QUESTION]
    for count in (2, 5, 7):
        for variables in ({}, THINKING):
            expected = render(tokenizer, messages[:count], tools=TOOLS, **variables)
            assert prompt_of(server, messages[:count], TOOLS, **variables) == expected


def test_gemma_4_keeps_text_before_its_calls(serve):
    server, _ = serve("gemma4_v10")
    prompt = prompt_of(server, [QUESTION, TURN | {"content": "Wait."}, *RESULTS], TOOLS)
    assert "<|turn>model\n<|channel>thought\nHm.\n<channel|>Wait.<|tool_call>call:trip{" in prompt
    assert prompt.endswith("<tool_response|>")


@pytest.mark.parametrize("template", ["qwen3_5_think", "gemma3"])
def test_system_messages_are_joined_where_only_one_is_taken(serve, template):
    server, tokenizer = serve(template)
    expected = render(tokenizer, [SYSTEM | {"content": "Be brief.\n\nBe kind."}, QUESTION])
    assert (
        prompt_of(server, [SYSTEM, QUESTION, {"role": "developer", "content": "Be kind."}])
        == expected
    )


@pytest.mark.parametrize("template", ["gemma", "gemma3", "phi3", "phi4"])
def test_a_model_without_a_format_gets_qwens(serve, template):
    server, tokenizer = serve(template)
    chat = [QUESTION, {"role": "assistant", "content": "Go."}, QUESTION]
    assert prompt_of(server, chat) == render(tokenizer, chat)
    prompt = prompt_of(server, [QUESTION, TURN, *RESULTS], TOOLS)
    for part in ('"description":"Plan."', '<tool_call>\n{"name": "now"', "<tool_response>\nFine"):
        assert part in prompt


def test_gemma_2_refuses_a_system_message(serve):
    server, _ = serve("gemma")
    for path, body in {
        "/v1/chat/completions": {"messages": [SYSTEM, QUESTION], "stream": True},
        "/v1/responses": {"instructions": "Be brief.", "input": "Rome?"},
        "/v1/messages": {"system": "Be brief.", "messages": [QUESTION], "max_tokens": 1},
    }.items():
        response = server.post(path, body)
        assert response.status_code == 400
        assert "no system role; put that text into the first user" in response.text
