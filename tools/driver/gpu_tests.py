"""The tests that need a GPU. They can run from a small folder, on a machine without compilers."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import build, cuda, python_env, tally
from .commands import MINUTE_S, Command, DevError, capture, run, say, status_of
from .paths import ROOT
from .tally import Tally

_GOOGLETESTS = ("backend_test", "engine_test")
_PROGRAMS = ("warploom", "draft_probe", "gpu_fault", *_GOOGLETESTS)
# By name, as the other files import clients that the GPU's machine need not have.
_PYTHON_TESTS_OF_RANKS = ("tests/python/test_ranks.py", "tests/python/test_ops_ranks.py")
_PYTHON_TESTS = (
    "tests/python/test_parity_random.py",
    "tests/python/test_parity_quantized.py",
    "tests/python/test_parity_experts.py",
    "tests/python/test_parity_families.py",
    "tests/python/test_parity_integers.py",
    "tests/python/test_hybrids.py",
    "tests/python/test_inspect.py",
    "tests/python/test_ops.py",
    *_PYTHON_TESTS_OF_RANKS,
    "tests/python/test_disaggregation.py",
    "tests/python/test_server_sleep.py",
    "tests/python/test_server_updates.py",
    "tests/python/test_library_updates.py",
    "tests/python/test_adapters.py",
    "tests/python/test_memory.py",
    "tests/python/test_draft_models.py",
    "tests/python/test_faults.py",
)
_CASES = "--gtest_filter=*cuda*"
_CASES_OF_RANKS = "--gtest_filter=*PeersTest*cuda*:*OverlapTest*"
# The two 16-bit types share every kernel's source, and with it their accesses to memory. A
# sanitizer runs one kernel at a time, so ranks that share a GPU would wait for each other in vain.
_SANITIZED_CASES = {
    "memcheck": "*cuda*bfloat16*-*PeersTest*:*OverlapTest*",
    # Under racecheck, most cases of latent attention outlast the time limit.
    "racecheck": "*cuda*bfloat16*-*PeersTest*:*OverlapTest*:*Latent*Test.Takes*:"
    "*Latent*Test.Splits*:*Latent*Test.Keeps*:*Latent*Test.Continues*:*Latent*Test.Follows*:*LatentMixedTest*",
}
_SANITIZER_SHARDS = 8  # One process would pass the time limit.
_TIMEOUT_S = 15 * MINUTE_S
_HOST_MODEL = (ROOT / "bench/models/llama-3.1-70b", "--random-weights", "--device", "cuda")
_HOST_STEPS = (("decode", 1, 256), ("decode", 64, 4096), ("prefill", 4, 2048))


def write_folder(options: build.Options, destination: Path) -> None:
    """Stripped copies of the program, the GPU's test programs and the benchmarks."""
    programs = build.make(options, *_PROGRAMS, "kernel_bench") / "bin"
    if options.dry_run:
        return
    destination.mkdir(parents=True, exist_ok=True)
    for program in programs.iterdir():
        if program.name in _PROGRAMS or not program.name.endswith("_test"):
            run(["strip", "-o", destination / program.name, program], MINUTE_S)
    size_bytes = sum(file.stat().st_size for file in destination.iterdir())
    say(f"{destination} holds {size_bytes / 1e6:.0f} MB")


def _judge(name: str, cases: Tally) -> Tally:
    """Without a GPU nothing counts as passed. With one, running nothing is a failure."""
    if not cuda.gpu_present():
        return Tally(failed=cases.failed, skipped=cases.passed + cases.skipped)
    if cases.passed + cases.failed == 0:
        say(f"{name} ran nothing on the GPU; was it built with --cuda?")
        return cases + Tally(failed=1)
    return cases


def _sanitize(programs: Path, tool: str) -> Tally:
    """Counts as one case."""
    if not (cuda.gpu_present() and shutil.which("compute-sanitizer")):
        say(f"skipping {tool}, which needs a GPU and compute-sanitizer on PATH")
        return Tally(skipped=1)
    say(f"compute-sanitizer's {tool}")
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]

    def run_shard(index: int) -> Tally:
        shard = ["env", f"GTEST_TOTAL_SHARDS={_SANITIZER_SHARDS}", f"GTEST_SHARD_INDEX={index}"]
        cases = f"--gtest_filter={_SANITIZED_CASES[tool]}"
        command: Command = [*shard, *sanitizer, programs / "backend_test", cases]
        return tally.googletest(command, _TIMEOUT_S)

    with ThreadPoolExecutor(_SANITIZER_SHARDS) as pool:
        cases = sum(pool.map(run_shard, range(_SANITIZER_SHARDS)), Tally())
    return Tally(failed=1) if _judge(tool, cases).failed else Tally(passed=1)


def _pytest(programs: Path, python: Path, *selection: str) -> Tally:
    arguments: Command = [*selection, "-m=gpu", f"--warploom={programs / 'warploom'}"]
    if cuda.gpu_present():
        has_xdist = capture([python, "-c", "import xdist"]).returncode == 0
        arguments = [*arguments, "--require-gpu", *(["-n", "4"] if has_xdist else [])]
    return _judge("pytest", tally.pytest(python, arguments, _TIMEOUT_S))


def _run(programs: Path, python: Path, *flags: str) -> Tally:
    total = Tally()
    for name in _GOOGLETESTS:
        say(name)
        total += _judge(name, tally.googletest([programs / name, _CASES], _TIMEOUT_S))
    total += _pytest(programs, python, *_PYTHON_TESTS, *flags)
    return total + _sanitize(programs, "memcheck") + _sanitize(programs, "racecheck")


def _check_host(programs: Path, python: Path, gpus: int, *flags: str) -> Tally:
    """The tests of ranks with a GPU for each, and then the steps of docs/distributed.md's table."""
    if not cuda.gpu_present():
        raise DevError("--gpus checks the links between GPUs, and there is no GPU here")
    os.environ["WARPLOOM_TEST_GPUS"] = str(gpus)
    collectives: Command = [programs / "backend_test", _CASES_OF_RANKS]
    total = _judge("backend_test", tally.googletest(collectives, _TIMEOUT_S))
    total += _pytest(programs, python, *_PYTHON_TESTS_OF_RANKS, *flags)
    for phase, batch, length in _HOST_STEPS:
        step = (
            f"--quantization fp8 --kv-cache-dtype fp8 --tensor-parallel-size {gpus} "
            f"--phase {phase} --batch {batch} --length {length}"
        )
        say(f"Llama-3.1-70B with {step}")
        command: Command = [programs / "warploom", "bench", "step", *_HOST_MODEL, *step.split()]
        total += Tally(failed=1) if status_of(command, _TIMEOUT_S) else Tally()
    return total


def build_and_run(gpus: int | None = None) -> Tally:
    imitates = "WARPLOOM_KERNELS" in os.environ  # Which needs other cards' kernels.
    programs = build.release(*_PROGRAMS, kernels=imitates) / "bin"
    python = python_env.ensure() / "python"
    return _check_host(programs, python, gpus) if gpus else _run(programs, python)


def run_prebuilt(programs: Path, gpus: int | None = None) -> Tally:
    """Installs and builds nothing: this Python must have pytest, torch and transformers."""
    for name in _PROGRAMS:
        if not (programs / name).is_file():
            raise DevError(
                f"{programs} lacks {name}. Fill it with `./dev build --cuda --gpu-tests DIR`"
            )
    python = Path(sys.executable)
    if gpus:
        return _check_host(programs, python, gpus, "--installed")
    return _run(programs, python, "--installed")
