"""The CPU kernels' GoogleTests on Arm64, under qemu."""

import fnmatch
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import emulators, tally
from .commands import HOUR_S, Command, DevError, output_of, parallel_jobs
from .tally import Tally
from .targets import ARM64

# Each instruction set runs on a processor that has nothing more. The later sets change only the
# products of integers and of BF16, which one dtype reaches.
_TARGETS = (
    ("cortex-a53", "cpu_neon_float32"),
    ("cortex-a53", "cpu_neon_float16"),
    ("cortex-a53", "cpu_neon_bfloat16"),
    ("neoverse-n1", "cpu_neon_dot_bfloat16"),
    ("max", "cpu_neon_bf16_bfloat16"),
)
# qemu computes floats in software, and all cases would take it hours. These are the whole of the
# cheap suites, and of the others a small case for each path through the kernels.
_CASES = (
    "DispatchTest.*",
    "Int4Test.*",
    "IntegerRanksTest.*",
    "LinearTest.*",
    "NormTest.*",
    "RouteTest.*",
    "SampleTest.*",
    "StoredInt8Test.*",
    "AttentionTest.AddsASinkToAnFp8Cache",
    "AttentionTest.CapsItsScores",
    "AttentionTest.GatesItsResult",
    "AttentionTest.NormalizesEachHead",
    "AttentionTest.QuantizesForItsReader",
    "AttentionTest.RotatesPartOfAHead",
    "AttentionTest.SharesKeysWithinAGroup",
    "AttentionTest.SlidesItsWindowPastSegments",
    "AttentionTest.TakesHeadsOf96",
    "DeltaChunkedTest.KeepsItsBitsWhenCutAtPages",
    "DeltaChunkedTest.MatchesTheReferenceInOneChunk",
    "DeltaRecurrentTest.KeepsItsBitsInABatch",
    "DeltaRecurrentTest.MatchesTheReferenceRowByRow",
    "*ExpertsTest.KeepsTheBitsOfAProduct",
    "*ExpertsTest.MultipliesOneRow",
    "*ExpertsTest.RunsAnMlpOn8RowsEach",
    "LatentDecodeTest.AttendsToSeveralPages",
    "LatentMixedTest.GeneratesAfterItsPrompt",
    "LatentPrefillTest.Takes5Heads",
)


def _listed(program: Command) -> list[str]:
    """GoogleTest lists a suite, and then its cases, indented."""
    names, suite = [], ""
    for line in output_of([*program, "--gtest_list_tests"]).splitlines():
        if line.startswith(" "):
            names.append(suite + line.split()[0])
        else:
            suite = line.strip()
    return names


def _run_target(program: Path, processor: str, target: str, cases: Sequence[str]) -> Tally:
    command: Command = [*emulators.launcher(ARM64), "-cpu", processor, program]
    patterns = [f"On/{case}/{target}" for case in cases]
    names = _listed(command)
    # GoogleTest would pass on no cases: after a renaming, or if a set were not detected.
    if stale := [pattern for pattern in patterns if not fnmatch.filter(names, pattern)]:
        raise DevError(f"on {processor}, {program.name} has no case like {', '.join(stale)}")
    return tally.googletest([*command, f"--gtest_filter={':'.join(patterns)}"], 4 * HOUR_S)


def run(program: Path) -> Tally:
    """`program` is backend_test. WARPLOOM_TEST_ARM_CASES, such as `*`, replaces the choice."""
    chosen = os.environ.get("WARPLOOM_TEST_ARM_CASES")
    cases = chosen.split(":") if chosen else _CASES
    with ThreadPoolExecutor(parallel_jobs()) as pool:
        runs = [pool.submit(_run_target, program, *pair, cases) for pair in _TARGETS]
        return sum((one.result() for one in runs), Tally())
