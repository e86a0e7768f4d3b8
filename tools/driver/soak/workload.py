"""Requests of every protocol, and what of their answers must always be the same."""

import json
import random
import string
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from .server import Answer, Call

ADAPTERS = ("first", "second", "third")
CONTEXT = 1024
# The first calls. Sent together, they outgrow the cache, which the scheduler cannot foresee.
GROWERS = 20

_Body = dict[str, Any]
_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}
# Drafts are mostly right in the first, as it repeats.
_PATTERNS = ("(abcd){8,30}", "[a-f]{3,40}", "(yes|no)( [0-9]+)*")
# Ids and times differ by design, and so do counts of cached tokens.
_TEXTS = {"text", "content", "delta", "arguments", "partial_json", "name", "generated_text"}
_VALUES = {"logprob", "token_logprobs", "top_logprobs", "token_ids", "tokens", "token", "rank"}
_VALUES |= {"finish_reason", "stop_reason", "stop_sequence", "status", "error"}
_VALUES |= {"prompt_tokens", "completion_tokens", "output_tokens", "generated_tokens"}


class _Draw(random.Random):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._prefixes = [self._letters(length) for length in (64, 130, 200, 450)]

    def _letters(self, count: int) -> str:
        return "".join(self.choices(string.ascii_lowercase + " ", k=count))

    def one_in(self, count: int) -> bool:
        return self.randrange(count) == 0

    def prompt(self) -> str:
        own = self._letters(self.choice((1, 5, 20, 63, 64, 65, 150)))
        return own if self.one_in(3) else self.choice(self._prefixes) + own

    def length(self) -> int:
        return self.randint(130, 300) if self.one_in(12) else self.randint(1, 40)

    def model(self) -> str:
        return self.choice(ADAPTERS) if self.one_in(3) else "base"

    def messages(self) -> list[_Body]:
        return [{"role": "user", "content": self.prompt()}]

    def sampling(self) -> _Body:
        if self.one_in(3):
            return {"temperature": 0}
        settings: _Body = {"temperature": self.choice((0.3, 1.0)), "seed": self.randrange(1 << 32)}
        extras = {"top_k": 3, "top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.5}
        return settings | {name: value for name, value in extras.items() if self.one_in(4)}

    def openai(self) -> _Body:
        body = {"model": self.model(), "max_tokens": self.length(), "stream": self.one_in(2)}
        if self.one_in(3):
            body["structured_outputs"] = self.choice(
                [{"json": _SCHEMA}, *({"regex": pattern} for pattern in _PATTERNS)]
            )
        elif self.one_in(4):
            body["stop"] = [self._letters(1), self._letters(2)]
        return body | self.sampling() | {"priority": -self.one_in(10)}


def _completion(draw: _Draw) -> Call:
    body = {"prompt": draw.prompt(), "n": 1 + draw.one_in(6), "logprobs": draw.randrange(3)}
    return Call("/v1/completions", draw.openai() | body | {"echo": draw.one_in(12)})


def _grower(draw: _Draw) -> Call:
    body = {"prompt": draw.prompt()[-50:], "min_tokens": 200, "max_tokens": 210, "priority": -2}
    return Call("/v1/completions", draw.sampling() | body | {"logprobs": 0})


def _chat(draw: _Draw) -> Call:
    body = {"messages": draw.messages(), "logprobs": True, "return_token_ids": True}
    return Call("/v1/chat/completions", draw.openai() | body)


def _response(draw: _Draw) -> Call:
    body = {"input": draw.prompt(), "include": ["message.output_text.logprobs"]}
    return Call("/v1/responses", draw.openai() | body)


def _message(draw: _Draw) -> Call:
    """Anthropic's API has no seed."""
    body = {"model": "claude", "max_tokens": draw.length(), "stream": draw.one_in(2)}
    if draw.one_in(4):
        body["tools"] = [{"name": "note", "input_schema": _SCHEMA}]
        body |= {"tool_choice": {"type": "any"}, "max_tokens": 100}
    messages = [{"role": "user", "content": draw.prompt()[:200]}]
    return Call("/v1/messages", body | {"messages": messages, "temperature": 0})


def _generation(draw: _Draw) -> Call:
    parameters = draw.sampling() | {"max_new_tokens": draw.length(), "details": True}
    if (model := draw.model()) in ADAPTERS:
        parameters["adapter_id"] = model
    if draw.one_in(4):
        parameters["grammar"] = {"type": "regex", "value": draw.choice(_PATTERNS)}
    path = draw.choice(("/generate", "/generate_stream"))
    return Call(path, {"inputs": draw.prompt(), "parameters": parameters})


def calls(count: int, seed: int) -> list[Call]:
    """All are greedy or seeded."""
    draw = _Draw(seed)
    kinds: list[Callable[[_Draw], Call]] = [_completion, _chat, _response, _message, _generation]
    others = draw.choices(kinds, (3, 3, 1, 1, 2), k=count - GROWERS)
    return [_grower(draw) for _ in range(GROWERS)] + [kind(draw) for kind in others]


def essence(answer: Answer) -> str:
    """Its texts, tokens, logprobs and endings, however a stream has cut them into events."""
    texts: defaultdict[str, str] = defaultdict(str)
    values: defaultdict[str, list[Any]] = defaultdict(list)

    def visit(node: Any, place: str, key: str, is_kept: bool) -> None:
        if isinstance(node, dict):
            place += f"[{node.get('index', '')}]"
            for name, child in node.items():
                inner = name in _VALUES or (is_kept and name != "id") or key == "token"
                visit(child, place if is_kept else f"{place}.{name}", name, inner)
        elif isinstance(node, list):
            for child in node:
                visit(child, place, key, is_kept)
        elif is_kept and node is not None:
            values[place].append((key, node))
        elif key in _TEXTS and isinstance(node, str) and node:
            texts[place] += node

    for document in answer.documents():
        visit(document, "", "", False)
    return json.dumps([texts, values], sort_keys=True)
