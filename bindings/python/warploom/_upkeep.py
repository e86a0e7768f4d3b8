"""What an LLM does besides generating."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from . import _core
from ._dispatcher import Dispatcher

Tag = Literal["weights", "kv_cache"]
Tensors = Mapping[str, Any] | Iterable[tuple[str, Any]]

_TAGS: dict[str, int] = {"weights": _core.MEMORY_WEIGHTS, "kv_cache": _core.MEMORY_KV_CACHE}


def _bits(tags: Iterable[Tag] | None) -> int:
    names = {tags} if isinstance(tags, str) else set(tags or _TAGS)
    if unknown := names - _TAGS.keys():
        raise ValueError(f"there is no tag {unknown.pop()!r}; use 'weights' or 'kv_cache'")
    return sum(_TAGS[name] for name in names)


def _cancels(mode: str) -> bool:
    if mode not in ("abort", "wait"):
        raise ValueError(f"mode is {mode!r}; set it to 'abort' or 'wait'")
    return mode == "abort"


class Upkeep:
    """Each call takes its turn among the requests. After a ValueError nothing has changed.

    `mode` tells whether earlier requests are aborted or waited for.
    """

    _dispatcher: Dispatcher

    def sleep(
        self,
        level: int = 1,
        mode: Literal["abort", "wait"] = "abort",
        *,
        tags: Iterable[Tag] | None = None,
    ) -> None:
        """Gives memory back. Level 1 keeps the weights in host memory, and level 2 drops them."""
        self._dispatcher.engine.sleep(level, _bits(tags), _cancels(mode))

    def wake_up(self, tags: Iterable[Tag] | None = None) -> None:
        """If memory is short it raises RuntimeError, and may be tried again."""
        self._dispatcher.engine.wake(_bits(tags))

    def is_sleeping(self) -> bool:
        return self._dispatcher.engine.sleeping() != 0

    def update_weights(
        self,
        weights: str | os.PathLike[str] | Tensors | None = None,
        *,
        version: str | None = None,
        more_follow: bool = False,
        mode: Literal["abort", "wait"] = "wait",
    ) -> None:
        """From a checkpoint's folder, by default the last, or from DLPack tensors by their names.

        With `more_follow`, requests are refused until an update without it.
        """
        folder, tensors = None, None
        if isinstance(weights, str | os.PathLike):
            folder = os.fspath(weights)
        elif weights is not None:
            pairs = weights.items() if isinstance(weights, Mapping) else weights
            # PyTorch does not export a tensor that needs gradients.
            tensors = [(n, t.detach() if getattr(t, "requires_grad", 0) else t) for n, t in pairs]
        self._dispatcher.engine.update_weights(
            folder, tensors, version, more_follow, _cancels(mode)
        )

    def reset_prefix_cache(self) -> None:
        self._dispatcher.engine.reset_prefix_cache()

    def load_adapter(self, name: str, folder: str | os.PathLike[str]) -> None:
        """Loads a LoRA adapter that PEFT saved, for `SamplingParams(adapter=name)`."""
        self._dispatcher.engine.load_adapter(name, os.fspath(folder))

    def unload_adapter(self, name: str) -> None:
        self._dispatcher.engine.unload_adapter(name)
