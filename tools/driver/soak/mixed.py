"""Every reply under stress must equal the same request's on an idle server, bit for bit."""

import asyncio
import random
import time
from collections import Counter
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path

from .. import cuda, tiny_model
from ..commands import MINUTE_S, DevError, say
from . import workload
from .server import Server, serve
from .settings import Settings

_SHAPE = tiny_model.Shape(width=128, layers=2, context=workload.CONTEXT)
_SEQUENCES = 24
_QUEUED = 96
_CLIENTS = 48  # With up to two samples each, they never fill the queue. A burst does.
_BURST = 150
_ROUNDS = 10
_WARM_ROUNDS = 3
_WARM_S = 2 * MINUTE_S  # A shorter soak is all warm-up.
_HUNG_S = 2 * MINUTE_S
_MEMORY_SLACK = 0.05  # For the allocator's own ups and downs.
_STRESS = (
    f"--max-num-seqs={_SEQUENCES}",
    f"--max-queued-requests={_QUEUED}",
    "--max-num-batched-tokens=256",
    "--kv-cache-tokens=2048",
    "--host-cache-gb=0.004",
    "--speculate=ngram",
    "--max-loras=2",
    "--enable-sleep-mode",
    "--enable-admin",
)


@dataclass
class _Span:
    """From the first to the last moment at which something may have been so."""

    what: str
    start: float = field(default_factory=time.monotonic)
    end: float = float("inf")


class _Soak:
    def __init__(
        self,
        server: Server,
        models: list[Path],
        expected: list[list[str]],
        seed: int,
        pool: Executor,
    ):
        self._server = server
        self._models = models
        self._expected = expected  # For each model, and each call.
        self._calls = workload.calls(len(expected[0]), seed)
        self._draw = random.Random(seed)
        self._model = 0
        self._weights = _Span("weights 0")
        self._spans = [self._weights]
        self._pool = pool  # Reading the answers would hold up the clients.
        self.counts: Counter[str] = Counter()

    def _begin(self, what: str) -> _Span:
        self._spans = [span for span in self._spans if span.end > time.monotonic() - _HUNG_S]
        self._spans.append(_Span(what))
        return self._spans[-1]

    def _any_call(self) -> int:
        return self._draw.randrange(workload.GROWERS, len(self._calls))

    async def _request(self, index: int) -> bool:
        """Returns whether it was refused."""
        call, start = self._calls[index], time.monotonic()
        leaves, slowly = self._draw.random() < 0.05, self._draw.random() < 0.03
        patience = self._draw.expovariate(20) if leaves else _HUNG_S
        try:
            answer = await asyncio.wait_for(self._server.ask(call, slowly=slowly), patience)
        except asyncio.TimeoutError:
            if not leaves:
                raise DevError(f"no answer within {_HUNG_S} s to {call}") from None
            self.counts["left"] += 1
            return False
        except (OSError, EOFError) as error:
            raise DevError(f"the answer to {call} was lost: {error!r}") from error
        meanwhile = {span.what for span in self._spans if span.end >= start}
        if answer.status in (429, 529) and "burst" in meanwhile:
            self.counts["overloaded"] += 1
            return True
        if b"asleep" in answer.body and "sleep" in meanwhile:
            self.counts["asleep"] += 1
            return True
        got = await asyncio.get_running_loop().run_in_executor(self._pool, workload.essence, answer)
        right = [of[index] for n, of in enumerate(self._expected) if f"weights {n}" in meanwhile]
        if answer.status != 200 or got not in right:
            raise DevError(f"{call}\ngave {answer.status} {got}\nbut alone {right}")
        self.counts["compared"] += 1
        return False

    async def _client(self, end: float) -> None:
        while time.monotonic() < end:
            if await self._request(self._any_call()):
                await asyncio.sleep(0.05)

    async def _burst(self) -> None:
        span = self._begin("burst")
        indices = [*range(workload.GROWERS), *(self._any_call() for _ in range(_BURST))]
        await asyncio.gather(*map(self._request, indices))
        span.end = time.monotonic()

    async def _reload(self) -> None:
        self._model = (self._model + 1) % len(self._models)
        old, self._weights = self._weights, self._begin(f"weights {self._model}")
        folder = str(self._models[self._model])
        await self._server.must("/update_weights_from_disk", {"model_path": folder})
        old.end = time.monotonic()
        self.counts["reloads"] += 1

    async def _sleep(self) -> None:
        span, level = self._begin("sleep"), self._draw.choice((1, 2))
        await self._server.must(f"/sleep?mode=wait&level={level}", {})
        await self._server.must("/wake_up?tags=weights", {})
        if level == 2:
            await self._reload()
        await self._server.must("/wake_up", {})
        span.end = time.monotonic()
        self.counts["sleeps"] += 1

    async def _disturb(self, end: float) -> None:
        pause = min((end - time.monotonic()) / 4, 3)
        for disturbance in self._draw.sample([self._burst, self._reload, self._sleep], 3):
            await asyncio.sleep(pause * self._draw.random())
            await asyncio.wait_for(disturbance(), _HUNG_S)
            await self._server.must("/health")

    async def run_round(self, seconds: float) -> None:
        end = time.monotonic() + seconds

        async def disturb() -> None:
            while time.monotonic() < end:
                await self._disturb(end)

        await asyncio.gather(disturb(), *(self._client(end) for _ in range(_CLIENTS)))


async def _holdings(server: Server) -> dict[str, float]:
    metrics = await server.metrics()
    names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    await asyncio.sleep(0.1)  # Until the server has closed that connection.
    counts = {"descriptors": server.count("fd"), "threads": server.count("task")}
    return {name: metrics[name] for name in names} | counts


async def _check_at_rest(server: Server, idle: dict[str, float]) -> None:
    deadline = time.monotonic() + 10
    while (holdings := await _holdings(server)) != idle:
        if time.monotonic() > deadline:
            raise DevError(f"at rest the server holds {holdings}, but at first {idle}")


def _check_flat(name: str, sizes: list[int]) -> None:
    warm = max(sizes[:_WARM_ROUNDS])
    say(f"{name} after each round, in MB: {' '.join(f'{size / 1e6:.1f}' for size in sizes)}")
    if max(sizes) > warm * (1 + _MEMORY_SLACK):
        raise DevError(f"{name} grew by more than {_MEMORY_SLACK:.0%} after {_WARM_ROUNDS} rounds")


async def _alone(settings: Settings, model: Path, flags: list[str], count: int) -> list[str]:
    async with serve(settings.program, model, [*flags, "--no-enable-prefix-caching"]) as server:
        calls = workload.calls(count, settings.seed)
        return [workload.essence(await server.must(call.path, call.body)) for call in calls]


async def run(settings: Settings) -> None:
    folder = settings.scratch
    models = [tiny_model.write(folder / f"model-{seed}", _SHAPE, seed) for seed in range(2)]
    flags = [*settings.flags, "--dtype=bfloat16", "--lora-modules"]
    for seed, name in enumerate(workload.ADAPTERS):
        flags.append(f"{name}={tiny_model.write_adapter(folder / name, _SHAPE, seed)}")
    count = min(100 + 10 * round(settings.seconds), 2000)
    say(f"answering {count} requests alone, with each of {len(models)} sets of weights")
    expected = [await _alone(settings, model, flags, count) for model in models]

    async with serve(settings.program, models[0], [*flags, *_STRESS]) as server:
        soak, idle = (
            _Soak(server, models, expected, settings.seed, settings.pool),
            await _holdings(server),
        )
        resident, on_gpu = [], []
        for _ in range(_ROUNDS):
            await soak.run_round(settings.seconds / _ROUNDS)
            await _check_at_rest(server, idle)
            resident.append(server.bytes_of("VmRSS"))
            on_gpu.append(cuda.used_bytes() if settings.device == "cuda" else 0)
            say(", ".join(f"{count:,} {name}" for name, count in sorted(soak.counts.items())))
        metrics = await server.metrics()

    stresses = {
        "preemptions": metrics["num_preemptions_total"],
        "prefix hits in tokens": metrics["prefix_cache_hits_total"],
        "of those from the host": metrics["external_prefix_cache_hits_total"],
        "accepted drafts": metrics["spec_decode_num_accepted_tokens_total"],
    } | {name: soak.counts[name] for name in ("left", "overloaded", "asleep", "compared")}
    say(", ".join(f"{name} {count:,.0f}" for name, count in stresses.items()))
    say(f"at rest after every round: {idle}")
    if absent := [name for name, count in stresses.items() if count == 0]:
        raise DevError(f"the soak proves nothing without {', '.join(absent)}; let it run longer")
    if settings.seconds >= _WARM_S:
        _check_flat("resident memory", resident)
    if settings.device == "cuda":
        _check_flat("the GPU's memory", on_gpu)
