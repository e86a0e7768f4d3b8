"""The flags of `./dev soak`, and its trials."""

import argparse
import asyncio
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from .. import build, cuda
from ..build_flags import absolute
from ..commands import MINUTE_S, parallel_jobs, say
from . import limits, mixed, scale
from .settings import Settings

_TRIALS = {
    "mixed": mixed.run,
    "long": scale.long,
    "queue": scale.queue,
    "batch": scale.batch,
    "limits": limits.run,
}


def add_flags(command: argparse.ArgumentParser) -> None:
    flag = command.add_argument
    flag("trial", nargs="?", choices=list(_TRIALS), default="mixed", help="default %(default)s")
    flag("--minutes", type=float, default=5, help="of the mixed trial (default %(default)s)")
    flag("--seed", type=int, default=0, help="chooses the requests (default %(default)s)")
    flag("--device", choices=["cpu", "cuda"], help="by default the GPU, if there is one")
    flag("--prebuilt", type=absolute, metavar="DIR", help="build nothing, and use DIR/warploom")


def main(args: argparse.Namespace) -> None:
    program = (args.prebuilt or build.release("warploom") / "bin") / "warploom"
    device = args.device or ("cuda" if cuda.gpu_present() else "cpu")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    pool, seconds = ProcessPoolExecutor(max(parallel_jobs() // 3, 1)), args.minutes * MINUTE_S
    with pool, tempfile.TemporaryDirectory(prefix="warploom-") as scratch:
        pool.submit(int).result()  # It forks now, while there is no socket to inherit.
        settings = Settings(program, device, seconds, args.seed, Path(scratch), pool)
        asyncio.run(_TRIALS[args.trial](settings))
    say(f"{args.trial} passed with --device {device}")
