#!/usr/bin/env python3
"""Warploom beside llama.cpp on this CPU. Prints one JSON object a line.

    python bench/cpu_compare.py --work DIR [--weights int8] [--phase decode] [--batch 16]

BF16 stands beside llama.cpp's BF16, INT8 beside its Q8_0 and INT4 beside its Q4_0. The two take
turns, so that both meet the same noise, and each figure is the median of the rounds. Within a round
Warploom reports its median and llama.cpp its best. Needs what llamacpp_baseline.py needs.
"""

import argparse
import itertools
import json
import platform
import re
import statistics
import subprocess
from pathlib import Path
from typing import Any

import llamacpp_baseline

PROGRAM = Path(__file__).resolve().parents[1] / "build" / "bin" / "warploom"
# For each kind of weights, Warploom's --quantization and llama.cpp's format.
WEIGHTS = {"bf16": ("none", "BF16"), "int8": ("int8", "Q8_0"), "int4": ("int4", "Q4_0")}


def processor() -> str:
    found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def compare(
    args: argparse.Namespace, weights: str, phase: str, batch: int, length: int
) -> dict[str, Any]:
    quantization, peer_format = WEIGHTS[weights]
    file = llamacpp_baseline.converted(args.model, args.work, peer_format)
    command = [args.program, "bench", "step", args.model, "--json", f"--threads={args.threads}"]
    command += [f"--phase={phase}", f"--batch={batch}", f"--length={length}"]
    command += ["--device=cpu", "--dtype=bfloat16", f"--quantization={quantization}"]
    ours, theirs = [], []
    for _ in range(args.rounds):
        ours.append(json.loads(subprocess.check_output(command)))
        theirs.append(llamacpp_baseline.tokens_s(file, phase, batch, length, args.threads))
    tokens_s = statistics.median(report["tokens_s"] for report in ours)
    baseline = statistics.median(theirs)
    return {
        "weights": weights,
        "phase": phase,
        "batch": batch,
        "length": length,
        "tokens_s": round(tokens_s, 1),
        "llamacpp_tokens_s": round(baseline, 1),
        "ratio": round(tokens_s / baseline, 2),
        "hardware": f"{processor()} ({ours[0]['device'].removeprefix('CPU, ')})",
    }


def main() -> None:
    work = llamacpp_baseline.WORK
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", type=Path, required=True, help="folder for the GGUF files")
    parser.add_argument("--program", type=Path, default=PROGRAM)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=WEIGHTS)
    parser.add_argument("--phase", choices=sorted({phase for phase, _, _ in work}))
    parser.add_argument("--batch", type=int, choices=sorted({batch for _, batch, _ in work}))
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    chosen = [row for row in work if args.phase in (None, row[0]) and args.batch in (None, row[1])]
    if not chosen:
        parser.error(f"{args.phase} is not measured at batch {args.batch}")
    for weights, row in itertools.product(args.weights, chosen):
        print(json.dumps(compare(args, weights, *row)), flush=True)


if __name__ == "__main__":
    main()
