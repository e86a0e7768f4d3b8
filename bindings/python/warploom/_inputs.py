"""Prompts and sampling parameters, and the engine's requests that they become."""

import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias, TypedDict

from . import _core

Conversation: TypeAlias = Sequence[Mapping[str, Any]]


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]


@dataclass
class Chat:
    """A prompt for the model's chat template, with the fields of OpenAI's chat completions."""

    messages: Conversation
    _: KW_ONLY
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


Prompt: TypeAlias = str | Sequence[int] | TextPrompt | TokensPrompt | Chat


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """What the reply must match. Set exactly one."""

    json: str | Mapping[str, Any] | None = None
    """A JSON schema."""
    json_object: bool = False
    regex: str | None = None
    grammar: str | None = None
    """GBNF or Lark."""


@dataclass(kw_only=True)
class SamplingParams:
    """How to continue a prompt. Sampling settings left at None are the model's own."""

    n: int = 1
    max_tokens: int | None = 16
    """None: until the context is full."""
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    """Scores each token, and so many of the likeliest beside it."""
    prompt_logprobs: int | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    cache_salt: str | None = None
    """Requests share cached prefixes only if theirs are equal."""
    adapter: str | None = None
    """The name of a loaded LoRA adapter."""
    priority: int = 0
    """Lower starts first."""
    timeout: float | None = None
    """Seconds from submission, after which the reply ends with the reason "timeout"."""


def fill(target: _core.Options | _core.Request, **fields: object) -> None:
    """Sets those that are not None. nanobind's own refusal would not name the field."""
    for name, value in fields.items():
        try:
            if value is not None:
                setattr(target, name, value)
        except TypeError:
            raise TypeError(f"{name} cannot be {reprlib.repr(value)}") from None


def split_prompts(prompts: Any) -> list[Prompt]:
    """A list of numbers is one prompt; any other list is several."""
    if isinstance(prompts, str | bytes | Mapping | Chat):
        prompts = [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], int) else items


def prompt_text(prompt: object) -> str | None:
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None


def _prompt_fields(prompt: object) -> Mapping[str, object]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, Chat):
        given = {name: value for name, value in vars(prompt).items() if value is not None}
        return {"chat_json": json.dumps(given, allow_nan=False)}
    if not isinstance(prompt, Mapping):
        return {"prompt_token_ids": prompt}
    if "multi_modal_data" in prompt:
        raise ValueError("only text is served, so a prompt cannot have multi_modal_data")
    if set(prompt) not in ({"prompt"}, {"prompt_token_ids"}):
        raise ValueError(f"a prompt has one key, prompt or prompt_token_ids, not {list(prompt)}")
    return prompt


def _format_fields(wanted: StructuredOutputsParams | None) -> Mapping[str, object]:
    if wanted is None:
        return {}
    schema = json.dumps(wanted.json) if isinstance(wanted.json, Mapping) else wanted.json
    texts = {
        _core.FORMAT_JSON_SCHEMA: schema,
        _core.FORMAT_REGEX: wanted.regex,
        _core.FORMAT_GRAMMAR: wanted.grammar,
    }
    kinds = [kind for kind, text in texts.items() if text is not None]
    kinds += [_core.FORMAT_JSON_OBJECT] if wanted.json_object else []
    if len(kinds) != 1:
        raise ValueError("structured_outputs takes one of json, json_object, regex and grammar")
    return {"format": kinds[0], "structured_outputs": texts.get(kinds[0])}


def _sampling_fields(params: SamplingParams) -> Mapping[str, object]:
    for name, least in {"n": 1, "max_tokens": 0, "logprobs": 0, "prompt_logprobs": 0}.items():
        if (value := getattr(params, name)) is not None and value < least:
            raise ValueError(f"{name} must be at least {least}, not {value}")
    if params.timeout is not None and not 0 < params.timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, not {params.timeout}")
    if params.allowed_token_ids is not None and len(params.allowed_token_ids) == 0:
        raise ValueError("allowed_token_ids is empty, so no token could follow")

    # The engine has one count for the prompt and the reply; the outputs drop the surplus.
    counts = [count for count in (params.logprobs, params.prompt_logprobs) if count is not None]
    translated = {
        "top_k": 0 if params.top_k == -1 else params.top_k,
        "stop": [params.stop] if isinstance(params.stop, str) else params.stop,
        "logprobs": max(counts, default=None),
        "prompt_logprobs": params.prompt_logprobs is not None,
        "keep_special_tokens": not params.skip_special_tokens,
        "has_seed": params.seed is not None,
        "deadline_ms": params.timeout and math.ceil(params.timeout * 1000),
    }
    ours = ("n", "seed", "skip_special_tokens", "structured_outputs", "timeout")
    same = {name: value for name, value in vars(params).items() if name not in ours}
    return {**same, **translated, **_format_fields(params.structured_outputs)}


def to_requests(
    engine: _core.Engine, prompt: Prompt, params: SamplingParams, *, stream: bool
) -> list[_core.Request]:
    """One for each of the `n` replies."""
    fields = {**_prompt_fields(prompt), **_sampling_fields(params), "stream": stream}
    requests = [engine.request() for _ in range(params.n)]
    for index, request in enumerate(requests):
        fill(request, **fields, seed=None if params.seed is None else (params.seed + index) % 2**64)
    return requests
