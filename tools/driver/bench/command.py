"""The flags of `./dev bench`, and what they do."""

import argparse
import fnmatch
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import build, cuda, python_env
from ..build_flags import absolute
from ..commands import DevError, capture, say
from ..paths import ROOT
from . import chart, results, tables
from .figures import FIGURES, Baseline, Figure, Kernel
from .measure import Bench
from .results import Result, number

RESULTS = ROOT / "bench/results.jsonl"
PAGE = ROOT / "docs/performance.md"
README = ROOT / "README.md"
CHART = ROOT / "docs/speed.svg"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        action="append",
        metavar="PATTERN",
        help="figures whose name holds this, with * for anything; may be repeated",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--list", action="store_true", help="name the figures")
    mode.add_argument("--quick", action="store_true", help="short runs that record nothing")
    mode.add_argument("--draw", action="store_true", help="only rewrite the tables and the chart")
    parser.add_argument(
        "--prebuilt", type=absolute, metavar="DIR", help="build and install nothing, use DIR"
    )
    parser.add_argument(
        "--results",
        type=absolute,
        metavar="FILE",
        help="record there instead; with --draw, first merge FILE into bench/results.jsonl",
    )


def _select(patterns: Sequence[str]) -> list[Figure]:
    names = [figure.name for figure in FIGURES]
    chosen: set[str] = set()
    for pattern in patterns:
        if not (found := fnmatch.filter(names, f"*{pattern}*")):
            raise DevError(f"no figure matches {pattern}; see `./dev bench --list`")
        chosen.update(found)
    return [figure for figure in FIGURES if figure.name in chosen]


def _runnable(figures: Sequence[Figure], *, prebuilt: bool) -> list[Figure]:
    gpu = [figure for figure in figures if figure.needs_gpu]
    cpu = [figure for figure in figures if not figure.needs_gpu]
    if gpu and not cuda.gpu_present():
        say(f"skipping {len(gpu)} of the figures, which need a GPU")
        gpu = []
    if cpu and prebuilt and capture([sys.executable, "-c", "import llama_cpp, gguf"]).returncode:
        say(f"skipping {len(cpu)} of the figures, which need llama-cpp-python and gguf")
        cpu = []
    return gpu + cpu


def _prepare(figures: Sequence[Figure], prebuilt: Path | None, *, quick: bool) -> Bench:
    programs = ["warploom"]
    if any(isinstance(figure.work, Kernel) for figure in figures):
        programs.append("kernel_bench")
    if prebuilt:
        if missing := [name for name in programs if not (prebuilt / name).is_file()]:
            raise DevError(
                f"{prebuilt} lacks {missing[0]}. Fill it with `./dev build --cuda --gpu-tests DIR`"
            )
        return Bench(figures, prebuilt, [sys.executable], quick=quick)
    folder = build.release(*programs) / "bin"
    if all(figure.needs_gpu for figure in figures):
        return Bench(figures, folder, [python_env.ensure() / "python"], quick=quick)
    return Bench(figures, folder, python_env.with_llama_cpp(), quick=quick)


def _measure(bench: Bench, figure: Figure, *, quick: bool) -> Result | None:
    """Prints it too. A quick run has no result, and spends no time on the vendors' kernels."""
    measured = bench.measure(figure)
    peer = figure.baseline or Baseline("")
    baseline = peer.published or measured.baseline
    if peer.vendor and not quick:
        baseline = bench.vendor(peer.vendor)
    result = Result(
        figure.name,
        round(measured.ours, 3),
        baseline and round(baseline, 3),
        peer.name,
        peer.published is not None,
        measured.hardware or cuda.gpu_name(),
        measured.command,
        measured.requests,
        measured.experts and round(measured.experts, 1),
    )
    beside = f" beside {number(baseline)}, {result.baseline_label}" if baseline else ""
    print(f"{figure.name}: {number(measured.ours)}{beside}", flush=True)
    return None if quick else result


def _draw() -> None:
    recorded = results.read(RESULTS)
    for file, rewrite in (PAGE, tables.rewrite), (README, tables.rewrite_headlines):
        file.write_text(rewrite(file.read_text(encoding="utf-8"), recorded), encoding="utf-8")
    CHART.write_text(chart.draw(recorded), encoding="utf-8")


def _run(figures: Sequence[Figure], args: argparse.Namespace) -> None:
    if args.quick and args.results:
        raise DevError("--quick records nothing; drop it or --results")
    file = args.results or RESULTS
    if not (figures := _runnable(figures, prebuilt=bool(args.prebuilt))):
        return
    if not args.quick:
        results.merge(file, {})  # A bad file is reported before any time is spent.
    bench = _prepare(figures, args.prebuilt, quick=args.quick)
    failed = []
    for figure in figures:
        try:
            result = _measure(bench, figure, quick=args.quick)
        except DevError as error:
            say(f"{figure.name} failed: {error}")
            failed.append(figure.name)
            continue
        if result:
            results.merge(file, {figure.name: result})
            if file == RESULTS:
                _draw()
    if failed:
        raise DevError(f"these were not measured: {', '.join(failed)}")


def main(args: argparse.Namespace) -> None:
    figures = _select(args.only or ["*"])
    if args.list:
        for figure in figures:
            beside = f"; beside {figure.baseline.name}" if figure.baseline else ""
            print(f"{figure.name:<36}{figure.label}{beside}")
    elif args.draw:
        if args.results:
            news = results.read(args.results)
            chosen = {figure.name: news[figure.name] for figure in figures if figure.name in news}
            results.merge(RESULTS, chosen)
        _draw()
    else:
        _run(figures, args)
