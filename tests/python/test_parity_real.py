"""Published checkpoints in FP32 agree with transformers: token ids, logprobs and greedy text."""

from types import SimpleNamespace

import pytest
import torch
from harness.reference import Reference
from harness.server import Server
from transformers import AutoTokenizer

TOLERANCE = 1e-3
NEW_TOKENS = 24
TOP = 5
PROMPTS = {
    "prose": "The sky looks blue by day because",
    "code": 'def median(values):\n\t"""Return the middle value."""\n    values  = sorted(',
    "unicode": "Grüße aus Zürich! 東京は日本の首都です。 🙂 It costs 1,234.50 €, and",
    "pages": " ".join(f"Day {day}: the river rose by {day * 7 % 23} cm." for day in range(20)),
}
CHATS = {
    "question": [{"role": "user", "content": "Why is the sky blue?"}],
    "turns": [
        {"role": "system", "content": "Answer in one word."},
        {"role": "user", "content": "What is the capital of Österreich?"},
        {"role": "assistant", "content": "Vienna."},
        {"role": "user", "content": "And of France?"},
    ],
}


@pytest.fixture(scope="module")
def model(request, warploom):
    folder = request.getfixturevalue(request.param)
    with Server(warploom, folder, "--device", "cpu", "--dtype", "float32") as server:
        yield SimpleNamespace(
            server=server,
            reference=Reference(folder),
            tokenizer=AutoTokenizer.from_pretrained(folder),
        )


def largest_error(ours, theirs):
    ours = torch.tensor(ours)
    assert ours.shape == theirs.shape
    return (ours - theirs).abs().max().item()


@pytest.mark.parametrize("model", ["smollm", "gpt2"], indirect=True)
@pytest.mark.parametrize("name", PROMPTS)
def test_completion(model, name, report):
    text = PROMPTS[name]
    prompt = model.tokenizer(text).input_ids
    generated = model.reference.greedy(prompt, NEW_TOKENS)

    request = {"prompt": text, "max_tokens": NEW_TOKENS, "temperature": 0}
    plain = model.server.complete(**request, return_token_ids=True)["choices"][0]
    assert plain["prompt_token_ids"] == prompt
    assert plain["token_ids"] == generated
    assert plain["text"] == model.tokenizer.decode(generated, skip_special_tokens=True)

    scored = model.server.complete(**request, echo=True, logprobs=0)["choices"][0]
    expected = model.reference.logprobs(prompt + generated)
    error = largest_error(scored["logprobs"]["token_logprobs"][1:], expected)
    report(max_error=error)
    assert error <= TOLERANCE


@pytest.mark.parametrize("model", ["smollm"], indirect=True)
@pytest.mark.parametrize("name", CHATS)
def test_chat(model, name, report):
    messages = CHATS[name]
    prompt = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    generated = model.reference.greedy(prompt, NEW_TOKENS)

    request = {"messages": messages, "max_tokens": NEW_TOKENS, "temperature": 0}
    extras = {"logprobs": True, "top_logprobs": TOP, "return_token_ids": True}
    response = model.server.post("/v1/chat/completions", request | extras)
    assert response.status_code == 200, response.text
    choice = response.json()["choices"][0]
    assert response.json()["prompt_token_ids"] == prompt
    assert choice["token_ids"] == generated
    text = model.tokenizer.decode(generated, skip_special_tokens=True)
    assert choice["message"]["content"] == text

    ours = [[top["logprob"] for top in at["top_logprobs"]] for at in choice["logprobs"]["content"]]
    expected = model.reference.distributions(prompt + generated)[len(prompt) - 1 : -1]
    error = largest_error(ours, expected.topk(TOP).values)
    report(max_error=error)
    assert error <= TOLERANCE
