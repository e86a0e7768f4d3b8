"""The class that users start from."""

import os
import weakref
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import aclosing, closing
from typing import Any, cast

from tqdm.auto import tqdm

from . import _core
from ._dispatcher import Dispatcher
from ._inputs import Chat, Conversation, Prompt, SamplingParams, fill, split_prompts, to_requests
from ._outputs import CompletionOutput, RequestOutput, completion_output, request_output
from ._upkeep import Upkeep

Params = SamplingParams | Sequence[SamplingParams] | None


class _Batch:
    """Prompts, their requests in order, and the only event of each that has finished."""

    def __init__(self, engine: _core.Engine, prompts: list[Prompt], params: Params) -> None:
        if not isinstance(params, Sequence):
            params = [params or SamplingParams()] * len(prompts)
        if len(params) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts but {len(params)} sampling_params")
        self._engine = engine
        self._jobs = list(zip(prompts, params, strict=True))
        self.requests = [r for job in self._jobs for r in to_requests(engine, *job, stream=False)]
        self.events: dict[int, _core.Event] = {}

    def outputs(self) -> list[RequestOutput]:
        events = (event for _, event in sorted(self.events.items()))
        return [
            request_output(self._engine, prompt, params, [next(events) for _ in range(params.n)])
            for prompt, params in self._jobs
        ]


class LLM(Upkeep):
    """A loaded model. Threads and tasks may share it; their requests are batched together.

    Bad input raises ValueError or TypeError, and a failure of the engine RuntimeError.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        dtype: str = "auto",
        quantization: str | None = None,
        kv_cache_dtype: str = "auto",
        threads: int | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        kv_cache_tokens: int | None = None,
        gpu_memory_utilization: float | None = None,
        enable_prefix_caching: bool = True,
        tensor_parallel_size: int = 1,
        pipeline_parallel_size: int = 1,
        data_parallel_size: int = 1,
        enable_expert_parallel: bool = False,
        speculate: str | None = None,
        speculative_model: str | os.PathLike[str] | None = None,
        num_speculative_tokens: int | None = None,
        enable_lora: bool = False,
        max_loras: int | None = None,
        max_lora_rank: int | None = None,
        host_cache_gb: float | None = None,
        enable_sleep_mode: bool = False,
        idle_sleep: float | None = None,
        random_weights: bool = False,
    ) -> None:
        """Loads a folder or a Hugging Face id. The options are those of `warploom serve`."""
        options = _core.Options()
        fill(
            options,
            device=device,
            dtype=dtype,
            quantization=quantization,
            kv_cache_dtype=kv_cache_dtype,
            threads=threads,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            kv_cache_tokens=kv_cache_tokens,
            gpu_memory_utilization=gpu_memory_utilization,
            disable_prefix_caching=not enable_prefix_caching,
            tensor_parallel_size=tensor_parallel_size,
            pipeline_parallel_size=pipeline_parallel_size,
            data_parallel_size=data_parallel_size,
            enable_expert_parallel=enable_expert_parallel,
            speculate=speculate,
            num_speculative_tokens=num_speculative_tokens,
            speculative_model=os.fspath(speculative_model or ""),
            enable_lora=enable_lora,
            max_loras=max_loras,
            max_lora_rank=max_lora_rank,
            host_cache_gb=host_cache_gb,
            enable_sleep_mode=enable_sleep_mode,
            idle_sleep=idle_sleep,
            random_weights=random_weights,
        )
        self._dispatcher = Dispatcher(os.fspath(model), options)
        self._stop = weakref.finalize(self, self._dispatcher.stop)

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Ends unfinished replies with the reason "abort", and frees the model."""
        self._stop()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Returns an output for each prompt, in order. Ctrl-C cancels them all."""
        batch = _Batch(self._dispatcher.engine, split_prompts(prompts), sampling_params)
        tokens = 0
        with (
            tqdm(total=len(batch.requests), desc="Generating", disable=not use_tqdm) as bar,
            closing(self._dispatcher.events(batch.requests)) as events,
        ):
            for place, event in events:
                batch.events[place] = event
                tokens += len(event.tokens)
                if elapsed := bar.format_dict["elapsed"]:
                    bar.set_postfix_str(f"{tokens / elapsed:.1f} tokens/s", refresh=False)
                bar.update()
        return batch.outputs()

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or a list of them."""
        several = len(messages) > 0 and all(isinstance(each, list | tuple) for each in messages)
        chats = [
            Chat(
                conversation,
                tools=tools,
                tool_choice=tool_choice,
                chat_template_kwargs=chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            for conversation in cast(Sequence[Conversation], messages if several else [messages])
        ]
        return self.generate(chats, sampling_params, use_tqdm=use_tqdm)

    async def generate_async(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> RequestOutput:
        """Answers one prompt. Cancelling the task cancels the work."""
        batch = _Batch(self._dispatcher.engine, [prompt], sampling_params)
        async with aclosing(self._dispatcher.events_async(batch.requests)) as events:
            batch.events = {place: event async for place, event in events}
        return batch.outputs()[0]

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> Generator[CompletionOutput, None, None]:
        """Yields the reply in pieces. Closing or dropping the generator cancels the rest."""
        engine, params = self._dispatcher.engine, sampling_params or SamplingParams()
        requests = to_requests(engine, prompt, params, stream=True)
        with closing(self._dispatcher.events(requests)) as events:
            for index, event in events:
                yield completion_output(engine, params, index, event)

    async def stream_async(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> AsyncGenerator[CompletionOutput, None]:
        """`stream` for asyncio."""
        engine, params = self._dispatcher.engine, sampling_params or SamplingParams()
        requests = to_requests(engine, prompt, params, stream=True)
        async with aclosing(self._dispatcher.events_async(requests)) as events:
            async for index, event in events:
                yield completion_output(engine, params, index, event)

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._dispatcher.engine.tokenize(text, add_special_tokens)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self._dispatcher.engine.detokenize(token_ids, not skip_special_tokens)

    def stats(self) -> _core.Stats:
        """The queue, the cache and the token counts."""
        return self._dispatcher.engine.stats()
