"""The completion routes through the real `openai` client, on SmolLM2-135M-Instruct."""

import itertools
import struct

import pytest

openai = pytest.importorskip("openai")
# The client marks /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "1, 2, 3, 4, 5,"
END_OF_TURN = 2


@pytest.fixture(scope="module")
def client(smollm_server):
    with openai.OpenAI(base_url=f"{smollm_server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(smollm)


def complete(client, prompt, extra=None, **fields):
    fields = {"temperature": 0, "max_tokens": 8, "extra_body": {"return_token_ids": True}} | fields
    fields["extra_body"] |= extra or {}
    return client.completions.create(model="smollm", prompt=prompt, **fields)


def chat(client, messages=QUESTION, **fields):
    fields = {"temperature": 0, "extra_body": {"return_token_ids": True}} | fields
    return client.chat.completions.create(model="smollm", messages=messages, **fields)


def test_lists_the_model_and_refuses_another(client):
    [card] = client.models.list()
    assert (card.id, card.parent) == ("smollm", None)
    assert client.models.retrieve("smollm") == card
    with pytest.raises(openai.NotFoundError, match="ask for 'smollm'") as refusal:
        client.completions.create(model="gpt-4", prompt="Hi")
    assert (refusal.value.param, refusal.value.code) == ("model", "model_not_found")


def test_chat_ends_at_the_end_of_its_turn(client, tokenizer):
    reply = chat(client)
    [choice] = reply.choices
    assert "Paris" in choice.message.content
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert (choice.token_ids[-1], choice.stop_reason) == (END_OF_TURN, None)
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
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids

    scores = [entry for choice in choices[1:] for entry in choice.logprobs.content]
    assert scores == whole.choices[0].logprobs.content
    for entry in scores:
        assert len(entry.top_logprobs) == 3
        assert entry.top_logprobs[0].logprob == entry.logprob
        assert bytes(entry.bytes).decode() == entry.token == entry.top_logprobs[0].token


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
    assert choice.stop_reason == choice.token_ids[-1]


def test_the_stop_string_can_be_kept_and_is_named(client):
    [choice] = complete(client, COUNTING, {"include_stop_str_in_output": True}, stop="7,").choices
    assert (choice.text, choice.stop_reason) == (" 6, 7,", "7,")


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
    usages += [complete(client, prompt, {"cache_salt": "a"}, max_tokens=1).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 128, 0, 128]


def test_the_stream_helper_joins_several_choices(client):
    fields = {"messages": QUESTION, "n": 3, "seed": 3, "temperature": 1, "max_tokens": 6}
    with client.chat.completions.stream(model="smollm", **fields) as stream:
        joined = stream.until_done().current_completion_snapshot.choices
    assert [(c.index, c.message.role, c.message.content) for c in joined] == [
        (c.index, "assistant", c.message.content) for c in chat(client, **fields).choices
    ]


def test_continuous_usage_counts_the_tokens_so_far(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = complete(client, COUNTING, stream=True, stream_options=options)
    so_far = itertools.accumulate(len(chunk.choices[0].token_ids) for chunk in chunks)
    assert [chunk.usage.completion_tokens for chunk in chunks] == list(so_far)
    assert (last.choices, last.usage.completion_tokens) == ([], 8)


def test_prompt_logprobs_have_their_own_count_and_ranks(client):
    [echoed] = complete(client, COUNTING, echo=True, logprobs=20, max_tokens=0).choices
    [choice] = complete(client, COUNTING, {"prompt_logprobs": 2}, logprobs=1).choices
    assert [len(top) for top in choice.logprobs.top_logprobs] == [1] * 8
    assert choice.prompt_logprobs[0] is None
    assert len(choice.prompt_logprobs) == len(choice.prompt_token_ids)
    for i, entries in list(enumerate(choice.prompt_logprobs))[1:]:
        own = entries[str(choice.prompt_token_ids[i])]
        assert own["logprob"] == echoed.logprobs.token_logprobs[i]
        assert own["decoded_token"] == echoed.logprobs.tokens[i]
        likelier = sum(value > own["logprob"] for value in echoed.logprobs.top_logprobs[i].values())
        assert min(own["rank"], 21) == likelier + 1
        assert {entry["rank"] for entry in entries.values()} == {1, 2, own["rank"]}

    reply = chat(client, max_tokens=1, extra_body={"prompt_logprobs": 0})
    assert len(reply.prompt_logprobs) == reply.usage.prompt_tokens
    assert reply.choices[0].logprobs is None


def test_tokens_can_be_spelled_as_ids(client):
    [choice] = complete(client, COUNTING, {"return_tokens_as_token_ids": True}, logprobs=0).choices
    assert choice.logprobs.tokens == [f"token_id:{token}" for token in choice.token_ids]


def test_min_tokens_delays_the_end_and_special_tokens_can_show(client):
    ending = {"logit_bias": {END_OF_TURN: 100}}
    [choice] = complete(client, COUNTING, {"min_tokens": 3}, **ending).choices
    assert (choice.text, len(choice.token_ids), choice.finish_reason) == (" 6,", 4, "stop")
    for skip, text in ((True, ""), (False, "<|im_end|>" * 2)):
        extra = {"ignore_eos": True, "skip_special_tokens": skip}
        assert complete(client, COUNTING, extra, max_tokens=2, **ending).choices[0].text == text


def test_allowed_tokens_and_bad_words(client):
    [choice] = complete(client, COUNTING, {"allowed_token_ids": [500, 600]}).choices
    assert set(choice.token_ids) <= {500, 600}
    prompt = "The capital of France is the city of"
    assert "Paris" in complete(client, prompt, max_tokens=2).choices[0].text
    assert "Paris" not in complete(client, prompt, {"bad_words": ["Paris"]}).choices[0].text


def test_a_prompt_can_be_truncated(client, tokenizer):
    ids = tokenizer.encode(COUNTING)
    for side, kept in ((None, ids[-4:]), ("right", ids[:4])):
        extra = {"truncate_prompt_tokens": 4, "truncation_side": side}
        [choice] = complete(client, COUNTING, extra, echo=True, max_tokens=0).choices
        assert (choice.prompt_token_ids, choice.text) == (kept, tokenizer.decode(kept))


def test_the_final_message_can_be_continued_and_echoed(client, tokenizer):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    extra = {"continue_final_message": True, "echo": True, "return_token_ids": True}
    reply = chat(client, messages, max_tokens=1, extra_body=extra)
    assert reply.choices[0].message.content == "The capital of France is Paris"
    assert reply.prompt_token_ids == tokenizer.apply_chat_template(
        messages, continue_final_message=True, return_dict=False
    )


def test_tokenize_and_detokenize(smollm_server, tokenizer):
    text = ' Café "\U0001f600"\n<|im_end|>'
    ids = tokenizer.encode(text)
    reply = smollm_server.post("/tokenize", {"prompt": text, "return_token_strs": True}).json()
    assert (reply["tokens"], reply["count"]) == (ids, len(ids))
    assert reply["token_strs"] == tokenizer.convert_ids_to_tokens(ids)
    assert smollm_server.post("/detokenize", {"tokens": ids}).json() == {"prompt": text}
    for prompt in (True, False):
        body = {"messages": QUESTION, "add_generation_prompt": prompt}
        assert smollm_server.post("/tokenize", body).json()["tokens"] == (
            tokenizer.apply_chat_template(QUESTION, add_generation_prompt=prompt, return_dict=False)
        )


def test_a_response_is_the_chat_in_another_shape(client):
    [choice] = chat(client, [{"role": "system", "content": "Be brief."}, *QUESTION]).choices
    fields = {"model": "smollm", "instructions": "Be brief.", "temperature": 0, "top_logprobs": 2}
    whole = client.responses.create(input=QUESTION[0]["content"], **fields)
    assert (whole.output_text, whole.status) == (choice.message.content, "completed")
    assert whole.usage.output_tokens == len(choice.token_ids)
    scores = whole.output[0].content[0].logprobs
    assert "".join(entry.token for entry in scores) == whole.output_text

    parts = [{"type": "input_text", "text": QUESTION[0]["content"]}]
    with client.responses.stream(input=[{"role": "user", "content": parts}], **fields) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == whole.output_text

    cut = client.responses.create(input="Hi", max_output_tokens=2, **fields)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
