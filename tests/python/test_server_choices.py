"""What grows with a call's choices, filters that allow nothing, and continued messages."""

import json
import re
from pathlib import Path

import pytest
from harness.server import Server
from harness.tiny import write_config
from harness.wire import begin_stream
from tokenizers import Tokenizer

pytestmark = pytest.mark.sanitize

SENTENCEPIECE = Path(__file__).parents[1] / "text/data/sentencepiece/tokenizer.json"
PIECES = [piece for piece, _ in json.loads(SENTENCEPIECE.read_text())["model"]["vocab"]]
WORD = next(i for i, piece in enumerate(PIECES) if re.fullmatch("▁[a-z]+", piece))
VOCABULARY = Tokenizer.from_file(str(SENTENCEPIECE)).get_vocab_size()
END = 2
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ONE = {"prompt": [WORD], "messages": HELLO, "max_tokens": 1}


@pytest.fixture(scope="module")
def server(warploom, tmp_path_factory):
    model = write_config(tmp_path_factory.mktemp("sp"), vocab_size=VOCABULARY, eos_token_id=END)
    (model / "tokenizer.json").symlink_to(SENTENCEPIECE)
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    with Server(warploom, model, "--random-weights", "--device", "cpu") as server:
        yield server


def refused_field(server, path, body):
    answer = server.post(path, body)
    assert answer.status_code == 400, answer.text
    return answer.json()["error"]["param"]


def test_a_large_format_allows_few_choices(server):
    words = [f"word{i:06}" for i in range(20_000)]
    body = ONE | {"guided_choice": words}
    for path, many in (CHAT, {"n": 32}), (COMPLETIONS, {"prompt": [[WORD]] * 32}):
        assert refused_field(server, path, body | many) == "guided_choice"
    assert len(server.complete(**body, n=2)["choices"]) == 2
    grammar = {"type": "regex", "value": "|".join(words)}
    parameters = {"grammar": grammar, "best_of": 16, "do_sample": True, "max_new_tokens": 1}
    answer = server.post("/generate", {"inputs": "Hello", "parameters": parameters})
    assert answer.status_code == 422
    assert "for each of 16 choices" in answer.json()["error"]


def test_stop_strings_hold_for_every_choice_and_are_kept_once(server, report):
    def peak_megabytes():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024

    word = PIECES[WORD][1:]
    body = {"prompt": [[WORD]] * 2, "n": 256, "max_tokens": 2, "allowed_token_ids": [WORD]}
    server.complete(**body, stop=word)
    before = peak_megabytes()
    choices = server.complete(**body, stop=[word] + ["x" * 1024] * 63)["choices"]
    assert [choice["stop_reason"] for choice in choices] == [word] * 512
    report(megabytes=peak_megabytes() - before)
    assert peak_megabytes() - before < 100  # Tables for each choice would take 300.


def test_a_continued_message_keeps_its_leading_space(server):
    messages = [*HELLO, {"role": "assistant", "content": "Hello"}]
    body = {"messages": messages, "max_tokens": 1, "allowed_token_ids": [WORD]}
    for continues, lead in (True, " "), (False, ""):
        [choice] = server.post(CHAT, body | {"continue_final_message": continues}).json()["choices"]
        assert choice["message"]["content"] == lead + PIECES[WORD][1:]


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize(
    ("filters", "field"),
    [
        ({"allowed_token_ids": [END], "min_tokens": 1}, "allowed_token_ids"),
        ({"allowed_token_ids": [WORD], "guided_choice": ["1"]}, "allowed_token_ids"),
        ({"stop_token_ids": list(range(VOCABULARY)), "min_tokens": 1}, "min_tokens"),
    ],
)
def test_filters_that_allow_no_first_token_are_refused(server, path, filters, field):
    assert refused_field(server, path, ONE | filters | {"stream": True}) == field


def test_only_a_stream_may_hold_any_number_of_logprobs(server):
    body = {"prompt": [WORD] * 8000, "max_tokens": 0, "n": 128, "echo": True, "logprobs": 20}
    assert refused_field(server, COMPLETIONS, body) == "logprobs"
    chat = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20}
    assert refused_field(server, CHAT, chat) == "top_logprobs"
    assert server.post(CHAT, chat | {"max_tokens": 1}).status_code == 200
    begin_stream(server, {"prompt": [WORD], "max_tokens": 8000, "n": 128, "logprobs": 20}).close()


@pytest.mark.parametrize("seed", [1, -1, 2**40])
def test_a_whole_float_is_an_integer(server, seed):
    whole, floating = (
        server.complete(prompt=[WORD], seed=kind(seed), priority=kind(1), n=kind(2))["choices"]
        for kind in (int, float)
    )
    assert whole == floating
