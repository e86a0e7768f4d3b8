"""Jobs of ten times the usual size. Each trial also runs a tenth of its job, to compare."""

import asyncio
import itertools
import json
import random
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass

from .. import tiny_model
from ..commands import MINUTE_S, DevError, say
from ..paths import ROOT
from . import workload
from .server import Call, Server, bytes_of, serve
from .settings import Settings

_LONG_TOKENS = 131_072
_STREAMS = 8
_LONGEST_GAP_S = 0.5
_GROWTH_SLACK = 1.5  # Ten times the job may cost so many times ten, as both figures are noisy.
_TIMEOUT_S = 10 * MINUTE_S


@dataclass(frozen=True)
class _Cost:
    size: int
    seconds: float
    peak_bytes: int


def _check_growth(unit: str, small: _Cost, large: _Cost) -> None:
    for cost in small, large:
        say(f"{cost.size:,} {unit}: {cost.seconds:.2f} s, {cost.peak_bytes / 1e6:.0f} MB at most")
    bound = _GROWTH_SLACK * large.size / small.size
    if large.seconds > bound * small.seconds or large.peak_bytes > bound * small.peak_bytes:
        raise DevError("time or memory grows faster than the job")


def _short_body(number: int) -> dict[str, object]:
    return {"prompt": f"Line {number % 1000}", "max_tokens": 8, "temperature": 0}


async def _queue(settings: Settings, count: int) -> _Cost:
    """A request that does not end holds the one slot until all the others wait."""
    model = tiny_model.write(settings.scratch / "model")
    flags = [*settings.flags, "--max-num-seqs=1", f"--max-queued-requests={count + 2048}"]
    async with serve(settings.program, model, flags) as server:
        calls = [Call("/v1/completions", _short_body(number)) for number in range(count)]
        alone = [workload.essence(await server.ask(call)) for call in calls[:1000]]
        endless = {"prompt": "A", "n": 2048, "max_tokens": 500, "ignore_eos": True, "priority": -1}
        blocker = asyncio.create_task(server.ask(Call("/v1/completions", endless)))
        await _await_waiting(server, 1)
        start, tasks = time.monotonic(), []
        for call in calls:
            tasks.append(asyncio.create_task(server.ask(call)))
            await asyncio.sleep(0)  # Lest the port's own queue overflow.
        while server.count("fd") < count:
            await asyncio.sleep(0.01)
        await _await_waiting(server, count)
        await server.must("/health")
        if any(task.done() for task in tasks):
            raise DevError("a request ended before all were queued")
        blocker.cancel()
        answers = await asyncio.gather(*tasks)
        cost = _Cost(count, time.monotonic() - start, server.bytes_of("VmHWM"))
    if [workload.essence(answer) for answer in answers] != alone * (count // 1000):
        raise DevError("a queued request's reply differs from its reply alone")
    return cost


async def _await_waiting(server: Server, count: int) -> None:
    while (await server.metrics())["num_requests_waiting"] < count:
        await asyncio.sleep(0.01)


async def queue(settings: Settings) -> None:
    costs = [await asyncio.wait_for(_queue(settings, size), _TIMEOUT_S) for size in (1000, 10_000)]
    _check_growth("queued requests", *costs)


def _batch(settings: Settings, count: int) -> _Cost:
    model = tiny_model.write(settings.scratch / "model")
    requests, results = (settings.scratch / f"{name}-{count}.jsonl" for name in ("in", "out"))
    with requests.open("w") as file:
        for number in range(count):
            line = {"custom_id": number, "url": "/v1/completions", "body": _short_body(number)}
            print(json.dumps(line), file=file)
    command = [settings.program, "batch", model, requests, "-o", results, *settings.flags]
    start = time.monotonic()
    most_bytes = 0  # Polled, as the system's own count starts at this process's size.
    with subprocess.Popen([*map(str, command)]) as process:
        while process.poll() is None and time.monotonic() - start < _TIMEOUT_S:
            most_bytes = max(most_bytes, bytes_of(process.pid, "VmHWM"))
            time.sleep(0.005)
        process.kill()
    cost = _Cost(count, time.monotonic() - start, most_bytes)
    texts: dict[int, str] = {}
    with results.open() as file:
        for result in map(json.loads, file):
            texts[result["custom_id"]] = result["response"]["body"]["choices"][0]["text"]
    if process.returncode or len(texts) != count or any(texts[n] != texts[n % 1000] for n in texts):
        raise DevError(f"a batch of {count:,} lost or changed an answer")
    return cost


async def batch(settings: Settings) -> None:
    _check_growth("lines", _batch(settings, 10_000), _batch(settings, 100_000))


def _longest_gap(times: Sequence[float], start: float, end: float) -> float:
    pairs = itertools.pairwise([*times, max(end, times[-1])])
    return max(later - earlier for earlier, later in pairs if later > start and earlier < end)


async def long(settings: Settings) -> None:
    """Llama-3.1-8B's shape. Attention's work grows with the square of the length."""
    if settings.device != "cuda":
        raise DevError("the trial `long` needs a GPU")
    draw = random.Random(settings.seed)
    flags = [*settings.flags, "--random-weights"]
    async with serve(settings.program, ROOT / "bench/models/llama-3.1-8b", flags) as server:
        for length in _LONG_TOKENS // 10, _LONG_TOKENS:
            stream = {"prompt": [1, 2], "max_tokens": 1000, "ignore_eos": True, "stream": True}
            stream |= {"seed": 1, "logprobs": 0, "return_token_ids": True}
            alone = workload.essence(await server.must("/v1/completions", stream))
            tasks = [server.must("/v1/completions", stream) for _ in range(_STREAMS)]
            streams = asyncio.gather(*tasks)
            await asyncio.sleep(0.2)
            # The context has room for one token of the reply.
            prompt = {"prompt": draw.choices(range(100_000), k=length - 1), "max_tokens": 1}
            start = time.monotonic()
            await asyncio.wait_for(server.must("/v1/completions", prompt), _TIMEOUT_S)
            end, answers = time.monotonic(), await streams
            gap = max(_longest_gap(answer.times, start, end) for answer in answers)
            peak = server.bytes_of("VmHWM") / 1e6
            say(f"{length:,} tokens: {end - start:.2f} s, gaps up to {gap:.3f} s, {peak:.0f} MB")
            if any(workload.essence(answer) != alone for answer in answers):
                raise DevError("a stream beside the long prompt differs from its reply alone")
            if gap > _LONGEST_GAP_S:
                raise DevError(f"a stream stood still for more than {_LONGEST_GAP_S} s")
