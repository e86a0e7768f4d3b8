"""The completion routes through the real `openai` client, on SmolLM2-135M-Instruct."""

import struct

import pytest
from harness.server import Server

openai = pytest.importorskip("openai")
# The client marks /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "1, 2, 3, 4, 5,"
END_OF_TURN = 2


@pytest.fixture(scope="module")
def client(warploom, smollm):
    flags = ("--served-model-name", "smol", "--max-model-len", "256")
    with (
        Server(warploom, smollm, *flags) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(smollm)


def complete(client, prompt, extra=None, **fields):
    fields = {"temperature": 0, "max_tokens": 8, "extra_body": {"return_token_ids": True}} | fields
    fields["extra_body"] |= extra or {}
    return client.completions.create(model="smol", prompt=prompt, **fields)


def chat(client, messages=QUESTION, **fields):
    fields = {"temperature": 0, "extra_body": {"return_token_ids": True}} | fields
    return client.chat.completions.create(model="smol", messages=messages, **fields)


def test_lists_the_model_and_refuses_another(client):
    [card] = client.models.list()
    assert (card.id, card.max_model_len) == ("smol", 256)
    with pytest.raises(openai.NotFoundError, match="ask for 'smol'") as refusal:
        client.completions.create(model="gpt-4", prompt="Hi")
    assert (refusal.value.param, refusal.value.code) == ("model", "model_not_found")


def test_chat_ends_at_the_end_of_its_turn(client, tokenizer):
    reply = chat(client)
    [choice] = reply.choices
    assert "Paris" in choice.message.content
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert choice.token_ids[-1] == END_OF_TURN
    assert choice.message.content == tokenizer.decode(choice.token_ids[:-1])
    assert reply.prompt_token_ids == tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_dict=False
    )
    assert reply.usage.prompt_tokens == len(reply.prompt_token_ids)
    assert reply.usage.completion_tokens == len(choice.token_ids)
    assert reply.usage.total_tokens == len(reply.prompt_token_ids) + len(choice.token_ids)

    length = len(choice.token_ids) + 2
    [longer] = chat(
        client,
        max_tokens=1,
        max_completion_tokens=length,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    ).choices
    assert (longer.token_ids[:-2], longer.finish_reason) == (choice.token_ids, "length")


def test_chat_takes_text_parts_the_developer_role_and_null_content(client):
    parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    given = [("developer", "Be brief."), ("assistant", None), ("user", parts)]
    plain = [("system", "Be brief."), ("assistant", ""), ("user", "One.\nTwo.")]
    first, second = (
        chat(client, [{"role": role, "content": text} for role, text in turns], max_tokens=1)
        for turns in (given, plain)
    )
    assert first.prompt_token_ids == second.prompt_token_ids


@pytest.mark.sanitize
def test_streamed_chat_equals_the_whole_one(client):
    whole = chat(client, logprobs=True, top_logprobs=3)
    *chunks, last = chat(
        client, logprobs=True, top_logprobs=3, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    later = [None] * (len(chunks) - 1)
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    assert [choice.delta.role for choice in choices] == ["assistant", *later]
    assert [choice.finish_reason for choice in choices] == [*later, "stop"]
    assert {(chunk.id, chunk.created, chunk.usage) for chunk in chunks} == {
        (last.id, last.created, None)
    }
    assert (last.choices, last.usage) == ([], whole.usage)
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids

    scores = [entry for choice in choices for entry in choice.logprobs.content]
    assert scores == whole.choices[0].logprobs.content
    for entry in scores:
        assert len(entry.top_logprobs) == 3
        assert entry.top_logprobs[0].logprob == entry.logprob
        assert bytes(entry.bytes).decode() == entry.token == entry.top_logprobs[0].token


def test_default_length_is_16_or_what_the_context_leaves(client):
    for length, generated in ((5, 16), (250, 6)):
        reply = complete(client, [100] * length, {"ignore_eos": True}, max_tokens=None)
        assert reply.usage.completion_tokens == generated
        assert reply.choices[0].finish_reason == "length"


def test_each_prompt_and_sample_equals_its_own_request(client, tokenizer):
    prompts = ["Once upon a time", tokenizer.encode("My favourite food is")]
    together = complete(client, prompts, n=2, temperature=1, seed=7)
    alone = [complete(client, p, temperature=1, seed=seed) for p in prompts for seed in (7, 8)]
    assert [choice.index for choice in together.choices] == [0, 1, 2, 3]
    texts = [choice.text for choice in together.choices]
    assert texts == [reply.choices[0].text for reply in alone]
    assert len(set(texts)) == 4
    assert together.usage.prompt_tokens == sum(reply.usage.prompt_tokens for reply in alone[::2])

    streamed = [""] * 4
    for chunk in complete(client, prompts, n=2, temperature=1, seed=7, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts


def test_unseeded_requests_differ(client):
    first, second = (complete(client, "Once", temperature=5).choices[0].text for _ in range(2))
    assert first != second


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_the_narrowest_cut_is_greedy(client, cut):
    assert complete(client, COUNTING, cut, temperature=5).choices[0].text == " 6, 7, 8"


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 2}]
)
def test_penalties_change_a_reply_that_repeats_itself(client, penalty):
    plain, penalized = (
        complete(client, "The cat is", extra, max_tokens=40).choices[0].token_ids
        for extra in ({}, penalty)
    )
    assert len(set(penalized)) / len(penalized) > len(set(plain)) / len(plain)


@pytest.mark.parametrize(
    ("stop", "text", "tokens", "reason"),
    [
        ("7, 8", " 6, ", 8, "stop"),
        (["never", ","], " 6", 3, "stop"),
        (" 6", "", 2, "stop"),
        ("8, and", " 6, 7, 8", 8, "length"),  # Held back, and released at the end.
    ],
)
def test_stop_strings(client, stop, text, tokens, reason):
    reply = complete(client, COUNTING, stop=stop)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text, reason)
    assert reply.usage.completion_tokens == tokens
    chunks = [chunk.choices[0] for chunk in complete(client, COUNTING, stop=stop, stream=True)]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (text, reason)


def test_a_stop_token_is_counted_but_has_no_text(client, tokenizer):
    [choice] = complete(client, COUNTING, {"stop_token_ids": tokenizer.encode(",")}).choices
    assert (choice.text, choice.finish_reason) == (" 6", "stop")
    assert choice.token_ids == tokenizer.encode(" 6,")


def test_lone_bytes_are_valid_text_streamed_or_not(client, tokenizer):
    lone = tokenizer.convert_tokens_to_ids("â")  # The byte 0xe2.
    fields = {"logit_bias": {lone: 100}, "max_tokens": 3, "logprobs": 0}
    [choice] = complete(client, "Hi", **fields).choices
    assert choice.text == tokenizer.decode([lone] * 3) == "\ufffd" * 3
    assert choice.logprobs.tokens == [r"bytes:\xe2"] * 3
    chunks = complete(client, "Hi", stream=True, **fields)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_echo_scores_a_prompt_as_generation_did(client):
    prompt = "Café au lait: 1, 2, 3,"
    [made] = complete(client, prompt, echo=True, logprobs=2).choices
    scores = made.logprobs
    assert made.text.startswith(prompt)
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert "".join(scores.tokens) == made.text
    assert scores.text_offset == [
        len("".join(scores.tokens[:i])) for i in range(len(scores.tokens))
    ]
    for token, logprob, top in list(
        zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True)
    )[1:]:
        assert top[token] == logprob == struct.unpack("f", struct.pack("f", logprob))[0]
        assert len(top) in (2, 3)

    ids = made.prompt_token_ids + made.token_ids
    scored = complete(client, ids, echo=True, logprobs=2, max_tokens=0)
    assert (scored.choices[0].text, scored.choices[0].logprobs) == (made.text, scores)
    assert (scored.usage.completion_tokens, scored.choices[0].finish_reason) == (0, "length")

    chunks = [c.choices[0] for c in complete(client, prompt, echo=True, logprobs=2, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == made.text
    for key, values in scores:
        assert [value for chunk in chunks for value in getattr(chunk.logprobs, key)] == values


def test_usage_counts_cached_tokens(client):
    prompt = list(range(1000, 1150))
    usages = [complete(client, prompt, max_tokens=1).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 128]
