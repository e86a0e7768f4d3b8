#!/usr/bin/env python3
"""Warploom beside llama.cpp on this CPU, both in BF16. Prints a Markdown table.

    python bench/cpu_compare.py --work DIR

The two take turns, so that both meet the same noise, and each figure is the median of the rounds.
Within a round Warploom reports its median and llama.cpp its best. Needs what llamacpp_baseline.py
needs.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

import llamacpp_baseline

PROGRAM = Path(__file__).resolve().parents[1] / "build" / "bin" / "warploom"


def warploom_tokens_s(args: argparse.Namespace, phase: str, batch: int, length: int) -> float:
    command = [args.program, "bench", "step", args.model, "--json"]
    command += ["--phase", phase, "--batch", str(batch), "--length", str(length)]
    command += ["--device", "cpu", "--dtype", "bfloat16", "--threads", str(args.threads)]
    return float(json.loads(subprocess.check_output(command))["tokens_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", type=Path, required=True, help="folder for the GGUF files")
    parser.add_argument("--program", type=Path, default=PROGRAM)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    file = llamacpp_baseline.converted(args.model, args.work, "BF16")
    print("| Phase | Batch | Length | Warploom, tokens/s | llama.cpp, tokens/s | Ratio |")
    print("|---|---|---|---|---|---|")
    for phase, batch, length in llamacpp_baseline.WORK:
        rounds = [
            (
                warploom_tokens_s(args, phase, batch, length),
                llamacpp_baseline.tokens_s(file, phase, batch, length, args.threads),
            )
            for _ in range(args.rounds)
        ]
        ours, theirs = (statistics.median(speeds) for speeds in zip(*rounds, strict=True))
        cells = (phase, batch, length, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}")
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
