"""Runs the programs that measure figures."""

import contextlib
import functools
import json
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import tiny_model
from ..commands import MINUTE_S, Command, DevError, capture, say, show
from ..paths import CACHE, ROOT
from .figures import FP8, LLAMA, Cpu, Figure, Http, Kernel, StartUp, Step, Throughput

_MODELS = Path("bench/models")
_ON_GPU = ("--random-weights", "--device=cuda")
_SHORT_S = 3 * MINUTE_S
_LONG_S = 9 * MINUTE_S

Report = dict[str, Any]


@dataclass(frozen=True)
class Measurement:
    ours: float
    command: str
    baseline: float | None = None  # If the same programs measured it.
    requests: int | None = None
    experts: float | None = None
    hardware: str | None = None  # Unless it is the GPU.


def _reports(command: Command, timeout_s: float) -> list[Report]:
    """The JSON objects that a command prints, one a line, before it ends or fails."""
    say(show(command))
    result = capture(command, timeout_s)
    if result.returncode:
        say(f"it failed with status {result.returncode}:\n{result.stderr.rstrip()}")
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


def _find(reports: Sequence[Report], program: str, **fields: object) -> Report:
    for report in reports:
        if fields.items() <= report.items():
            return report
    raise DevError(" ".join([program, "gave no result", *map(str, fields.values())]))


@contextlib.contextmanager
def _model_with_tokenizer(model: str) -> Iterator[Path]:
    """A scratch folder. Not in /tmp, which may be memory and too small for a checkpoint."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        config = Path(shutil.copy(ROOT / _MODELS / model / "config.json", scratch))
        tokenizer = tiny_model.tokenizer(json.loads(config.read_text())["vocab_size"])
        Path(scratch, "tokenizer.json").write_text(json.dumps(tokenizer))
        yield Path(scratch)


@contextlib.contextmanager
def _server(command: Command, log: Path) -> Iterator[str]:
    """Yields its URL."""
    say(show(command))
    deadline = time.monotonic() + _SHORT_S
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=output) as server,
    ):
        try:
            while not (found := re.search(r"listening on (http://\S+)\n", log.read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise DevError(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield found[1]
        finally:
            server.kill()


class Bench:
    """One run. A program that serves several of `figures` is started once, when first needed."""

    def __init__(
        self, figures: Sequence[Figure], programs: Path, python: Command, *, quick: bool
    ) -> None:
        self._figures = figures
        self._programs = programs
        self._python = python
        self._repeats = 1 if quick else 3  # Fills of the cache, batches of clients, or rounds.

    def measure(self, figure: Figure) -> Measurement:
        match work := figure.work:
            case Step():
                return self._step(work)
            case Throughput():
                return self._throughput(work, f"--cache-fills={self._repeats}")
            case Http():
                return self._http(work)
            case Kernel():
                value = _find(self._kernels, "kernel_bench", name=work.name)["value"]
                return Measurement(value, "kernel_bench figures")
            case StartUp():
                return self._start_up(work)
            case Cpu():
                return self._cpu(work)

    def vendor(self, name: str) -> float:
        return float(_find(self._vendors, "kernel_baselines.py", name=name)["value"])

    def _warploom_bench(self, arguments: Command, timeout_s: float) -> Measurement:
        command: Command = [self._programs / "warploom", "bench", *arguments, "--json"]
        report = _find(_reports(command, timeout_s), "warploom bench")
        if report.get("failed"):
            raise DevError(f"{report['failed']} requests failed")
        shown = show(["warploom", "bench", *arguments])
        return Measurement(
            report["tokens_s"],
            shown,
            requests=report.get("requests"),
            experts=report.get("experts_touched"),
        )

    def _step(self, work: Step) -> Measurement:
        sizes = [f"--phase={work.phase}", f"--batch={work.batch}", f"--length={work.length}"]
        model = _MODELS / work.model
        return self._warploom_bench(["step", model, *_ON_GPU, *work.flags, *sizes], _SHORT_S)

    def _throughput(self, work: Throughput, *flags: str) -> Measurement:
        sizes = [f"--input={work.input}", f"--output={work.output}"]
        model: Command = [_MODELS / work.model, *_ON_GPU, *work.flags]
        return self._warploom_bench(["throughput", *model, *sizes, *flags], _LONG_S)

    def _http(self, work: Http) -> Measurement:
        requests = f"--requests={self._repeats * work.clients}"
        load = [f"--input={work.input}", f"--output={work.output}", requests]
        load.append(f"--concurrency={work.clients}")
        with _model_with_tokenizer(LLAMA) as folder:
            serve: Command = [self._programs / "warploom", "serve", folder, *_ON_GPU, *FP8]
            without_keys = ["env", "-u", "WARPLOOM_API_KEY", "-u", "VLLM_API_KEY"]
            with _server([*without_keys, *serve, "--port=0"], folder / "log") as url:
                served = self._warploom_bench(["serve", url, *load], _LONG_S)
        alike = Throughput(work.input, work.output)
        offline = self._throughput(alike, requests, f"--max-num-seqs={work.clients}")
        commands = [
            show(["warploom", "serve", _MODELS / LLAMA, *_ON_GPU, *FP8]),
            served.command.replace(url, "URL"),
            offline.command,
        ]
        return Measurement(served.ours, "; ".join(commands), offline.ours, served.requests)

    def _start_up(self, work: StartUp) -> Measurement:
        script = "bench/start_up.py"
        with _model_with_tokenizer(work.model) as folder:
            command: Command = [*self._python, script, folder, folder / "tokenizer.json"]
            flags = [f"--work={folder / 'checkpoint'}", f"--program={self._programs / 'warploom'}"]
            seconds = _find(_reports([*command, *flags], _LONG_S), script)["seconds"]
        return Measurement(seconds, f"{script} {_MODELS / work.model} GENERATED_TOKENIZER")

    def _cpu(self, work: Cpu) -> Measurement:
        script = "bench/cpu_compare.py"
        flags = [f"--weights={work.weights}", f"--phase={work.phase}", f"--batch={work.batch}"]
        command: Command = [*self._python, script, *flags, f"--rounds={self._repeats}"]
        paths = [f"--work={CACHE / 'gguf'}", f"--program={self._programs / 'warploom'}"]
        report = _find(_reports([*command, *paths], _LONG_S), script)
        return Measurement(
            report["tokens_s"],
            show([script, *flags]),
            report["llamacpp_tokens_s"],
            hardware=report["hardware"],
        )

    @functools.cached_property
    def _kernels(self) -> list[Report]:
        return _reports([self._programs / "kernel_bench", "figures"], _SHORT_S)

    @functools.cached_property
    def _vendors(self) -> list[Report]:
        baselines = filter(None, (figure.baseline for figure in self._figures))
        names = dict.fromkeys(filter(None, (baseline.vendor for baseline in baselines)))
        return _reports([*self._python, "bench/kernel_baselines.py", *names], _LONG_S)
