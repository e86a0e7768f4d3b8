"""Replies, and how the engine's events become them."""

from collections.abc import Sequence
from dataclasses import dataclass

from . import _core
from ._inputs import Prompt, SamplingParams, prompt_text


@dataclass
class Logprob:
    """Of the model's own distribution, before penalties, masks and temperature."""

    logprob: float
    rank: int
    decoded_token: str | None
    """None if the model has no tokenizer."""


@dataclass
class ToolCall:
    """In a stream, the parts with one index add up to a call, and the first has its id and name."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass
class CompletionOutput:
    """One of a prompt's `n` replies or, in a stream, what it has grown by."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    """The sum over `token_ids`, if `logprobs` were asked for."""
    finish_reason: str | None
    """One of stop, length, tool_calls, timeout and abort; None while more is to come."""
    stop_reason: int | str | None
    """The token or string that ended the reply."""
    reasoning: str
    tool_calls: list[ToolCall]


@dataclass
class RequestOutput:
    """A prompt and its replies."""

    request_id: str
    prompt: str | None
    """None if it was given as token ids or a chat."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    """The first token has none."""
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    weight_version: str
    finished: bool = True


def _logprobs(
    engine: _core.Engine,
    scores: Sequence[tuple[int, float, int, Sequence[tuple[int, float]]]],
    count: int,
) -> list[dict[int, Logprob]]:
    def entry(token: int, logprob: float, rank: int) -> Logprob:
        text = engine.detokenize([token], True) if engine.has_tokenizer else None
        return Logprob(logprob, rank, text)

    return [
        {token: entry(token, logprob, rank)}
        | {other: entry(other, value, i + 1) for i, (other, value) in enumerate(top[:count])}
        for token, logprob, rank, top in scores
    ]


def completion_output(
    engine: _core.Engine, params: SamplingParams, index: int, event: _core.Event
) -> CompletionOutput:
    scores = event.scores
    return CompletionOutput(
        index=index,
        text=event.text,
        token_ids=event.tokens,
        logprobs=None if params.logprobs is None else _logprobs(engine, scores, params.logprobs),
        cumulative_logprob=None if params.logprobs is None else sum(score[1] for score in scores),
        finish_reason=event.finish_reason,
        stop_reason=event.stop_string or (event.stop_token if event.stop_token >= 0 else None),
        reasoning=event.reasoning,
        tool_calls=[ToolCall(*call) for call in event.tool_calls],
    )


def request_output(
    engine: _core.Engine, prompt: Prompt, params: SamplingParams, events: Sequence[_core.Event]
) -> RequestOutput:
    """`events` has each reply's only event."""
    first = events[0]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    if params.prompt_logprobs is not None:
        prompt_logprobs = [None, *_logprobs(engine, first.prompt_scores, params.prompt_logprobs)]
    return RequestOutput(
        request_id=str(first.request_id),
        prompt=prompt_text(prompt),
        prompt_token_ids=first.prompt_tokens,
        prompt_logprobs=prompt_logprobs,
        outputs=[completion_output(engine, params, i, event) for i, event in enumerate(events)],
        num_cached_tokens=first.cached_tokens,
        weight_version=first.weight_version,
    )
