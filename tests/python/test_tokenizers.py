"""The tokenizers of Gemma and Phi-3, in small, against the `tokenizers` package."""

import json
import re
from types import SimpleNamespace

import pytest
from harness.scripted import write_timetabled
from harness.server import Server
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

WORDS = ["▁yes", "yes", "▁no", "no", "▁né", "▁▁", '":']
LETTERS = sorted({*"".join(WORDS), *'{}"a1,'})
START, END = "<start_of_turn>", "<end_of_turn>"
PADDING = 40  # Ids of the model that have no text.
TEXTS = ["yes no", " yes", "  né\n\n\tno ", "語😀 yes", f"{START}no\nyes{END}\n no", "<0x41>▁", ""]
REPLIES = [" yes no", "yes  né\n\n語😀 no", "😀 yes", "\n no", f"yes{START} no"]
FIRST_LENGTH, SPACING = 100, 50  # Of the prompts that get those replies.


def vocabulary():
    pieces = ["<unk>", "<bos>", "<eos>", *(f"<0x{byte:02X}>" for byte in range(256)), *LETTERS]
    merges = []
    for word in WORDS:
        for end in range(2, len(word) + 1):
            if word[:end] not in pieces:
                pieces.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    ids = {piece: i for i, piece in enumerate(pieces)}
    return Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))


def decoder(*last):
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, *last])


def gemma():
    """Adds no space and drops none. Runs of white space are added tokens."""
    tokenizer = vocabulary()
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoder()
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "\n\n", "▁▁")])
    tokenizer.add_special_tokens([START, END])
    return tokenizer


def phi3():
    """Adds a space to every stretch of text. Its markers swallow the white space after them."""
    tokenizer = vocabulary()
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoder(decoders.Strip(" ", 1))
    markers = [AddedToken(text, rstrip=True, normalized=False) for text in (START, END)]
    tokenizer.add_special_tokens(markers)
    return tokenizer


def metaspace():
    """Phi-3's vocabulary as transformers 5 saves it: a space before the first stretch alone."""
    tokenizer = phi3()
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer


@pytest.fixture(scope="module", params=[gemma, phi3, metaspace], ids=lambda kind: kind.__name__)
def model(request, warploom, tmp_path_factory):
    """Beside `replies`, every token is equally likely. Each of them has an id without text."""
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = request.param()
    tokenizer.add_special_tokens(["<unk>", "<bos>", "<eos>"])
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": END, "chat_template": "{{ messages[0].content }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    size = tokenizer.get_vocab_size() + PADDING
    replies = {}
    for i, text in enumerate(REPLIES):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        ids.insert(i, size - 1)
        replies[FIRST_LENGTH + SPACING * i] = [*ids, tokenizer.token_to_id(END)]
    write_timetabled(folder, replies, size, end_token=2)
    with Server(warploom, folder, "--device", "cpu") as server:
        yield SimpleNamespace(server=server, tokenizer=tokenizer, replies=replies)


def chat(model, prompt="yes", **body):
    body["messages"] = [{"role": "user", "content": prompt}]
    response = model.server.post("/v1/chat/completions", body)
    assert response.status_code == 200, response.text
    return response


def streamed(response):
    events = re.findall(r"^data: (\{.*)$", response.text, re.M)
    return [json.loads(event)["choices"][0] for event in events]


def test_encodes_and_decodes(model):
    for text in TEXTS:
        ids = model.tokenizer.encode(text).ids
        assert model.server.post("/tokenize", {"prompt": text}).json()["tokens"] == ids
        padded = [*ids, model.tokenizer.get_vocab_size()]
        decoded = model.server.post("/detokenize", {"tokens": padded}).json()["prompt"]
        assert decoded == model.tokenizer.decode(ids, skip_special_tokens=False)


def test_a_chat_streams_the_decoded_reply(model):
    for length, reply in model.replies.items():
        choices = streamed(chat(model, START * length, temperature=0, stream=True))
        text = "".join(choice["delta"].get("content") or "" for choice in choices)
        assert text == model.tokenizer.decode(reply)
        assert choices[-1]["finish_reason"] == "stop"


def test_a_completion_streams_what_it_adds_to_the_prompt(model):
    for length, reply in model.replies.items():
        prompt = [model.tokenizer.token_to_id("a")] * length
        body = {"prompt": prompt, "temperature": 0, "max_tokens": SPACING, "stream": True}
        choices = streamed(model.server.post("/v1/completions", body))
        text = "".join(choice["text"] for choice in choices)
        assert "a" * length + text == model.tokenizer.decode(prompt + reply)


def constrained(model, **outputs):
    response = chat(model, structured_outputs=outputs, n=32, seed=0, max_tokens=FIRST_LENGTH - 10)
    choices = response.json()["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return {choice["message"]["content"] for choice in choices}


def test_a_grammar_spells_with_pieces_and_bytes(model):
    options = ["yes no", "no  né", "語\n\n😀"]
    assert constrained(model, choice=options) == set(options)
    schema = {
        "properties": {"a": {"enum": options}},
        "required": ["a"],
        "type": "object",
        "additionalProperties": False,
        "x-guidance": {"whitespace_flexible": False},
    }
    assert {json.loads(text)["a"] for text in constrained(model, json=schema)} == set(options)


def test_a_grammar_allows_every_spelling_and_no_other_token(model):
    """A special token is no text, even where the grammar asks for its letters."""
    body = {"prompt": "a", "max_tokens": 1, "n": 64, "seed": 0, "return_token_ids": True}
    choices = model.server.complete(**body, structured_outputs={"choice": [" no", START]})[
        "choices"
    ]
    pieces = {model.tokenizer.id_to_token(choice["token_ids"][0]) for choice in choices}
    assert pieces == {"<0x20>", "▁", "▁n", "▁no", "<0x3C>"}


def test_a_grammars_leading_space_stays(model):
    assert constrained(model, choice=[" yes", "no"]) == {" yes", "no"}
