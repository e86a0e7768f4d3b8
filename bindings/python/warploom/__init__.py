"""Warploom, an inference engine for large language models."""

from . import _core
from ._core import Stats
from ._inputs import Chat, Prompt, SamplingParams, StructuredOutputsParams, TextPrompt, TokensPrompt
from ._llm import LLM
from ._outputs import CompletionOutput, Logprob, RequestOutput, ToolCall

__version__: str = _core.version()
__all__ = [
    "LLM",
    "Chat",
    "CompletionOutput",
    "Logprob",
    "Prompt",
    "RequestOutput",
    "SamplingParams",
    "Stats",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
]
