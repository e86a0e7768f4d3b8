"""From tokens to reasoning and tool calls, on random models whose markers are special tokens."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import openai
import pytest
from harness.server import Server
from harness.tiny import write_config
from tokenizers import Tokenizer

DATA = Path(__file__).parents[1] / "text/data"
TOKENIZER = Tokenizer.from_file(str(DATA / "markers/tokenizer.json"))
SCHEMA = {"type": "object", "properties": {"unit": {"enum": ["°C", "°F"]}}, "required": ["unit"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
QUESTION = [{"role": "user", "content": "Hello"}]


@contextlib.contextmanager
def chat_with(template, warploom, folder):
    end = TOKENIZER.token_to_id("</s>")
    write_config(folder, vocab_size=TOKENIZER.get_vocab_size(), eos_token_id=end)
    shutil.copy(DATA / "markers/tokenizer.json", folder)
    shutil.copy(DATA / f"chat/{template}.jinja", folder / "chat_template.jinja")
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    flags = ["--device", "cpu", "--random-weights", "--served-model-name", "tiny"]
    with (
        Server(warploom, folder, *flags) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
    ):

        def chat(**fields):
            defaults = {"model": "tiny", "messages": QUESTION, "seed": 1, "max_tokens": 1000}
            return client.chat.completions.create(**defaults | fields)

        yield chat


@pytest.fixture(scope="module")
def thinker(warploom, tmp_path_factory):
    """Its prompt opens the reasoning, which a bias ends after a few tokens."""
    bias = {str(TOKENIZER.token_to_id("</think>")): 2}
    with chat_with("deepseek_v3", warploom, tmp_path_factory.mktemp("thinker")) as chat:
        yield lambda **fields: chat(logit_bias=bias, **fields)


@pytest.fixture(scope="module")
def mistral(warploom, tmp_path_factory):
    with chat_with("mistral_list", warploom, tmp_path_factory.mktemp("mistral")) as chat:
        yield chat


def test_a_format_lets_the_model_think_first(thinker):
    reply = thinker(extra_body={"structured_outputs": {"choice": ["yes"]}}, logprobs=True)
    choice = reply.choices[0]
    tokens = [entry.token for entry in choice.logprobs.content]
    assert choice.message.content == "yes"
    assert choice.message.reasoning
    assert reply.usage.completion_tokens_details.reasoning_tokens == tokens.index("</think>") + 1


def test_a_streamed_call_adds_up_to_the_whole_one(thinker):
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    whole = thinker(**fields).choices[0]
    (call,) = whole.message.tool_calls
    assert whole.finish_reason == "tool_calls"
    assert json.loads(call.function.arguments)["unit"] in ("°C", "°F")

    deltas = [chunk.choices[0].delta for chunk in thinker(stream=True, **fields)]
    fragments = [part for delta in deltas for part in delta.tool_calls or []]
    assert len(fragments) > 2
    assert [part.function.name for part in fragments if part.id] == ["weather"]
    assert "".join(part.function.arguments for part in fragments) == call.function.arguments
    assert "".join(getattr(d, "reasoning", None) or "" for d in deltas) == whole.message.reasoning
    assert not any(delta.content for delta in deltas)


def test_a_call_goes_back_into_the_chat(mistral):
    message = mistral(tools=TOOLS, tool_choice=TOOLS[0]).choices[0].message
    (call,) = message.tool_calls
    assert re.fullmatch("[0-9A-Za-z]{9}", call.id)
    result = {"role": "tool", "tool_call_id": call.id, "content": "20"}
    reply = mistral(messages=[*QUESTION, message, result], tools=TOOLS, max_tokens=1)
    assert reply.usage.completion_tokens == 1


def test_a_call_that_is_cut_before_its_name_is_text(mistral):
    choice = mistral(tools=TOOLS, tool_choice="required", max_tokens=5).choices[0]
    assert (choice.message.content, choice.finish_reason) == ('[TOOL_CALLS][{"n', "length")


def test_a_prompt_has_one_bos(mistral):
    for add in (False, True):
        fields = {"add_special_tokens": add, "return_token_ids": True}
        ids = mistral(max_tokens=1, extra_body=fields).prompt_token_ids
        assert ids.count(TOKENIZER.token_to_id("<s>")) == 1


def test_a_model_without_a_tool_format_makes_a_required_call(smollm_server):
    with openai.OpenAI(base_url=f"{smollm_server.url}/v1", api_key="none") as client:
        reply = client.chat.completions.create(
            model="smollm",
            messages=[{"role": "user", "content": "What is the weather, in °C?"}],
            tools=TOOLS,
            tool_choice="required",
            temperature=0,
            max_tokens=100,
        )
    choice = reply.choices[0]
    assert choice.finish_reason == "tool_calls"
    assert not choice.message.content
    assert list(json.loads(choice.message.tool_calls[0].function.arguments)) == ["unit"]
