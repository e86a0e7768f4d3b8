#!/usr/bin/env python3
"""Seconds from starting `warploom run` to its first text, with the checkpoint in the page cache.

    python bench/start_up.py CONFIG_FOLDER TOKENIZER_JSON --work DIR

Writes a BF16 checkpoint of random weights for the config into DIR, unless it is there. Needs
PyTorch and transformers. Prints one JSON object.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import time
from pathlib import Path

PROGRAM = Path(__file__).resolve().parents[1] / "build" / "bin" / "warploom"


def write_checkpoint(config_folder: Path, tokenizer: Path, folder: Path) -> None:
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(config_folder)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Only tokens that have text may win, or there would be no first byte to wait for.
    with_text = len(json.loads(tokenizer.read_text())["model"]["vocab"])
    model.get_output_embeddings().weight.data[with_text:] = 0
    model.save_pretrained(folder, max_shard_size="5GB")
    shutil.copy(tokenizer, folder / "tokenizer.json")
    del model
    torch.cuda.empty_cache()


def seconds_to_first_text(program: Path, folder: Path) -> float:
    command = [str(program), "run", str(folder), "Hello", "--device", "cuda", "--temperature", "0"]
    start = time.perf_counter()
    with subprocess.Popen([*command, "--max-tokens", "4"], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        raise SystemExit(f"{program} failed with status {process.returncode}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config_folder", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="folder for the checkpoint")
    parser.add_argument("--program", type=Path, default=PROGRAM)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    if not (args.work / "tokenizer.json").exists():
        write_checkpoint(args.config_folder, args.tokenizer, args.work)
    seconds = [seconds_to_first_text(args.program, args.work) for _ in range(args.runs)]
    print(json.dumps({"seconds": statistics.median(seconds), "runs": seconds}))


if __name__ == "__main__":
    main()
